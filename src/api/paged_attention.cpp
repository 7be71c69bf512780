#include <optional>
#include <span>

#include "api/argument.h"
#include "api/attention_inputs.h"
#include "api/dispatch.h"
#include "api/index_values.h"
#include "api/outputs.h"
#include "api/paged_indices.h"
#include "api/paged_inputs.h"
#include "core/fail.h"
#include "core/paged_problem.h"
#include "cpu/cpu.h"
#include "foveal/paged.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

Cache cache_of(const Argument& data, const char* scale_name, const std::optional<Tensor>& scale,
               Backend backend, const Outputs& outputs) {
  outputs.check_input(data);
  Cache cache{.rows = cache_rows(data, backend)};
  if (scale) {
    const RowScalars scalars = cache_scale(outputs.input({scale_name}, *scale, kFloat32Only), data);
    cache.scale = {scalars.data, scalars.strides};
  }
  return cache;
}

BlockLists lists_of(const Argument& blocks, const PagedProblem& problem) {
  blocks.require_rank(3, "[T, Hkv, topk]");
  const int length = blocks.count(2, "entries in a list");
  blocks.require_shape({problem.batch.tokens, problem.kv_heads, length},
                       "a list for each token and KV head");
  if (length == 0) {
    fail(ErrorKind::value, "blocks has shape ", blocks.shape(),
         ", but a list must have at least one entry, which may be -1");
  }
  BlockLists lists{.entries = blocks.index_vector(),
                   .strides = {.token = blocks.stride(0), .head = blocks.stride(1)},
                   .length = length};
  lists.entries.stride = blocks.tensor().strides[2];
  return lists;
}

void run(const PagedAttentionArgs& args, const Context& context) {
  const Argument q({"q"}, args.q, kFloatTypes);
  const Argument k_cache({"k_cache"}, args.k_cache, kInputTypes);
  const Argument v_cache({"v_cache"}, args.v_cache, kInputTypes);
  q.require_rank(3, "[T, H, D]");
  k_cache.require_rank(4, "[pages, page_size, Hkv, D]");
  require_cache_for(q, k_cache);
  require_whole_groups(q, k_cache);
  const Backend backend = backend_for(q);
  if (backend == Backend::gpu) require_gpu_tokens(q);
  const int head_dim = q.head_size();
  require_values_for(k_cache, v_cache, backend);
  const auto [left, right] = checked_window(args.window);

  PagedProblem problem{.device = args.q.device,
                       .heads = q.count(1, "heads"),
                       .kv_heads = k_cache.count(2, "heads"),
                       .head_dim = head_dim,
                       .value_dim = v_cache.head_size(),
                       .q = q.rows(false),
                       .options = {.scale = checked_scale(args.scale, head_dim),
                                   .softcap = checked_softcap(args.softcap),
                                   .window_left = left,
                                   .window_right = args.causal ? 0 : right},
                       .writes_padding = !args.keep_padding,
                       .batch_invariant = args.batch_invariant};
  Outputs outputs(q);
  auto out_shape = args.q.shape;
  out_shape[2] = problem.value_dim;
  problem.outputs =
      outputs.add_softmax(std::span(out_shape).first(3), &args.out, pointer_to(args.lse), nullptr);
  Argument({"out"}, args.out, kFloatTypes).require_dtype_of(q);
  outputs.check_input(q);
  problem.k = cache_of(k_cache, "k_scale", args.k_scale, backend, outputs);
  problem.v = cache_of(v_cache, "v_scale", args.v_scale, backend, outputs);
  problem.batch = batch_of(args.rows, args.block_table, args.seq_lens, q, k_cache, outputs);
  problem.options.sinks = outputs.sinks(args.sinks, problem.heads);
  problem.options.alibi =
      checked_slopes(args.alibi_slopes, problem.batch.requests, problem.heads, outputs);
  if (args.blocks) {
    if (!args.causal) {
      fail(ErrorKind::value, "causal is false, but must be true when blocks is given");
    }
    require_list_pages(k_cache, "when blocks is given");
    problem.lists = lists_of(outputs.input({"blocks"}, *args.blocks, kIndexTypes), problem);
    problem.lists.stops_at_live_count = args.stop_at_live_count;
  }

  if (q.empty()) return;
  if (checks_index_values(backend)) {
    check_index_values(problem, args, {backend, problem.device, context});
  }
  if (backend == Backend::gpu) {
    gpu::paged_attention(problem, context);
  } else {
    cpu::paged_attention(problem);
  }
}

}  // namespace
}  // namespace api

void paged_attention(const PagedAttentionArgs& args, const Context& context) {
  api::run(args, context);
}

}  // namespace foveal
