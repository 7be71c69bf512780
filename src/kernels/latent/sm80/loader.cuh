// Brings a piece's rows into shared memory. Its steps are numbered from 0 here.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/latent_keys.h"
#include "kernels/latent/params.h"
#include "kernels/latent/sm80/formats.h"
#include "kernels/latent/sm80/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent::sm80 {

inline constexpr int kWarpKeys = kStepKeys / kWarps;  // that a warp copies

// Looks up the rows of kLookupSteps steps, one for each warp. A barrier follows.
template <class Format, int Rows>
FOVEAL_DEVICE void look_up(const Params& params, Storage<Format, Rows>& shared, int first_step) {
  const Piece& piece = shared.piece;
  const int own_step = first_step + arch::thread_index() / tile::kWarpThreads;
  const int lane = tile::lane_index();
  const std::byte* address = nullptr;
  const std::byte* scales = nullptr;
  if (const int step = piece.steps.begin + own_step; step < piece.steps.end) {
    const int source = piece.source_of(step);
    const LatentCache& cache = params.problem.sources[source].cache;
    const auto [page, slot] = find_row(params, piece, source, piece.first_key(step) + lane);
    if (page >= 0) {
      address = cache.row(page, slot);
      scales = cache.scales(page, slot);
      if constexpr (kHasE8m0<Format>) arch::prefetch_global(scales);
    }
  }
  shared.addresses[own_step % kRingSteps][lane] = address;
  if constexpr (kHasE8m0<Format>)
    shared.e8m0_scales[own_step % kRingSteps][lane] = reinterpret_cast<std::uintptr_t>(scales);
}

// Some time after `look_up`, replaces the addresses of scales that lie apart from their rows by the
// scales. A barrier follows.
template <class Format, int Rows>
FOVEAL_DEVICE void fetch_scales(Storage<Format, Rows>& shared, int first_step) {
  if constexpr (kHasE8m0<Format>) {
    const int own_step = first_step + arch::thread_index() / tile::kWarpThreads;
    std::uint64_t& entry = shared.e8m0_scales[own_step % kRingSteps][tile::lane_index()];
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (entry != 0) entry = *reinterpret_cast<const std::uint64_t*>(entry);
  }
}

template <class Format>
FOVEAL_DEVICE int row_bytes(const LatentProblem& problem) {
  return Format::kRopeOffset + (problem.has_rope() ? Format::kRopeBytes : 0);
}

// Copies a step's rows in chunks of 16 bytes, with zeros for one that nobody sees. Every thread
// calls `start` for each step, and for as many more as there are stages.
struct ChunkCopies {
  template <class Shared>
  FOVEAL_DEVICE static void init(Shared& /*shared*/) {}

  template <class Format, int Rows>
  FOVEAL_DEVICE static void start(const LatentProblem& problem, Storage<Format, Rows>& shared,
                                  int step, int stage, bool is_live) {
    if (is_live) copy(problem, shared, step, stage);
    arch::commit_copies();
  }

  template <class Shared>
  FOVEAL_DEVICE static void wait(Shared& /*shared*/, int /*stage*/) {
    arch::wait_for_copies<Shared::kStages - 1>();
    arch::sync_block();
  }

 private:
  template <class Format, int Rows>
  FOVEAL_DEVICE static void copy(const LatentProblem& problem, Storage<Format, Rows>& shared,
                                 int step, int stage) {
    constexpr int kTurnBytes = 16 * tile::kWarpThreads;
    constexpr int kWholeBytes = Format::kRopeOffset / kTurnBytes * kTurnBytes;
    const int lane = tile::lane_index();
    const int first_key = arch::thread_index() / tile::kWarpThreads * kWarpKeys;
    const std::byte* const* const addresses = shared.addresses[step % kRingSteps] + first_key;
    auto* const rows = shared.stages[stage] + first_key;
    const auto copy_chunk = [&](int key, const std::byte* address, int offset) {
      const std::uintptr_t source = reinterpret_cast<std::uintptr_t>(address) + offset;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): an offset from null is not read
      arch::copy_async(rows[key] + offset, reinterpret_cast<void*>(source), address != nullptr);
    };
    const std::byte* own[kWarpKeys];
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) own[key] = addresses[key];
    const std::byte* const rest = addresses[lane / 4];
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
#pragma unroll
      for (int offset = 0; offset < kWholeBytes; offset += kTurnBytes)
        copy_chunk(key, own[key], offset + 16 * lane);
    }
#pragma unroll
    for (int first = kWholeBytes; first < Format::kRopeOffset + Format::kRopeBytes; first += 64) {
      const int offset = first + lane % 4 * 16;
      if (offset < row_bytes<Format>(problem)) copy_chunk(lane / 4, rest, offset);
    }
  }
};

}  // namespace foveal::gpu::latent::sm80
