// The gradients of 64 tokens, from the state S before them, its gradient E after them, their
// updates U, and Z, which is d_v. chunked/preparation.cuh has the other symbols. With
// D_ij = e^(G_i - G_j), and q and k before their norms:
//
//   dP = diag(m) dO U^T  (j <= i)      dB = -diag(n) Z U^T  (j < i)      d_beta ~ Z . U
//   a  = m e^G (dO S)                  r  = -n e^G (Z S)                 w = e^(G_end - G) (U E)
//   d_q_i = a_i + sum_j dP_ij k_j D_ij
//   d_k_i = r_i + w_i + sum_j dB_ij k_j D_ij + sum_l (dP_li q_l + dB_li k_l) D_li
//   d_g_t = e^G_end (S * E) + sum_(i >= t) (q_i a_i + k_i r_i) + sum_(j < t) k_j w_j
//           + sum_(i >= t > j) (dP_ij q_i + dB_ij k_i) k_j D_ij
//
// Each warp takes 16 key channels of half the tokens. With all 64, its code would outgrow the
// instruction caches, and 40% of its time would go to fetching that.
//
//   after barrier   the warps                                     meanwhile, if there is room
//   first           store the last place, and sum over values     q, k and the gates load
//   second          find the terms                                the next values load
//   third           go back through the norms and activations
#pragma once

#include <type_traits>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "foveal/tensor.h"
#include "kernels/delta/backward/chunked/channel_gates.cuh"
#include "kernels/delta/backward/chunked/channel_terms.cuh"
#include "kernels/delta/backward/chunked/head_terms.cuh"
#include "kernels/delta/backward/chunked/key_gradients.cuh"
#include "kernels/delta/backward/chunked/levels.cuh"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/place.cuh"
#include "kernels/delta/backward/chunked/slab.cuh"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "kernels/delta/backward/chunked/token_scales.cuh"
#include "kernels/delta/backward/chunked/transfers.cuh"
#include "kernels/delta/backward/chunked/value_products.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {

// `step` counts the block's places.
template <class Shared>
class Gradients {
 public:
  FOVEAL_DEVICE Gradients(const GradientParams& params, Shared& shared)
      : params_(params), problem_(params.problem.forward), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    if constexpr (Shared::kPerChannel)
      set_up_levels(shared_, tile::warp_index(), tile::lane_index());
    if (tile::warp_index() == kPlanningWarp) {
      Planner planner(params_, shared_.itinerary);
      planner.set_up();
      planner.plan(0);
    }
    arch::sync_block();
    arch::wait_for_previous_kernel();
    arch::allow_next_kernel();
    if (kRoomy && shared_.itinerary.course(0).has_values()) request_values(0, 0);
#pragma unroll 1
    for (int step = 0;; ++step) {
      const Course course = shared_.itinerary.course(step);
      if (kRoomy && course.has_values()) await_values(step, 0);
      arch::sync_block();
      if (course.has_values()) [[likely]] {
        take(step);
        continue;
      }
      deliver_last(step);
      if (course.tokens == 0) return;
      look_ahead(step);
      revisit(step, course);
    }
  }

 private:
  static constexpr bool kRoomy = Shared::kRoomy;
  static constexpr int kPlanningWarp = PairShare::kFirstFreeWarp;
  static constexpr int kScalingWarp = kPlanningWarp + 1;

  using Unit = ValueUnit<kRoomy>;
  using Terms = std::conditional_t<Shared::kPerChannel, ChannelTerms<Shared>, HeadTerms<Shared>>;

  // It stays in shared memory: the registers are needed.
  [[nodiscard]] FOVEAL_DEVICE const Place& place(int step) const {
    return shared_.itinerary.place(step);
  }

  [[nodiscard]] FOVEAL_DEVICE TokenSums& token_sums(int step) const {
    return params_.token_sums[params_.state_of(place(step).record, place(step).head)];
  }

  FOVEAL_DEVICE void request_values(int step, int panel) {
    if (tile::warp_index() == kScalingWarp && panel == 0)
      request_token_factors(shared_, step, tile::lane_index());
    transfers_.request_values(step, panel);
  }

  FOVEAL_DEVICE void await_values(int step, int panel) {
    transfers_.await_values(step, panel);
    Unit::show_copies();
    if (tile::warp_index() == kScalingWarp && panel == 0)
      publish_token_scales(shared_, problem_, tile::lane_index());
  }

  FOVEAL_DEVICE void deliver_last(int step) {
    if (step > 0) transfers_.deliver_keys(step - 1, shared_.itinerary.course(step - 1));
  }

  FOVEAL_DEVICE void look_ahead(int step) {
    if constexpr (kRoomy) transfers_.request_keys(step);
    if (tile::warp_index() == kPlanningWarp) Planner(params_, shared_.itinerary).plan(step + 1);
  }

  // With the second barrier.
  FOVEAL_DEVICE void await_keys(int step) {
    if constexpr (!kRoomy) {
      arch::sync_block();
      transfers_.request_keys(step);
    }
    transfers_.await_keys();
    arch::sync_block();
    if (!shared_.itinerary.course(step + 1).has_values()) return;
    if constexpr (kRoomy) request_values(step + 1, 0);
    transfers_.prefetch(step + 1);
  }

  FOVEAL_DEVICE void take(int step) {
    StateProducts products;
    multiply(step, products);
    await_keys(step);

    const Course course = shared_.itinerary.course(step);
    const Seat seat;
    Terms terms(params_, shared_, seat);
    terms.add(products, course);
    KeyGradients key_gradients(params_, shared_, seat, shared_.panels.keys.inputs, products.reads);
    key_gradients.gather(course);
    arch::sync_block();

    if (course.finishes()) key_gradients.finish();
    TokenSums& sums = token_sums(step);
    const float total = terms.finish(place(step), course, sums);
    if (seat.lane == 0) sums.totals[course.part][seat.warp] = total;
  }

  FOVEAL_DEVICE void revisit(int step, Course course) {
    await_keys(step);
    const Seat seat;
    Slab gradients[2]{};
    KeyGradients key_gradients(params_, shared_, seat, shared_.panels.keys.inputs, gradients);
    key_gradients.add_kept(course.part);
    key_gradients.finish();
  }

  FOVEAL_DEVICE void multiply(int step, StateProducts& products) {
    Slab pairs{};
    Unit unit;
    auto& values = shared_.panels.values;
    if constexpr (kRoomy) unit.start(values, products, pairs);
    const GateParameters parameters(problem_, place(step));
    deliver_last(step);
    look_ahead(step);
    if constexpr (Shared::kPerChannel) parameters.publish(shared_);
    if constexpr (kRoomy) unit.finish(values, products, pairs);
#pragma unroll 1
    for (int panel = kRoomy ? 1 : 0; panel * Shared::kPanelSteps * kSquareSide < problem_.value_dim;
         ++panel) {
      arch::sync_block();
      request_values(step, panel);
      await_values(step, panel);
      arch::sync_block();
      unit.start(values, products, pairs);
      unit.finish(values, products, pairs);
    }
    unit.hand_over(products);
    const Seat seat;
    if (PairShare share(seat); share.present()) share.publish(pairs, shared_, token_sums(step));
  }

  const GradientParams& params_;
  const DeltaProblem& problem_;
  Shared& shared_;
  Transfers<Shared> transfers_{params_, shared_};
};

template <class Shared>
FOVEAL_KERNEL(kThreads, 1)
void gradients_kernel(const FOVEAL_GRID_CONSTANT GradientParams params) {
  Gradients<Shared>(params, arch::shared_storage<Shared>()).run();
}

template <bool PerChannel, bool Roomy>
void launch_gradients(const GradientParams& params, int blocks, void* stream) {
  constexpr int kBytes = sizeof(Storage<PerChannel, Roomy>);
  static_assert(kBytes <= (Roomy ? 227 : 99) * 1024, "more shared memory than a block may have");
  const arch::LaunchShape shape{
      .blocks = blocks, .threads = kThreads, .shared_bytes = kBytes, .overlap_previous = true};
  if (params.problem.forward.q.dtype == DType::float16)
    return arch::launch<gradients_kernel<Storage<PerChannel, Roomy, PerChannel>>>(shape, stream,
                                                                                  params);
  arch::launch<gradients_kernel<Storage<PerChannel, Roomy>>>(shape, stream, params);
}

}  // namespace foveal::gpu::delta::backward::chunked
