#include "foveal/extend_cache.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>

#include "api/argument.h"
#include "api/attention_inputs.h"
#include "api/dispatch.h"
#include "api/index_values.h"
#include "api/outputs.h"
#include "api/paged_inputs.h"
#include "core/attention_problem.h"
#include "core/extend_problem.h"
#include "core/fail.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

constexpr std::array kInt32Only{DType::int32};

void set_new_rows(ExtendProblem& problem, const Argument& q, const Argument& k, const Argument& v) {
  k.require_rank(4, "[B, new, Hkv, D]");
  k.require_dtype_of(q);
  v.require_dtype_of(q);
  problem.new_tokens = k.count(1, "tokens");
  k.require_shape({problem.batch, problem.new_tokens, problem.kv_heads, problem.head_dim},
                  "keys for each sequence of q and each head of k_cache");
  v.require_shape(k.shape().values, "the same as k");
  problem.k = k.rows(true);
  problem.v = v.rows(true);
}

void set_new_lengths(ExtendProblem& problem, const Tensor& tensor, Outputs& outputs) {
  const Argument lengths({"new_seqlens"}, tensor, kInt32Only);
  lengths.require_shape({problem.batch}, "one length for each sequence");
  if (problem.batch > 1 && lengths.stride(0) != 1) {
    fail(ErrorKind::value, "new_seqlens has strides ", lengths.strides(),
         ", but must be contiguous (stride 1)");
  }
  problem.new_lengths = static_cast<std::int32_t*>(outputs.add(lengths).tensor().data);
}

// It refuses all that attention would, which would be too late for the cache.
void set_rows(ExtendProblem& problem, const ExtendCacheArgs& args, const Argument& q,
              Backend backend, Outputs& outputs) {
  if ((args.k || args.v || args.rotated_q) && !(args.k && args.v && args.new_seqlens)) {
    fail(ErrorKind::value,
         !args.k   ? "k"
         : !args.v ? "v"
                   : "new_seqlens",
         " is absent, but a call that writes needs k, v and new_seqlens");
  }
  const Argument k_cache({"k_cache"}, args.k_cache, kFloatTypes);
  const Argument v_cache({"v_cache"}, args.v_cache, kFloatTypes);
  q.require_rank(4, "[B, Lq, H, D]");
  k_cache.require_rank(4, "[rows, slots, Hkv, D], or pages");
  k_cache.require_dtype_of(q);
  v_cache.require_dtype_of(q);
  if (backend == Backend::gpu) require_half_precision_on_gpu(q);

  problem.batch = q.count(0, "batch entries");
  problem.q_tokens = q.count(1, "tokens");
  problem.heads = q.count(2, "heads");
  problem.head_dim = q.any_head_size();
  problem.cache_entries = k_cache.count(0, "rows");
  problem.capacity = k_cache.count(1, "slots");
  problem.kv_heads = k_cache.count(2, "heads");
  k_cache.require_head_size_of(q);
  require_whole_groups(q, k_cache);
  v_cache.require_shape(k_cache.shape().values, "the same as k_cache");
  std::array inputs{k_cache, v_cache};
  if (args.k && args.v) {
    inputs = {Argument({"k"}, *args.k, kFloatTypes), Argument({"v"}, *args.v, kFloatTypes)};
    set_new_rows(problem, q, inputs[0], inputs[1]);
    outputs.add(k_cache);
    outputs.add(v_cache);
  }
  if (2 * std::int64_t{problem.new_tokens} * problem.kv_heads +
          std::int64_t{problem.q_tokens} * problem.heads >
      std::numeric_limits<int>::max()) {
    fail(ErrorKind::not_implemented, "q has shape ", q.shape(), " and k has ", problem.new_tokens,
         " tokens, but a sequence must have fewer than 2^31 rows in q, k and v together");
  }

  problem.q = q.rows(true);
  problem.k_cache = k_cache.rows(true);
  problem.v_cache = v_cache.rows(true);
  if (args.block_table) {
    problem.page_slots = cache_shape(k_cache).page_slots;
    static_cast<void>(q.head_size());
    if (backend == Backend::gpu) require_gpu_head_size(q);
    problem.k_cache = cache_rows(k_cache, backend);
    problem.v_cache = cache_rows(v_cache, backend);
  }

  if (args.new_seqlens) set_new_lengths(problem, *args.new_seqlens, outputs);
  if (args.rotated_q) {
    const Argument rotated({"rotated_q"}, *args.rotated_q, kFloatTypes);
    rotated.require_shape(q.shape().values, "the same as q");
    rotated.require_dtype_of(q);
    problem.rotated_q = outputs.add(rotated).rows(true);
    outputs.check_input(q);
  }
  for (const Argument& input : inputs) outputs.check_input(input);
}

Rotation rotation_of(const ExtendCacheArgs& args, int head_dim, const Outputs& outputs) {
  if (!args.rotary_cos && !args.rotary_sin && !args.rotated_q) return {};
  if (!args.rotary_cos || !args.rotary_sin || !args.rotated_q) {
    const char* const table = args.rotary_cos ? "rotary_sin" : "rotary_cos";
    fail(ErrorKind::value, args.rotated_q ? table : "rotated_q",
         " is absent, but rotary_cos, rotary_sin and rotated_q go together");
  }
  const Argument cos = outputs.input({"rotary_cos"}, *args.rotary_cos, kFloatTypes);
  const Argument sin = outputs.input({"rotary_sin"}, *args.rotary_sin, kFloatTypes);
  cos.require_rank(2, "[positions, pairs]");
  sin.require_shape(cos.shape().values, "the same as rotary_cos");
  const int positions = cos.count(0, "positions");
  const int pairs = cos.count(1, "pairs");
  if (positions == 0 || 2 * pairs > head_dim) {
    fail(ErrorKind::value, "rotary_cos has shape ", cos.shape(),
         ", but must have a position, and at most ", head_dim / 2, " pairs");
  }
  const auto rows_of = [](const Argument& table) {
    table.require_adjacent_channels();
    return Rows{table.tensor().data, table.tensor().dtype, {.token = table.stride(0)}};
  };
  return {rows_of(cos), rows_of(sin), positions, pairs, args.rotary_interleaved};
}

void set_table(ExtendProblem& problem, const ExtendCacheArgs& args, const Outputs& outputs,
               const Tensor& tensor) {
  if (args.cache_batch_idx || args.cache_leftpad) {
    fail(ErrorKind::value, args.cache_leftpad ? "cache_leftpad" : "cache_batch_idx",
         " is given, but must be absent when block_table is given");
  }
  const Argument table = outputs.input({"block_table"}, tensor, kIndexTypes);
  const int page_size = problem.page_slots.value();
  problem.capacity = table_columns(table, problem.batch, page_size) * page_size;
  problem.table = table.index_vector();
  problem.table.stride = tensor.strides[1];
  problem.table_stride = tensor.strides[0];
}

[[noreturn]] void refuse_index(const char* name, std::int64_t value, int most) {
  fail(ErrorKind::value, name, " must be from 0 to ", most, ", got ", value);
}

void set_indices(ExtendProblem& problem, const ExtendCacheArgs& args, const Outputs& outputs) {
  const auto per_sequence = [&](const char* name, const std::optional<Tensor>& tensor) {
    if (!tensor) return IndexVector{};
    const Argument indices = outputs.input({name}, *tensor, kIndexTypes);
    indices.require_shape({problem.batch}, "one number for each sequence");
    return indices.index_vector();
  };
  problem.lengths = per_sequence("cache_seqlens", args.cache_seqlens);
  problem.rows = per_sequence("cache_batch_idx", args.cache_batch_idx);
  problem.leftpad = per_sequence("cache_leftpad", args.cache_leftpad);
  problem.window_left = checked_window({args.window_left, -1}).left;
  if (args.block_table) {
    set_table(problem, args, outputs, *args.block_table);
  } else if (const int least = args.cache_batch_idx ? std::min(problem.batch, 1) : problem.batch;
             problem.cache_entries < least) {
    fail(ErrorKind::value, "k_cache must have at least ", least, " rows, got ",
         problem.cache_entries);
  }

  const int longest = problem.capacity - problem.new_tokens;
  if (longest < 0) {
    fail(ErrorKind::value, "k must fit the cache's ", problem.capacity, " tokens, got ",
         problem.new_tokens);
  }
  if (args.cache_seqlens && args.cache_length != 0) {
    fail(ErrorKind::value, "cache_length is ", args.cache_length,
         ", but must be left at 0 when cache_seqlens is given");
  }
  if (args.cache_length < 0 || args.cache_length > longest) {
    refuse_index("cache_seqlens", args.cache_length, longest);
  }
  problem.common_length = static_cast<int>(args.cache_length);
}

// The problem's indices are where the host can read them.
void check_sequence(const ExtendProblem& problem, int sequence) {
  switch (problem.flaw_of(sequence)) {
    case ExtendProblem::Flaw::length:
      refuse_index("cache_seqlens", problem.length(sequence),
                   problem.capacity - problem.new_tokens);
    case ExtendProblem::Flaw::row:
      refuse_index("cache_batch_idx", problem.rows[sequence], problem.cache_entries - 1);
    case ExtendProblem::Flaw::leftpad:
      refuse_index("cache_leftpad", problem.leftpad[sequence], problem.capacity);
    case ExtendProblem::Flaw::position:
      refuse_index("the positions in rotary_cos", problem.last_position(sequence),
                   problem.rotation.positions - 1);
    case ExtendProblem::Flaw::none:
      break;
  }
  if (!problem.table.present()) return;
  const auto [first, count] = problem.used_columns(sequence);
  for (int column = first; column < first + count; ++column) {
    if (problem.has_page(sequence, column)) continue;
    refuse_index("the pages in block_table", problem.page(sequence, column),
                 problem.cache_entries - 1);
  }
}

void check_index_values(ExtendProblem problem, const ExtendCacheArgs& args,
                        const IndexReader& reader) {
  const HostIndices lengths = reader.vector("cache_seqlens", problem.lengths, problem.batch);
  const HostIndices rows = reader.vector("cache_batch_idx", problem.rows, problem.batch);
  const HostIndices leftpad = reader.vector("cache_leftpad", problem.leftpad, problem.batch);
  problem.lengths = lengths.view();
  problem.rows = rows.view();
  problem.leftpad = leftpad.view();
  std::optional<HostTable> table;
  if (args.block_table) {
    problem.table =
        table.emplace(reader.table("block_table", *args.block_table)).view(problem.table.stride);
  }
  for (int sequence = 0; sequence < problem.batch; ++sequence) check_sequence(problem, sequence);
}

void run(const ExtendCacheArgs& args, const Context& context) {
  const Argument q({"q"}, args.q, kFloatTypes);
  const Backend backend = backend_for(q);
  ExtendProblem problem{.device = args.q.device, .queries_advance = args.queries_advance};
  Outputs outputs(q);
  set_rows(problem, args, q, backend, outputs);
  problem.rotation = rotation_of(args, problem.head_dim, outputs);
  set_indices(problem, args, outputs);

  if (problem.batch == 0) return;
  if (checks_index_values(backend)) {
    check_index_values(problem, args, {backend, problem.device, context});
  }
  if (!args.new_seqlens) return;
  if (backend == Backend::gpu) {
    gpu::extend_cache(problem, context);
  } else {
    cpu::extend_cache(problem);
  }
}

}  // namespace
}  // namespace api

void extend_cache(const ExtendCacheArgs& args, const Context& context) { api::run(args, context); }

}  // namespace foveal
