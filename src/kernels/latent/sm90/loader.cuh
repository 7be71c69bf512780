// The first warpgroup finds the pieces, and copies their queries and keys. A warp has 8 rows of
// each stage, and each of its lanes holds the address of one such row, for one of four stages.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/barrier.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "kernels/latent/rows.cuh"
#include "kernels/latent/sm90/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent::sm90 {

template <bool HasRope>
class Loader {
 public:
  FOVEAL_DEVICE void run(const Params& params, Storage& shared) {
    if (arch::thread_index() == 0) clear_entry(params);
    for (tile::RingCursor<2> notes;;) {
      const auto at = notes.take();
      PieceNote& note = shared.notes[at.slot];
      shared.note_ring.wait_empty(at);
      if (arch::thread_index() == 0) shared.share.next(params, own_share(params), note.piece);
      arch::named_barrier_sync(kLoaderBarrier, kThreads);
      const bool is_over = note.piece.request < 0;
      if (!is_over) {
        copy_queries(params, shared, note.piece);
        describe_rows(params, note.piece, note.rows);
      }
      arch::sync_warp();
      if (tile::lane_index() == 0) arch::arrive(shared.note_ring.full[at.slot]);
      if (is_over) break;
      copy_keys(params, shared, note.piece);
      if (arch::thread_index() == 0 && own_head_set(params) == 0)
        shared.share.announce(params, own_share(params), note.piece);
    }
    arch::wait_for_copies<0>();
    while (unpublished_ > 0) publish(shared);
    write_padding(params);
  }

 private:
  static constexpr int kWarpKeys = kStepKeys / kWarps;
  static constexpr int kStagesOnTheWay = 2;
  // So a piece is complete before the loader waits for its note's slot.
  static_assert(kStagesOnTheWay <= kQueryStages);

  using Address = std::uintptr_t;

  FOVEAL_DEVICE static int first_row() {
    return arch::thread_index() / tile::kWarpThreads * kWarpKeys;
  }

  FOVEAL_DEVICE void copy_queries(const Params& params, Storage& shared, const Piece& piece) {
    const int lane = tile::lane_index();
    const int row = lane / kWarpKeys % kQueryStages * kStepKeys + first_row() + lane % kWarpKeys;
    const auto address = [&](const Rows& rows) {
      return reinterpret_cast<Address>(query_row(params, piece, rows, row));
    };
    const Address latent = address(params.problem.q);
    const Address rope = HasRope ? address(params.problem.q_rope) : 0;
#pragma unroll 1
    for (int part = 0; part < kQueryStages; ++part) copy(shared, latent, rope, part);
  }

  FOVEAL_DEVICE void copy_keys(const Params& params, Storage& shared, const Piece& piece) {
    const int lane = tile::lane_index();
#pragma unroll 1
    for (int first = piece.steps.begin; first < piece.steps.end; first += kLookupSteps) {
      Address address = 0;
      if (const int step = first + lane / kWarpKeys; step < piece.steps.end) {
        const int source = piece.source_of(step);
        const auto [page, slot] =
            find_row(params, piece, source, piece.first_key(step) + first_row() + lane % kWarpKeys);
        if (page >= 0)
          address = reinterpret_cast<Address>(params.problem.sources[source].cache.row(page, slot));
      }
      const Address rope = address != 0 ? address + 2 * kLatentChannels : 0;
#pragma unroll 1
      for (int part = 0; part < std::min(int{kLookupSteps}, piece.steps.end - first); ++part)
        copy(shared, address, rope, part);
    }
  }

  // One stage, from the addresses of lanes 8 * part and on. A null one gives zeros.
  FOVEAL_DEVICE void copy(Storage& shared, Address latent, Address rope, int part) {
    const int lane = tile::lane_index();
    const auto at = stages_.take();
    shared.stage_ring.wait_empty(at);
    Storage::Stage& stage = shared.stages[at.slot];
    const auto copy_chunk = [&](int row, int chunk, Address source, int offset) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const auto* const address =
          reinterpret_cast<const void*>(source + offset * tile::kChunkBytes);
      arch::copy_async(stage.chunk(first_row() + row, chunk), address, source != 0);
    };
    constexpr int kLatentChunks = 2 * tile::kWarpThreads;
#pragma unroll
    for (int row = 0; row < kWarpKeys; ++row) {
      const Address source = arch::shuffle(latent, part * kWarpKeys + row);
#pragma unroll
      for (int chunk = 0; chunk < kLatentChunks; chunk += tile::kWarpThreads)
        copy_chunk(row, chunk + lane, source, chunk + lane);
    }
    if constexpr (HasRope) {
#pragma unroll
      for (int row = lane / 8; row < kWarpKeys; row += 4) {
        const Address source = arch::shuffle(rope, part * kWarpKeys + row);
        copy_chunk(row, kLatentChunks + lane % 8, source, lane % 8);
      }
    }
    arch::commit_copies();
    const std::uint32_t seen = arch::ballot(latent != 0) >> part * kWarpKeys;
    if (lane == 0) {
      reinterpret_cast<std::uint8_t*>(&shared.seen_keys[at.slot])[first_row() / kWarpKeys] =
          static_cast<std::uint8_t>(seen);
    }
    if (++unpublished_ <= kStagesOnTheWay) return;
    arch::wait_for_copies<kStagesOnTheWay>();
    publish(shared);
  }

  // The oldest stage that has not been.
  FOVEAL_DEVICE void publish(Storage& shared) {
    const int slot = stages_.slot - unpublished_--;
    arch::fence_async_proxy();
    arch::sync_warp();
    if (tile::lane_index() == 0)
      arch::arrive(shared.stage_ring.full[slot < 0 ? slot + kStages : slot]);
  }

  tile::RingCursor<kStages> stages_;
  int unpublished_ = 0;
};

}  // namespace foveal::gpu::latent::sm90
