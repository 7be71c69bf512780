#include "foveal/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/index_values.h"
#include "api/outputs.h"
#include "core/attention_problem.h"
#include "core/fail.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

constexpr std::array kMaskTypes{DType::boolean, DType::float32, DType::float16, DType::bfloat16};

void set_inputs(AttentionProblem& problem, const AttentionArgs& args, const Argument& q,
                const Argument& k, const Argument& v) {
  const bool q_batched = !args.cu_seqlens_q;
  const bool kv_batched = !args.cu_seqlens_k;
  q.require_rank(q_batched ? 4 : 3, q_batched ? "[B, Lq, H, D], or pass cu_seqlens_q to pack it"
                                              : "[Tq, H, D], since cu_seqlens_q is given");
  k.require_rank(kv_batched ? 4 : 3, kv_batched ? "[B, Lk, Hkv, D], or pass cu_seqlens_k to pack it"
                                                : "[Tk, Hkv, D], since cu_seqlens_k is given");
  v.require_rank(k.rank(), "the same as k");
  k.require_dtype_of(q);
  v.require_dtype_of(q);

  problem.device = q.tensor().device;
  problem.q_tokens = q.count(-3, "tokens");
  problem.kv_tokens = k.count(-3, "tokens");
  problem.heads = q.count(-2, "heads");
  problem.kv_heads = k.count(-2, "heads");
  problem.head_dim = q.head_size();
  problem.value_dim = v.head_size();
  if (k.head_size() != problem.head_dim) {
    fail(ErrorKind::value, "k has head size ", k.head_size(), ", but must have q's head size, ",
         problem.head_dim);
  }
  if (problem.kv_heads == 0 ? problem.heads != 0 : problem.heads % problem.kv_heads != 0) {
    fail(ErrorKind::value, "q has ", problem.heads, " heads, but must have a multiple of k's ",
         problem.kv_heads, " heads");
  }
  auto v_shape = k.tensor().shape;
  v_shape[k.rank() - 1] = problem.value_dim;
  v.require_shape(std::span(v_shape).first(k.shape().values.size()), "one value for each key of k");

  problem.q = q.rows(q_batched);
  problem.k = k.rows(kv_batched);
  problem.v = v.rows(kv_batched);
}

// How many sequences q or k holds, and where they start if it is packed.
struct Sequences {
  const char* source;
  int count;
  IndexVector offsets;
};

Sequences sequences_of(const Argument& tokens, const char* offsets_name,
                       const std::optional<Tensor>& offsets, const Outputs& outputs) {
  if (!offsets) return {tokens.name().text, tokens.count(0, "batch entries"), {}};
  const Argument argument = outputs.input({offsets_name}, *offsets, kIndexTypes);
  argument.require_rank(1, "[B + 1] offsets");
  if (argument.empty()) {
    fail(ErrorKind::value, offsets_name, " is empty, but must hold B + 1 offsets for B sequences");
  }
  return {offsets_name, argument.count(0, "offsets") - 1, argument.index_vector()};
}

IndexVector lengths_of(const char* name, const std::optional<Tensor>& lengths, int batch,
                       const Outputs& outputs) {
  if (!lengths) return {};
  const Argument argument = outputs.input({name}, *lengths, kIndexTypes);
  argument.require_shape({batch}, "one length for each sequence");
  return argument.index_vector();
}

void set_sequences(AttentionProblem& problem, const AttentionArgs& args, const Argument& q,
                   const Argument& k, const Outputs& outputs) {
  const Sequences queries = sequences_of(q, "cu_seqlens_q", args.cu_seqlens_q, outputs);
  const Sequences keys = sequences_of(k, "cu_seqlens_k", args.cu_seqlens_k, outputs);
  if (keys.count != queries.count) {
    fail(ErrorKind::value, keys.source, " has a batch of ", keys.count,
         " sequences, but must have ", queries.count, ", as ", queries.source, " has");
  }
  problem.batch = queries.count;
  problem.cu_seqlens_q = queries.offsets;
  problem.cu_seqlens_k = keys.offsets;
  problem.q_lens = lengths_of("q_lens", args.q_lens, problem.batch, outputs);
  problem.kv_lens = lengths_of("kv_lens", args.kv_lens, problem.batch, outputs);
}

void set_scoring(AttentionProblem& problem, const AttentionArgs& args) {
  problem.scale = checked_scale(args.scale, problem.head_dim);
  problem.softcap = args.softcap;
  if (!std::isfinite(problem.softcap) || problem.softcap < 0) {
    fail(ErrorKind::value, "softcap is ", problem.softcap,
         ", but must be finite and positive, or 0 for none");
  }
}

void set_window(AttentionProblem& problem, const AttentionArgs& args) {
  const auto [left, right] = args.window;
  if (left < -1 || right < -1) {
    fail(ErrorKind::value, "window is (", left, ", ", right,
         "), but each side must be 0 or more, or -1 to leave it open");
  }
  const auto bounded = [](std::int64_t side) {
    return side < 0 ? kUnbounded : std::min(side, kUnbounded);
  };
  problem.window_left = bounded(left);
  problem.window_right = args.causal ? 0 : bounded(right);

  problem.has_q_offset = args.q_offset.has_value();
  problem.q_offset = args.q_offset.value_or(0);
  constexpr std::int64_t kLimit = kUnbounded / 2;
  if (problem.q_offset < -kLimit || problem.q_offset > kLimit) {
    fail(ErrorKind::value, "q_offset is ", problem.q_offset, ", but must be from ", -kLimit, " to ",
         kLimit);
  }
}

ElementMask mask_of(const Argument& mask, const AttentionProblem& problem) {
  if (problem.cu_seqlens_q.present() || problem.cu_seqlens_k.present()) {
    fail(ErrorKind::value, "mask is given with ",
         problem.cu_seqlens_q.present() ? "cu_seqlens_q" : "cu_seqlens_k",
         ", but packed tensors take no mask: pad them to [B, L, H, D]");
  }
  mask.require_rank(4, "[B, H, Lq, Lk], with 1 for an axis that broadcasts");
  const Tensor& tensor = mask.tensor();
  const std::array<std::int64_t, 4> full{problem.batch, problem.heads, problem.q_tokens,
                                         problem.kv_tokens};
  std::array<std::int64_t, 4> strides{};
  for (std::size_t axis = 0; axis < full.size(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    if (tensor.shape[axis] != full[axis]) {
      fail(ErrorKind::value, "mask has shape ", mask.shape(),
           ", but must broadcast to [B, H, Lq, Lk] = ", Axes{full});
    }
    strides[axis] = tensor.strides[axis];
  }
  if (mask.empty()) return {};  // there is no score for it to change
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .strides = {.batch = strides[0], .token = strides[2], .head = strides[1]},
          .key_stride = strides[3]};
}

void check_index_values(const AttentionProblem& problem, Backend backend, const Context& context) {
  const bool has_indices = problem.cu_seqlens_q.present() || problem.cu_seqlens_k.present() ||
                           problem.q_lens.present() || problem.kv_lens.present();
  if (!has_indices || !checks_index_values(backend)) return;
  const auto read = [&](const char* name, const IndexVector& indices, int count) {
    return HostIndices(name, indices, count, backend, problem.device, context);
  };
  const HostIndices q_offsets = read("cu_seqlens_q", problem.cu_seqlens_q, problem.batch + 1);
  const HostIndices kv_offsets = read("cu_seqlens_k", problem.cu_seqlens_k, problem.batch + 1);
  q_offsets.require_offsets(problem.q_tokens);
  kv_offsets.require_offsets(problem.kv_tokens);
  read("q_lens", problem.q_lens, problem.batch).require_lengths(q_offsets, problem.q_tokens);
  read("kv_lens", problem.kv_lens, problem.batch).require_lengths(kv_offsets, problem.kv_tokens);
}

void run(const AttentionArgs& args, const RowStatistics* statistics, const Context& context) {
  const Argument q({"q"}, args.q, kFloatTypes);
  const Argument k({"k"}, args.k, kFloatTypes);
  const Argument v({"v"}, args.v, kFloatTypes);
  AttentionProblem problem;
  set_inputs(problem, args, q, k, v);

  auto out_shape = args.q.shape;
  out_shape[q.rank() - 1] = problem.value_dim;
  Outputs outputs(q);
  problem.outputs = outputs.add_softmax(std::span(out_shape).first(q.shape().values.size()),
                                        &args.out, pointer_to(args.lse), statistics);
  for (const Argument* input : {&q, &k, &v}) outputs.check_input(*input);

  set_sequences(problem, args, q, k, outputs);
  set_scoring(problem, args);
  set_window(problem, args);
  if (args.mask) problem.mask = mask_of(outputs.input({"mask"}, *args.mask, kMaskTypes), problem);
  problem.sinks = outputs.sinks(args.sinks, problem.heads);

  const Backend backend = backend_for(q);
  if (backend == Backend::gpu && args.q.dtype == DType::float32) {
    fail(ErrorKind::type, "q has dtype float32, but on a GPU must be float16 or bfloat16");
  }
  check_index_values(problem, backend, context);

  if (q.empty()) return;
  if (backend == Backend::gpu) {
    gpu::attention(problem, context);
  } else {
    cpu::attention(problem);
  }
}

}  // namespace
}  // namespace api

void attention(const AttentionArgs& args, const Context& context) {
  api::run(args, nullptr, context);
}

void attention_state(const AttentionArgs& args, const RowStatistics& statistics,
                     const Context& context) {
  if (args.sinks) {
    fail(ErrorKind::value,
         "sinks is given, but attention_state takes none: pass them to the last merge");
  }
  api::run(args, &statistics, context);
}

}  // namespace foveal
