#include <optional>

#include "api/argument.h"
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

// The arguments for K or for V.
struct Side {
  Argument source;
  Argument cache;
  const char* scale_name;
  const Tensor* scale;
  bool finds_scale;

  void add_outputs(Outputs& outputs) const {
    outputs.add(cache);
    if (!finds_scale) return;
    if (scale == nullptr) {
      fail(ErrorKind::value, scale_name, " is absent, but a scale to be found needs a buffer");
    }
    const Argument found({scale_name}, *scale, kFloat32Only);
    const auto& shape = cache.tensor().shape;
    found.require_shape({shape[0], shape[1], shape[2], 1}, "one to find for each slot and head");
    outputs.add(found);
  }

  [[nodiscard]] AppendProblem::Side checked(Backend backend, const Outputs& outputs) const {
    outputs.check_input(source);
    AppendProblem::Side side{.source = source.rows(false),
                             .cache = cache_rows(cache, backend),
                             .width = source.head_size(),
                             .finds_scale = finds_scale};
    if (scale == nullptr) return side;
    const Argument scales({scale_name}, *scale, kFloat32Only);
    if (!finds_scale) outputs.check_input(scales);
    side.scale = cache_scale(scales, cache);
    return side;
  }
};

// Absent for a cache of keys alone.
std::optional<Side> values_of(const AppendKvArgs& args) {
  if (args.v && args.v_cache) {
    return Side{{{"v"}, *args.v, kFloatTypes},
                {{"v_cache"}, *args.v_cache, kInputTypes},
                "v_scale",
                pointer_to(args.v_scale),
                args.find_v_scale};
  }
  if (args.v || args.v_cache) {
    fail(ErrorKind::value, args.v ? "v_cache" : "v", " is absent, but v and v_cache go together");
  }
  if (args.v_scale || args.find_v_scale) {
    fail(ErrorKind::value, "v_scale is given or to be found, but v_cache is absent");
  }
  return std::nullopt;
}

void run(const AppendKvArgs& args, const Context& context) {
  const Side k{{{"k"}, args.k, kFloatTypes},
               {{"k_cache"}, args.k_cache, kInputTypes},
               "k_scale",
               pointer_to(args.k_scale),
               args.find_k_scale};
  const std::optional<Side> v = values_of(args);
  k.source.require_rank(3, "[T, Hkv, D]");
  k.cache.require_rank(4, "[pages, page_size, Hkv, D]");
  require_cache_for(k.source, k.cache);
  const CacheShape shape = cache_shape(k.cache);
  AppendProblem problem{.device = args.k.device,
                        .tokens = k.source.count(0, "tokens"),
                        .heads = k.cache.count(2, "heads"),
                        .pages = shape.pages,
                        .page_slots = shape.page_slots};
  k.source.require_shape({problem.tokens, problem.heads, k.source.head_size()},
                         "a key for each head of k_cache");
  const Backend backend = backend_for(k.source);
  if (backend == Backend::gpu) require_gpu_tokens(k.source);
  if (v) {
    require_values_for(k.cache, v->cache, backend);
    v->source.require_shape({problem.tokens, problem.heads, v->cache.head_size()},
                            "the same as k, with v_cache's head size");
    v->source.require_dtype_of(k.source);
  }

  Outputs outputs(k.source);
  k.add_outputs(outputs);
  if (v) v->add_outputs(outputs);
  problem.k = k.checked(backend, outputs);
  if (v) problem.v = v->checked(backend, outputs);
  const Argument slots = outputs.input({"slots"}, args.slots, kIndexTypes);
  slots.require_shape({problem.tokens}, "one slot for each token");
  problem.slots = slots.index_vector();

  if (k.source.empty()) return;
  if (checks_index_values(backend)) check_index_values(problem, {backend, problem.device, context});
  if (backend == Backend::gpu) {
    gpu::append_kv(problem, context);
  } else {
    cpu::append_kv(problem);
  }
}

}  // namespace
}  // namespace api

void append_kv(const AppendKvArgs& args, const Context& context) { api::run(args, context); }

}  // namespace foveal
