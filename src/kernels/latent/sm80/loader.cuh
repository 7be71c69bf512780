// Brings a piece's rows into shared memory. Its steps are numbered from 0 here.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/thread.cuh"
#include "core/latent_keys.h"
#include "kernels/latent/sm80/formats.h"
#include "kernels/latent/sm80/params.h"
#include "kernels/latent/sm80/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent::sm80 {

template <class Format, int Rows>
struct Loader {
  using Shared = Storage<Format, Rows>;
  static constexpr int kLookups = kLookupSteps / kWarps;  // of each thread

  // Looks up the rows of kLookupSteps steps. A barrier follows. Each kind of load is issued for all
  // of a thread's keys before the next, which depends on it.
  FOVEAL_DEVICE static void look_up(const Params& params, Shared& shared, int first_step) {
    const Piece& piece = shared.piece;
    const int lane = tile::lane_index();
    const LatentKeys* sources[kLookups];
    std::int64_t rows[kLookups];
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      const int step = piece.steps.begin + own_step(first_step, i);
      const bool is_live = step < piece.steps.end;
      const int source = is_live ? piece.source_of(step) : 0;
      sources[i] = &params.problem.sources[source];
      const int key = is_live ? piece.first_key(step) + lane : 0;
      rows[i] = is_live && key < piece.keys[source].end ? key : -1;
      if (rows[i] >= 0 && sources[i]->lists.present())
        rows[i] = sources[i]->lists.value(piece.first_token, key);
    }

    std::int64_t pages[kLookups];
    int slots[kLookups];
#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      const LatentKeys& keys = *sources[i];
      const PagedBatch& batch = keys.batch;
      const std::int64_t limit = keys.has_table() ? batch.most_keys() : keys.cache.capacity();
      params.log.record_if(rows[i] >= limit && !params.problem.skips_bad_entries,
                           audit::Fault::indices);
      pages[i] = slots[i] = 0;
      if (keys.has_table()) {
        const Span visible = piece.visible[&keys == &params.problem.sources[0] ? 0 : 1];
        if (rows[i] < visible.begin || rows[i] >= visible.end) rows[i] = -1;
        if (rows[i] < 0) continue;
        pages[i] = batch.table_entry(piece.request, batch.column_of(static_cast<int>(rows[i])));
        slots[i] = batch.slot_of(static_cast<int>(rows[i]));
      } else if (rows[i] >= 0 && rows[i] < limit) {
        const auto place = AppendProblem{.page_slots = keys.cache.page_slots}.place_of(rows[i]);
        pages[i] = place.page;
        slots[i] = place.row;
      } else {
        rows[i] = -1;
      }
    }

#pragma unroll
    for (int i = 0; i < kLookups; ++i) {
      const LatentCache& cache = sources[i]->cache;
      const bool is_lost = pages[i] < 0 || pages[i] >= cache.pages;
      params.log.record_if(is_lost, audit::Fault::block_table);
      const bool is_seen = rows[i] >= 0 && !is_lost;
      const int place = own_step(first_step, i) % kRingSteps;
      shared.addresses[place][lane] = is_seen ? cache.row(pages[i], slots[i]) : nullptr;
      if constexpr (kHasE8m0<Format>) {
        shared.e8m0_scales[place][lane] =
            is_seen ? reinterpret_cast<std::uintptr_t>(cache.scales(pages[i], slots[i])) : 0;
      }
    }
  }

  // Replaces the addresses of scales that lie apart from their rows by the scales. It follows the
  // first `copy` of those rows, so that the two waits overlap.
  FOVEAL_DEVICE static void fetch_scales(Shared& shared, int first_step) {
    if constexpr (kHasE8m0<Format>) {
      std::uint64_t scales[kLookups];
      const auto entry = [&](int i) -> std::uint64_t& {
        return shared.e8m0_scales[own_step(first_step, i) % kRingSteps][tile::lane_index()];
      };
#pragma unroll
      for (int i = 0; i < kLookups; ++i) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        scales[i] = entry(i) != 0 ? *reinterpret_cast<const std::uint64_t*>(entry(i)) : 0;
      }
#pragma unroll
      for (int i = 0; i < kLookups; ++i) entry(i) = scales[i];
    }
  }

  // A warp copies 8 rows, and zeros for one that nobody sees.
  FOVEAL_DEVICE static void copy(const Params& params, Shared& shared, int step, int stage) {
    constexpr int kWarpKeys = kStepKeys / kWarps;
    constexpr int kTurnBytes = 16 * tile::kWarpThreads;
    constexpr int kWholeBytes = Format::kRopeOffset / kTurnBytes * kTurnBytes;
    constexpr int kMostBytes = Format::kRopeOffset + Format::kRopeBytes;
    const int lane = tile::lane_index();
    const int first_key = arch::thread_index() / tile::kWarpThreads * kWarpKeys;
    const std::byte* const* const addresses = shared.addresses[step % kRingSteps] + first_key;
    auto* const rows = shared.stages[stage] + first_key;
    const std::byte* const anywhere = params.problem.sources[0].cache.data;
    const auto copy_chunk = [&](int key, const std::byte* address, int offset) {
      arch::copy_async(rows[key] + offset, (address != nullptr ? address : anywhere) + offset,
                       address != nullptr);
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
    const int bytes = params.problem.has_rope() ? kMostBytes : Format::kRopeOffset;
#pragma unroll
    for (int first = kWholeBytes; first < kMostBytes; first += 64) {
      const int offset = first + lane % 4 * 16;
      if (offset < bytes) copy_chunk(lane / 4, rest, offset);
    }
  }

 private:
  FOVEAL_DEVICE static int own_step(int first_step, int lookup) {
    return first_step + lookup * kWarps + arch::thread_index() / tile::kWarpThreads;
  }
};

}  // namespace foveal::gpu::latent::sm80
