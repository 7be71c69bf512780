// Split-KV without a second launch: the blocks of a cluster each take one split of the same item.
// Every warp's rows have an owner among them, to which the others send their accumulators. These
// land where the owner's keys and values were.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/cluster.cuh"
#include "kernels/forward/sm90/medium/params.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/row_result.cuh"
#include "tile/softmax.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::medium {

// The ticket of this block's only item.
FOVEAL_DEVICE int cluster_ticket(const Params& params) {
  const int cluster = arch::block_index() / params.splits;
  const int split_items = params.head_groups.value() * params.query_tiles.value();
  const int sequence = cluster / params.query_tiles / params.head_groups;
  return cluster +
         (sequence * (params.plan.splits - 1) + arch::block_index() % params.splits) * split_items;
}

// `warp` counts the item's warps, which call this once the cluster's barrier has shown that no
// block needs its keys. Returns whether this warp owns its rows, and then has all of their splits.
template <class Shared>
FOVEAL_DEVICE bool merge_in_cluster(const Params& params, Shared& shared, int warp,
                                    tile::OnlineSoftmax& softmax,
                                    tile::Accumulator<Shared::kWidth>& output) {
  constexpr int kQuads = Shared::kWidth / 8;
  using Quad = tile::Vector<float, 4>;
  using Letter = Quad[1 + kQuads][tile::kWarpThreads];
  static_assert(sizeof(Letter) == letter_bytes(Shared::kWidth));
  const int others = params.plan.splits - 1;
  const int rank = arch::block_index() % params.splits;
  const int owner = warp % params.splits;
  Letter* const inbox = reinterpret_cast<Letter*>(shared.keys) + warp / params.splits * others;
  arch::Barrier& delivered = shared.delivered[warp];
  const int lane = tile::lane_index();

  if (rank != owner) {
    Letter& letter = inbox[rank > owner ? rank - 1 : rank];
    const auto send = [&](int place, float a, float b, float c, float d) {
      const arch::Bytes16 bits{
          {arch::float_bits(a), arch::float_bits(b), arch::float_bits(c), arch::float_bits(d)}};
      arch::send_to_block(owner, &letter[place][lane], bits, delivered);
    };
    send(kQuads, softmax.reference[0], softmax.reference[1], softmax.partial_sum[0],
         softmax.partial_sum[1]);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float* const own = output.values + 4 * quad;
      send(quad, own[0], own[1], own[2], own[3]);
    }
    return false;
  }

  if (arch::elect_one())
    arch::arrive_expecting(delivered, others * static_cast<int>(sizeof(Letter)));
  arch::wait(delivered, 0);
  const auto for_each_letter = [&](const auto& visit) {
#pragma unroll 1
    for (Letter* letter = inbox; letter != inbox + others; ++letter)
      visit([&](int place) { return &(*letter)[place][lane]; });
  };

  float own_weights[tile::kThreadRows] = {softmax.reference[0], softmax.reference[1]};
  for_each_letter([&](const auto& quad) {
    const Quad head = *quad(kQuads);
    for (int row = 0; row < tile::kThreadRows; ++row)
      softmax.reference[row] = arch::max(softmax.reference[row], head.elements[row]);
  });
  for (int row = 0; row < tile::kThreadRows; ++row) {
    own_weights[row] = tile::weight_of(own_weights[row], softmax.reference[row]);
    softmax.partial_sum[row] *= own_weights[row];
  }
  // A letter's references become its weights.
  for_each_letter([&](const auto& quad) {
    Quad& head = *quad(kQuads);
    for (int row = 0; row < tile::kThreadRows; ++row) {
      head.elements[row] = tile::weight_of(head.elements[row], softmax.reference[row]);
      softmax.partial_sum[row] += head.elements[row] * head.elements[2 + row];
    }
  });
  // A few columns at a time: in a loop over all of them, the compiler would copy the accumulator.
  constexpr int kAtOnce = kQuads % 4 == 0 ? 4 : 2;
#pragma unroll
  for (int first = 0; first < kQuads; first += kAtOnce) {
    float sums[4 * kAtOnce] = {};
    for_each_letter([&](const auto& quad) {
      const Quad head = *quad(kQuads);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Quad part = *quad(first + i);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[4 * i + j] += head.elements[j / 2] * part.elements[j];
      }
    });
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      float& value = output.values[4 * first + i];
      value = arch::fma(value, own_weights[i / 2 % 2], sums[i]);
    }
  }
  return true;
}

}  // namespace foveal::gpu::medium
