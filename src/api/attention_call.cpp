#include "api/attention_call.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "api/attention_inputs.h"
#include "api/block_mask.h"
#include "api/index_values.h"
#include "core/dropout.h"
#include "core/fail.h"

namespace foveal::api {
namespace {

constexpr std::array kMaskTypes{DType::boolean, DType::float32, DType::float16, DType::bfloat16};

void require_ranks(const AttentionArgs& args, const Argument& q, const Argument& k) {
  const bool q_batched = !args.cu_seqlens_q;
  const bool kv_batched = !args.cu_seqlens_k;
  q.require_rank(q_batched ? 4 : 3, q_batched ? "[B, Lq, H, D], or pass cu_seqlens_q to pack it"
                                              : "[Tq, H, D], since cu_seqlens_q is given");
  k.require_rank(kv_batched ? 4 : 3, kv_batched ? "[B, Lk, Hkv, D], or pass cu_seqlens_k to pack it"
                                                : "[Tk, Hkv, D], since cu_seqlens_k is given");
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

void set_window(AttentionProblem& problem, const AttentionArgs& args) {
  const auto [left, right] = checked_window(args.window);
  problem.options.window_left = left;
  problem.options.window_right = args.causal ? 0 : right;

  problem.has_q_offset = args.q_offset.has_value();
  problem.q_offset = args.q_offset.value_or(0);
  const std::int64_t limit = args.alibi_slopes ? kMostAlibiOffset : kUnbounded / 2;
  if (problem.q_offset < -limit || problem.q_offset > limit) {
    fail(ErrorKind::value, "q_offset is ", problem.q_offset, ", but must be from ", -limit, " to ",
         limit, args.alibi_slopes ? " with alibi_slopes" : "");
  }
}

ElementMask mask_of(const Argument& mask, const AttentionProblem& problem) {
  mask.require_rank(4, "[B, H, Lq, Lk], with 1 for an axis that broadcasts");
  const auto [batch, head, query, key] = mask.broadcast_strides(
      {problem.batch, problem.heads, problem.q_tokens, problem.kv_tokens}, "[B, H, Lq, Lk]");
  if (mask.empty()) return {};  // there is no score for it to change
  return {.data = mask.tensor().data,
          .dtype = mask.tensor().dtype,
          .strides = {.batch = batch, .token = query, .head = head},
          .key_stride = key};
}

void set_mask(AttentionProblem& problem, const AttentionArgs& args, const Outputs& outputs) {
  if (!args.mask && !args.block_mask) return;
  if (args.mask && args.block_mask) {
    fail(ErrorKind::value, "mask is given with block_mask, but a call takes one of them");
  }
  if (args.cu_seqlens_q || args.cu_seqlens_k) {
    fail(ErrorKind::value, "mask is given with ",
         args.cu_seqlens_q ? "cu_seqlens_q" : "cu_seqlens_k",
         ", but packed tensors take no mask: pad them to [B, L, H, D]");
  }
  if (args.mask) problem.mask = mask_of(outputs.input({"mask"}, *args.mask, kMaskTypes), problem);
  if (args.block_mask) problem.blocks = pattern_of(*args.block_mask, problem, outputs);
}

Scales scales_of(const char* name, const std::optional<Tensor>& tensor, const Argument& data,
                 int sequences, const Outputs& outputs) {
  if (!tensor) return {};
  data.require_scalable();
  const Argument scale = outputs.input({name}, *tensor, kFloat32Only);
  const int heads = data.count(-2, "heads");
  const auto [batch, token, head, channel] = scale.broadcast_strides(
      {sequences, data.count(-3, "tokens"), heads, data.any_head_size()}, "[B, L, heads, D]");
  if (token != 0 || channel != 0) {
    fail(ErrorKind::value, name, " has shape ", scale.shape(), ", but must be constant along ",
         data.name(), "'s tokens and channels: a scale for each head has shape [", heads, ", 1]");
  }
  if (scale.empty()) return {};
  return {static_cast<const float*>(tensor->data), {.batch = batch, .head = head}};
}

const std::uint32_t* stored_seed_of(const Tensor& tensor, const Outputs& outputs) {
  const Argument seed = outputs.input({"seed_array"}, tensor, kIndexTypes);
  const bool is_whole = tensor.dtype == DType::int64
                            ? seed.rank() == 0 || (seed.rank() == 1 && tensor.shape[0] == 1)
                            : seed.rank() == 1 && tensor.shape[0] == 2 && tensor.strides[0] == 1;
  if (!is_whole) {
    fail(ErrorKind::value, "seed_array has shape ", seed.shape(), " and dtype ",
         name_of(tensor.dtype), ", but must be one int64 or two adjacent int32");
  }
  return static_cast<const std::uint32_t*>(tensor.data);
}

Dropout dropout_of(const AttentionArgs& args, const Outputs& outputs) {
  const double rate = args.dropout;
  if (std::isnan(rate) || rate < 0 || rate > 1) {
    fail(ErrorKind::value, "dropout is ", args.dropout, ", but must be from 0 to 1");
  }
  const std::uint32_t* const stored =
      args.seed_array ? stored_seed_of(*args.seed_array, outputs) : nullptr;
  if (rate == 0) return {};
  if (is_float8(args.q.dtype)) {
    fail(ErrorKind::not_implemented, "dropout is ", args.dropout,
         ", but must be 0 with FP8 inputs");
  }
  return {.threshold = static_cast<std::uint32_t>(std::min(std::ceil(rate * 0x1p32), 0x1p32 - 1)),
          .gain = rate < 1 ? static_cast<float>(1 / (1 - rate)) : 1,
          .given_seed = static_cast<std::uint64_t>(args.seed),
          .stored_seed = stored};
}

void check_index_values(const AttentionProblem& problem, const AttentionArgs& args,
                        const IndexReader& reader) {
  if (!(problem.is_ragged() || args.block_mask) || !checks_index_values(reader.backend)) return;
  const int batch = problem.batch;
  const HostIndices q_offsets = reader.vector("cu_seqlens_q", problem.cu_seqlens_q, batch + 1);
  const HostIndices kv_offsets = reader.vector("cu_seqlens_k", problem.cu_seqlens_k, batch + 1);
  q_offsets.require_offsets(problem.q_tokens);
  kv_offsets.require_offsets(problem.kv_tokens);
  reader.vector("q_lens", problem.q_lens, batch).require_lengths(q_offsets, problem.q_tokens);
  reader.vector("kv_lens", problem.kv_lens, batch).require_lengths(kv_offsets, problem.kv_tokens);
  if (args.block_mask) check_block_values(*args.block_mask, problem.blocks, reader);
}

}  // namespace

AttentionCall::AttentionCall(const AttentionArgs& args, AttentionProblem& problem)
    : q({"q"}, args.q, kInputTypes),
      k({"k"}, args.k, kInputTypes),
      v({"v"}, args.v, kInputTypes),
      args_(&args),
      problem_(&problem),
      out_shape_(args.q.shape) {
  require_ranks(args, q, k);
  set_inputs(problem, q, k, v);
  out_shape_[q.rank() - 1] = problem.value_dim;
}

Backend AttentionCall::finish(const Outputs& outputs, const Context& context) const {
  const AttentionArgs& args = *args_;
  AttentionProblem& problem = *problem_;
  for (const Argument* input : {&q, &k, &v}) outputs.check_input(*input);

  set_sequences(problem, args, q, k, outputs);
  problem.options.scale = checked_scale(args.scale, problem.head_dim);
  problem.options.softcap = checked_softcap(args.softcap);
  set_window(problem, args);
  set_mask(problem, args, outputs);
  problem.options.sinks = outputs.sinks(args.sinks, problem.heads);
  problem.options.alibi = checked_slopes(args.alibi_slopes, problem.batch, problem.heads, outputs);
  problem.dropout = dropout_of(args, outputs);
  problem.q_scale = scales_of("q_scale", args.q_scale, q, problem.batch, outputs);
  problem.k_scale = scales_of("k_scale", args.k_scale, k, problem.batch, outputs);
  problem.v_scale = scales_of("v_scale", args.v_scale, v, problem.batch, outputs);

  const Backend backend = backend_for(q);
  if (backend == Backend::gpu) require_half_precision_on_gpu(q);
  check_index_values(problem, args, {backend, problem.device, context});
  return backend;
}

}  // namespace foveal::api
