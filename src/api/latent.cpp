#include "foveal/latent.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/index_values.h"
#include "api/latent_inputs.h"
#include "api/outputs.h"
#include "api/paged_indices.h"
#include "core/fail.h"
#include "core/latent_problem.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

// `rows` and any `rope` after them make up a row of the cache. Returns the rope's view.
Rows checked_channels(const Argument& rows, const char* rope_name, const Tensor* rope,
                      const char* cache_name, const LatentCache& cache, const Outputs& outputs) {
  const int channels = rows.count(-1, "channels");
  const int expected = cache.channels - (rope != nullptr ? kRopeChannels : 0);
  if (channels != expected) {
    fail(ErrorKind::value, rows.name(), " has shape ", rows.shape(), ", but must have ", expected,
         " channels, as ", cache_name, " has rows of ", cache.channels,
         rope != nullptr ? " and 64 are given apart" : "");
  }
  if (cache.format == LatentFormat::plain && cache.dtype != rows.tensor().dtype) {
    fail(ErrorKind::type, cache_name, " has dtype ", name_of(cache.dtype), ", but must be ",
         name_of(rows.tensor().dtype), ", as ", rows.name(), " is, or hold bytes");
  }
  if (rope == nullptr) return {};
  const Argument last = outputs.input({rope_name}, *rope, kFloatTypes);
  auto shape = rows.tensor().shape;
  shape[rows.rank() - 1] = kRopeChannels;
  last.require_shape(std::span(shape).first(static_cast<std::size_t>(rows.rank())),
                     "64 more channels for each row");
  last.require_dtype_of(rows);
  last.require_adjacent_channels();
  return {rope->data, rope->dtype, {.token = last.stride(0), .head = last.stride(1)}};
}

void set_queries(LatentProblem& problem, const LatentAttentionArgs& args, const Argument& q,
                 const Outputs& outputs) {
  const LatentCache& cache = problem.sources[0].cache;
  const bool has_rope = cache.channels == kLatentChannels + kRopeChannels;
  if (!has_rope && cache.channels != kLatentChannels) {
    fail(ErrorKind::value, kKeysNames.cache, " has rows of ", cache.channels,
         " channels, but for attention they must have 576 or 512");
  }
  if (args.q_rope && !has_rope) {
    fail(ErrorKind::value, "q_rope is given, but ", kKeysNames.cache,
         " has rows of 512 channels: pass q whole");
  }
  problem.q = q.rows(false);
  problem.q_rope =
      checked_channels(q, "q_rope", pointer_to(args.q_rope), kKeysNames.cache, cache, outputs);
  if (has_rope && !args.q_rope) {
    problem.q_rope = problem.q;
    problem.q_rope.data = static_cast<std::byte*>(args.q.data) +
                          (q.empty() ? 0 : kLatentChannels * size_of(args.q.dtype));
  }
}

void require_alike(const LatentKeys& keys, const LatentKeys& extra) {
  const LatentCache& own = keys.cache;
  const LatentCache& other = extra.cache;
  if (own.format != other.format || own.dtype != other.dtype || own.channels != other.channels) {
    fail(ErrorKind::value, kExtraNames.cache, " differs from ", kKeysNames.cache,
         " in its dtype or its last axis, but the two must have one format");
  }
  if (keys.batch.requests != extra.batch.requests) {
    fail(ErrorKind::value, kExtraNames.seq_lens, " has ", extra.batch.requests,
         " requests, but must have ", keys.batch.requests, ", as keys has");
  }
}

void run(const LatentAttentionArgs& args, const Context& context) {
  const Argument q({"q"}, args.q, kFloatTypes);
  q.require_rank(3, "[T, H, D]");
  const Backend backend = backend_for(q);
  if (backend == Backend::gpu) require_half_precision_on_gpu(q);
  LatentProblem problem{.device = args.q.device,
                        .heads = q.count(1, "heads"),
                        .source_count = args.extra ? 2 : 1,
                        .scale = checked_scale(args.scale, kLatentChannels),
                        .batch_invariant = args.batch_invariant,
                        .lse_of_keys = args.lse_of_keys,
                        .skips_bad_entries = args.skip_bad_entries};

  Outputs outputs(q);
  const std::array<std::int64_t, 3> shape{args.q.shape[0], problem.heads, kLatentChannels};
  const SoftmaxOutputs results =
      outputs.add_softmax(shape, &args.out, pointer_to(args.lse), nullptr);
  problem.out = results.out;
  problem.lse = results.lse;
  Argument({"out"}, args.out, kFloatTypes).require_dtype_of(q);
  if (args.max_logits) {
    const Argument largest({"max_logits"}, *args.max_logits, kFloat32Only);
    largest.require_shape({shape[0], shape[1]}, "one number for each query and head");
    problem.max_logits = outputs.add(largest).row_scalars(false);
  }
  outputs.check_input(q);
  problem.sinks = outputs.sinks(args.sinks, problem.heads);

  const std::array latents{&args.keys, pointer_to(args.extra)};
  const std::array names{&kKeysNames, &kExtraNames};
  for (int i = 0; i < problem.source_count; ++i) {
    problem.sources[i] = latent_keys(*latents[i], *names[i], args.rows, q, backend, outputs);
    if (args.causal) continue;
    const std::int64_t right = latents[i]->window.right;
    problem.sources[i].window_right =
        right < 0 ? kMaxTokens : static_cast<int>(std::min<std::int64_t>(right, kMaxTokens));
  }
  set_queries(problem, args, q, outputs);
  if (args.extra) require_alike(problem.sources[0], problem.sources[1]);

  if (q.empty()) return;
  for (int i = 0; i < problem.source_count && checks_index_values(backend); ++i) {
    check_index_values(problem.sources[i], *latents[i], *names[i],
                       {backend, problem.device, context}, args.skip_bad_entries);
  }
  if (backend == Backend::gpu) {
    gpu::latent_attention(problem, context);
  } else {
    cpu::latent_attention(problem);
  }
}

void run(const AppendLatentArgs& args, const Context& context) {
  const Argument x({"x"}, args.x, kFloatTypes);
  const Argument cache({"cache"}, args.cache, kInputTypes);
  if (x.rank() != 2 && (x.rank() != 3 || args.x.shape[1] != 1)) {
    fail(ErrorKind::value, "x has shape ", x.shape(), ", but must be [T, D] or [T, 1, D]");
  }
  x.require_adjacent_channels();
  const Backend backend = backend_for(x);
  if (backend == Backend::gpu) require_half_precision_on_gpu(x);
  Outputs outputs(x);
  outputs.add(cache);
  outputs.check_input(x);
  AppendLatentProblem problem{
      .cache = latent_cache(cache, "cache.scale", pointer_to(args.scale), backend, outputs),
      .x = {args.x.data, args.x.dtype, {.token = x.stride(0)}},
      .x_channels = x.count(-1, "channels")};
  problem.x_rope =
      checked_channels(x, "x_rope", pointer_to(args.x_rope), "cache", problem.cache, outputs);
  const Argument slots = outputs.input({"slots"}, args.slots, kIndexTypes);
  slots.require_shape({args.x.shape[0]}, "one slot for each token");
  problem.places = {.device = args.x.device,
                    .tokens = x.count(0, "tokens"),
                    .heads = 1,
                    .pages = problem.cache.pages,
                    .page_slots = problem.cache.page_slots,
                    .slots = slots.index_vector()};

  if (x.empty()) return;
  if (checks_index_values(backend)) {
    check_index_values(problem.places, {backend, args.x.device, context});
  }
  if (backend == Backend::gpu) {
    gpu::append_latent(problem, context);
  } else {
    cpu::append_latent(problem);
  }
}

}  // namespace
}  // namespace api

void latent_attention(const LatentAttentionArgs& args, const Context& context) {
  api::run(args, context);
}

void append_latent(const AppendLatentArgs& args, const Context& context) {
  api::run(args, context);
}

}  // namespace foveal
