#include "kernels/forward/sm90/medium/launch.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "arch/sm90/tensor_map.h"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/score_options.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/counter.h"
#include "kernels/common/mappable_inputs.h"
#include "kernels/common/route.h"
#include "kernels/common/sm90/clipping_map.h"
#include "kernels/common/target.h"
#include "kernels/forward/dense_bias.h"
#include "kernels/forward/sm90/dense/config.h"
#include "kernels/forward/sm90/dense/launch.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/plan.h"
#include "kernels/forward/sm90/medium/instances.h"
#include "kernels/forward/sm90/medium/params.h"
#include "kernels/forward/sm90/medium/plan.h"
#include "kernels/masks/summarize.h"

namespace foveal::gpu::medium {
namespace {

using dense::kWarpgroupRows;

template <std::size_t... Indices>
constexpr auto make_launchers(std::index_sequence<Indices...> /*indices*/) {
  return std::array{&launch_instance<Indices>...};
}

constexpr auto kLaunchers = make_launchers(std::make_index_sequence<kConfigs.size()>{});

arch::TensorMap bias_map(const AttentionProblem& problem) {
  const Strides& strides = problem.mask.strides;
  const int bytes = size_of(problem.mask.dtype);
  return arch::make_tensor_map(
      {.data = problem.mask.data,
       .extents = {problem.kv_tokens, problem.q_tokens, problem.heads, problem.batch, 1},
       .stride_bytes = {strides.token * bytes, strides.head * bytes, strides.batch * bytes, 0},
       .box = {kTileKeys, kWarpgroupRows, 1, 1, 1}});
}

void launch(const AttentionProblem& given, const Call& call) {
  const Plan plan = make_plan(given, call.target.num_sms);
  trace::RouteScope::note_plan({{"packed_heads", plan.packed_heads},
                                {"item_tokens", plan.block_tokens},
                                {"splits", plan.splits}});
  const Context& context = call.context;
  const Config& config = kConfigs.at(plan.config_idx);
  AttentionProblem problem = with_mappable_inputs(given, context);
  if (config.biased) problem.mask = forward::as_dense_bias(problem, context);
  Params params{dense::params_for(problem, plan, plan.packed_heads * plan.ticket_items, {}, call),
                config.biased ? bias_map(problem) : arch::TensorMap{}, plan.ticket_items,
                Divisor(plan.block_tokens), Divisor(plan.packed_heads)};
  params.exact_maximum = !problem.outputs.normalized();
  params.transforms_scores = params.scale.capped() || params.scale.outer <= 0;
  const auto row_map = [&](const Rows& rows, const RowsShape& shape) {
    return clipping_map(rows, shape, plan.warpgroup_tokens, plan.packed_heads);
  };
  params.q_map = row_map(problem.q, problem.q_shape());
  params.k_map = clipping_map(problem.k, problem.k_shape(), kTileKeys);
  params.v_map = clipping_map(problem.v, problem.v_shape(), kTileKeys);
  params.staged_output = problem.outputs.out.dtype != DType::float32 && plan.splits == 1;
  if (params.staged_output) params.out_map = row_map(problem.outputs.out, problem.out_shape());

  if (plan.dynamic) params.tickets_drawn = zeroed_counter(context);
  if (problem.mask.data != nullptr)
    params.mask_summary = summarize_mask(problem, plan.block_tokens, plan.packed_heads, context);
  kLaunchers.at(plan.config_idx)(params, context.stream);
}

bool takes(const AttentionProblem& problem) {
  const int config_idx = choose_config(problem);
  const Rows& out = problem.outputs.out;
  if (std::cmp_equal(config_idx, kConfigs.size()) || problem.k_shape().rows() == 0 ||
      !is_mappable(out, problem.out_shape()) ||
      (out.dtype != problem.q.dtype && out.dtype != DType::float32)) {
    return false;
  }
  const Config& config = kConfigs.at(config_idx);
  if (problem.mask.data != nullptr && config.width > kWidestMasked) return false;
  // TMA needs a tile of the bias to start on 16 bytes. A copy must not dwarf the other arrays.
  constexpr std::int64_t kSmallCopy = 1 << 22;
  const std::int64_t rows = problem.q_shape().rows() + problem.k_shape().rows();
  return !config.biased ||
         (problem.mask.dtype == problem.q.dtype && problem.options.window_left >= kUnbounded &&
          forward::copied_bias(problem) <= std::max(2 * rows * config.width, kSmallCopy));
}

bool fits(const AttentionProblem& problem, const Target& target) {
  if (!takes(problem)) return false;
  if (problem.dropout.present()) return true;
  // Shorter sequences would leave much of each tile empty.
  const dense::Lengths lengths(problem);
  const bool packed = problem.cu_seqlens_q.present();
  if (std::max(lengths.queries, lengths.keys) <= (packed ? 20 : 56)) return false;
  // The dense kernel reads a bias slowly.
  if (kConfigs.at(choose_config(problem)).biased) return true;
  // But without a causal mask it starts at the diagonal, which suits the logits of real models.
  return make_plan(problem, target.num_sms).time * (has_window(problem) ? 0.97 : 1.03) <
         dense::estimated_time(problem, target);
}

using enum Needs;

}  // namespace

const Route<AttentionProblem> kRoute{"forward/sm90/medium",
                                     causal | window | q_offset | softcap | sinks | lengths | lse |
                                         state | varlen | mask | bias | dropout,
                                     fits, launch};

}  // namespace foveal::gpu::medium
