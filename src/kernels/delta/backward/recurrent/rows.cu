// The steps in which a warp takes one token of one value head.
#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/delta_scans.h"
#include "core/views.h"
#include "kernels/common/row_grid.cuh"
#include "kernels/delta/activations.cuh"
#include "kernels/delta/backward/recurrent/inputs.cuh"
#include "kernels/delta/backward/recurrent/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::recurrent {
namespace {

FOVEAL_DEVICE bool is_owned(const DeltaProblem& problem, const GridRow& row) {
  const TokenRange owned = problem.owned_tokens();
  return row.batch < value_rows(problem).batch && row.token >= owned.first &&
         row.token - owned.first < owned.count;
}

// Calls `visit(place)` for this lane's channels.
template <class Visit>
FOVEAL_DEVICE void for_own_places(const GridRow& row, int head, int width, const Visit& visit) {
  for (int channel = tile::lane_index(); channel < width; channel += tile::kWarpThreads) {
    visit(Place{row.batch, row.token, head, channel});
  }
}

FOVEAL_DEVICE void normalize(const DeltaProblem& problem, const GridRow& row, int head,
                             const Rows& raw, const Rows& target) {
  float squares = 0;
  for_own_places(row, head, problem.key_dim, [&](const Place& place) {
    const float element = place.load(raw);
    squares += element * element;
  });
  const float factor = norm_factor(problem, tile::sum_over_lanes<tile::kWarpThreads>(squares));
  float* const unit = fp32_row(target, row.batch, row.token, head);
  for_own_places(row, head, problem.key_dim,
                 [&](const Place& place) { unit[place.channel] = place.load(raw) * factor; });
  if (tile::lane_index() == 0) unit[problem.key_dim] = factor;
}

FOVEAL_KERNEL(kRowGridThreads, 1) void operands_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  const DeltaProblem& problem = params.problem.forward;
  const GridRow row(value_rows(problem));
  if (!is_owned(problem, row)) return;
  const DeltaGate& gate = problem.gate;
  const float rate = rate_of(gate, row.head);
  float* const decays = fp32_row(params.decays, row.batch, row.token, row.head);
  for_own_places(row, row.head, gate_width(problem), [&](const Place& place) {
    const float x = place.load(problem.g) + bias_of(gate, row.head, place.channel);
    decays[place.channel] = decay_factor(log_decay(gate, x, rate));
  });
  if (row.head >= problem.heads) return;
  normalize(problem, row, row.head, problem.q, params.queries);
  normalize(problem, row, row.head, problem.k, params.keys);
}

FOVEAL_KERNEL(kRowGridThreads, 1) void values_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  const DeltaProblem& problem = params.problem.forward;
  const GridRow row(value_rows(problem));
  if (!is_owned(problem, row)) return;
  float* const residuals = fp32_row(params.scans.residuals, row.batch, row.token, row.head);
  float* const d_updates = fp32_row(params.scans.d_updates, row.batch, row.token, row.head);
  float total = 0;
  for_own_places(row, row.head, problem.value_dim, [&](const Place& place) {
    const float logit = raw_beta(problem, place);
    const float beta = activated_beta(problem, logit);
    const float d_beta =
        residuals[place.channel] * d_updates[place.channel] * beta_slope(problem, logit);
    if (problem.beta_per_channel) place.store(params.problem.d_beta, d_beta);
    total += d_beta;
    residuals[place.channel] *= beta;
    d_updates[place.channel] *= beta;
    place.store(params.problem.d_v, d_updates[place.channel]);
  });
  total = tile::sum_over_lanes<tile::kWarpThreads>(total);
  if (!problem.beta_per_channel && tile::lane_index() == 0) {
    Place{row.batch, row.token, row.head, 0}.store(params.problem.d_beta, total);
  }
}

}  // namespace

void prepare_operands(const Params& params, void* stream) {
  arch::launch<operands_kernel>(row_grid(value_rows(params.problem.forward)), stream, params);
}

void find_value_gradients(const Params& params, void* stream) {
  arch::launch<values_kernel>(row_grid(value_rows(params.problem.forward)), stream, params);
}

}  // namespace foveal::gpu::delta::backward::recurrent
