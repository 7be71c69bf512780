// Sums d_q and d_k over a group's value heads, and takes them back through the norms. A norm takes
// out the part along its input, which needs every channel. So until the last head and part, each
// thread keeps its sums in scratch memory of its own.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/place.cuh"
#include "kernels/delta/backward/chunked/slab.cuh"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {

// Its arrays have q's slab, and then k's.
class KeyGradients {
 public:
  FOVEAL_DEVICE KeyGradients(const GradientParams& params, PairStorage& shared, const Seat& seat,
                             KeyTile (&tiles)[2], Slab (&gradients)[2])
      : params_(params),
        problem_(params.problem.forward),
        shared_(shared),
        seat_(seat),
        tiles_(tiles),
        gradients_(gradients),
        inputs_{seat.load(tiles[kByQuery], seat.half), seat.load(tiles[kByKey], seat.half)} {}

  FOVEAL_DEVICE void add_kept(int part) {
    for_each_kept(part, [](float* values, const float* kept) {
      const auto four = tile::load_vector<4>(kept);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] += four.elements[i];
    });
  }

  FOVEAL_DEVICE void gather(Course course) {
    if (!course.is_first_head) add_kept(course.part);
    if (!course.finishes()) {
      for_each_kept(course.part, [](const float* values, float* kept) {
        tile::store_vector<4>(kept, {{values[0], values[1], values[2], values[3]}});
      });
    }
    if (!course.is_last_head || !problem_.normalize_qk) return;
#pragma unroll
    for (int reader = 0; reader < 2; ++reader) {
      TokenDots dots;
      dots.add(inputs_[reader], gradients_[reader]);
      const float squared_norm = shared_.squared_norms[reader].at(TokenDots::token_of(seat_));
      publish_sum(shared_.alignments[reader], dots.over_channels(seat_.lane) * squared_norm,
                  course.part, seat_);
    }
  }

  // After the last `gather`, and a barrier.
  FOVEAL_DEVICE void finish() {
    if (problem_.normalize_qk) {
#pragma unroll
      for (int reader = 0; reader < 2; ++reader) project(reader);
    }
#pragma unroll
    for (int reader = 0; reader < 2; ++reader)
      seat_.store(tiles_[reader], problem_.q.dtype, gradients_[reader]);
  }

 private:
  template <class Visit>
  FOVEAL_DEVICE void for_each_kept(int part, const Visit& visit) {
    float* const kept = params_.sums + (arch::block_index() * params_.parts + part) * kPartSums +
                        4 * arch::thread_index();
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i)
      visit(gradients_[i / kGroups].values + 4 * (i % kGroups), kept + 4 * kThreads * i);
  }

  FOVEAL_DEVICE void project(int reader) {
    const float along = sum_over_warps(shared_.alignments[reader], TokenDots::token_of(seat_));
#pragma unroll
    for (int own = 0; own < kOwnTokens; ++own) {
      const float factor =
          arch::shuffle(along, tile::kRowLanes * own + seat_.lane % tile::kRowLanes);
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) {
        float& element = gradients_[reader].at(row, own / 2, own % 2);
        element = arch::fma(-factor, inputs_[reader].at(row, own / 2, own % 2), element);
      }
    }
  }

  const GradientParams& params_;
  const DeltaProblem& problem_;
  PairStorage& shared_;
  const Seat& seat_;
  KeyTile (&tiles_)[2];
  Slab (&gradients_)[2];
  PackedSlab inputs_[2];
};

}  // namespace foveal::gpu::delta::backward::chunked
