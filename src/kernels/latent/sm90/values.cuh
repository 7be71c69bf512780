// The last two warpgroups each sum half of the value channels, for all rows.
#pragma once

#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "kernels/latent/sm90/storage.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent::sm90 {

using Values = tile::Accumulator<kGroupChannels>;

FOVEAL_DEVICE int own_row(int row) {
  return arch::thread_index() / tile::kWarpThreads % tile::kWarpgroupWarps * tile::kWarpRows +
         tile::fragment_row(row);
}

FOVEAL_DEVICE void rescale(Values& values, const float (&factors)[kWideRows]) {
  const float own[tile::kThreadRows] = {factors[own_row(0)], factors[own_row(1)]};
  if (arch::any_lane(own[0] != 1 || own[1] != 1)) values.scale_rows(own);
}

template <class T>
FOVEAL_DEVICE void store_values(const Values& values, const PieceNote& note, int first_channel) {
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    void* const target = note.rows.targets[own_row(row)];
    if (note.piece.slot >= 0) {
      if (target == nullptr) continue;
      float* const first = static_cast<float*>(target) + first_channel + tile::fragment_column();
#pragma unroll
      for (int group = 0; group < Values::kGroups; ++group)
        tile::store_vector<2, float>(first + 8 * group,
                                     {{values.at(row, group, 0), values.at(row, group, 1)}});
      continue;
    }
    // Neighbouring lanes swap pairs, so that a row's lanes write a whole sector.
    const bool is_odd = tile::lane_index() % 2 == 1;
    const int word = (first_channel + tile::fragment_column() + (is_odd ? 6 : 0)) / 2;
#pragma unroll
    for (int group = 0; group < Values::kGroups; group += 2) {
      const std::uint32_t low = arch::pack<T>(values.at(row, group, 0), values.at(row, group, 1));
      const std::uint32_t high =
          arch::pack<T>(values.at(row, group + 1, 0), values.at(row, group + 1, 1));
      const std::uint32_t received = arch::shuffle_xor(is_odd ? low : high, 1);
      if (target == nullptr) continue;
      tile::store_vector<2, std::uint32_t>(static_cast<std::uint32_t*>(target) + word + 4 * group,
                                           {{is_odd ? received : low, is_odd ? high : received}});
    }
  }
}

template <class T>
FOVEAL_DEVICE void sum_values(Storage& shared, int group) {
  constexpr int kSteps = kStepKeys / 16;
  // ptxas refuses an instruction that needs more registers than the kernel starts with.
  constexpr int kAtOnce = kGroupChannels / 2;
  constexpr int kOffset = kAtOnce * kStepKeys * sizeof(T) / 16;  // in a descriptor's units
  tile::RingCursor<kStages> stages;
  tile::RingCursor<2> weights;
  for (tile::RingCursor<2> notes;;) {
    const auto note_at = notes.take();
    shared.note_ring.wait_full(note_at);
    const PieceNote& note = shared.notes[note_at.slot];
    if (note.piece.request < 0) return;
    for (int i = 0; i < kQueryStages; ++i) stages.take();
    Values values{};
#pragma unroll 1
    for (int left = tile::uniform(note.piece.steps.size());; --left) {
      const auto at = weights.take();
      shared.weight_ring.wait_full(at);
      rescale(values, shared.factors[at.slot]);
      if (left == 0) {
        shared.weight_ring.release(at);
        break;
      }
      const auto stage = stages.take();
      tile::pin(values);
      arch::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int step = i / 2;
        const int half = i % 2;
        arch::wgmma<T, kAtOnce, arch::Major::k, arch::Major::mn>(
            values.values + half * kAtOnce / 2, shared.weights.column_step(at.slot * kSteps + step),
            shared.stages[stage.slot].row_step(step) + (2 * group + half) * kOffset, true);
      }
      arch::wgmma_commit();
      tile::await_product<0>(values);
      shared.weight_ring.release(at);
      shared.stage_ring.release(stage);
      arch::sync_warp();
    }
    arch::sync_warp();
    store_values<T>(values, note, group * kGroupChannels);
    shared.note_ring.release(note_at);
  }
}

}  // namespace foveal::gpu::latent::sm90
