// A warp that loads each run's keys, or its values. It widens FP8, and leaves zeros for slots past
// the request's end, which may hold NaN.
#pragma once

#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/paged/listed/params.h"
#include "kernels/paged/listed/share.cuh"
#include "kernels/paged/listed/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::listed {

template <class Shared>
class BlockLoader {
 public:
  // `side` is Shared::kKeys or Shared::kValues.
  FOVEAL_DEVICE BlockLoader(const BlockParams& params, Shared& shared, int side)
      : plan_(params.pass.plan),
        shared_(shared),
        cache_(side == Shared::kKeys ? plan_.problem.k : plan_.problem.v),
        side_(side),
        element_bytes_(is_fp8(cache_.rows.dtype) ? 1 : 2),
        row_stride_bytes_(cache_.rows.strides.token * element_bytes_) {}

  FOVEAL_DEVICE void run(Share share) {
    tile::RingCursor<kBlockSlots> cursor;
    while (true) {
      const Run run = share.take();
      const auto at = cursor.take();
      if (run.edges > 0) {
        load(run, at);
      } else {
        shared_.block_ring.wait_empty(at);
      }
      arch::sync_warp();
      if (tile::lane_index() == 0) {
        if (side_ == Shared::kKeys) shared_.runs[at.slot] = run;
        arch::arrive(shared_.block_ring.full[at.slot]);
      }
      if (run.edges == 0) return;
    }
  }

 private:
  using T = typename Shared::Element;
  using KeyTile = typename Shared::KeyTile;
  static constexpr int kLaneKeys = kListBlockKeys / tile::kWarpThreads;
  static constexpr int kLoadsInFlight = 8;  // of FP8, for each lane
  // Weights of at most 1 are multiplied by at most this, which suits fp16's range.
  static constexpr float kLargestKeyScale = 16384;

  FOVEAL_DEVICE static int own_key(int index) {
    return tile::lane_index() + index * tile::kWarpThreads;
  }

  FOVEAL_DEVICE void load(const Run& run, tile::RingCursor<kBlockSlots> at) {
    const int kv_head = run.pack / plan_.kv_head_packs;
    const char* const source = static_cast<const char*>(cache_.rows.data) +
                               cache_.rows.strides.offset(run.page, 0, kv_head) * element_bytes_;
    float scales[kLaneKeys];
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const bool present = own_key(i) < run.keys;
      if (present && element_bytes_ == 1) {
        arch::prefetch_global(source + own_key(i) * row_stride_bytes_);
      }
      scales[i] = present ? cache_.scale.at(run.page, own_key(i), kv_head) : 0;
    }

    shared_.block_ring.wait_empty(at);
    KeyTile& target = shared_.blocks[at.slot][side_];
    if (element_bytes_ == 2) {
      copy(target, source, run.keys);
    } else if (cache_.rows.dtype == DType::float8_e4m3) {
      widen<E4M3>(target, source, run.keys);
    } else {
      widen<E5M2>(target, source, run.keys);
    }
    arch::fence_async_proxy();
    post_scales(shared_.scales[at.slot][side_], scales);
  }

  FOVEAL_DEVICE void copy(KeyTile& target, const char* source, int keys) const {
    constexpr int kRows = tile::kWarpThreads / tile::kPanelChunks;
    const int first_row = tile::lane_index() / tile::kPanelChunks;
    const int first_chunk = tile::lane_index() % tile::kPanelChunks;
    source += first_row * row_stride_bytes_ + first_chunk * tile::kChunkBytes;
#pragma unroll 4
    for (int step = 0; step < kListBlockKeys / kRows; ++step) {
      const int row = first_row + step * kRows;
#pragma unroll
      for (int panel = 0; panel < KeyTile::kPanels; ++panel) {
        const int chunk = first_chunk + panel * tile::kPanelChunks;
        arch::copy_async(target.chunk(row, chunk), source + panel * tile::kPanelBytes,
                         row < keys && 8 * chunk < plan_.problem.head_dim);
      }
      source += kRows * row_stride_bytes_;
    }
    arch::commit_copies();
    arch::wait_for_copies<0>();
  }

  // Four lanes to a row, so that eight lanes' stores meet every bank once.
  template <class Stored>
  FOVEAL_DEVICE void widen(KeyTile& target, const char* source, int keys) const {
    constexpr int kPanels = KeyTile::kPanels;
    const int lane_row = tile::lane_index() / 4;
    const int lane_chunk = tile::lane_index() % 4;
    source += lane_row * row_stride_bytes_ + lane_chunk * tile::kChunkBytes;
#pragma unroll 1
    for (int first = 0; first < kListBlockKeys; first += kLoadsInFlight / kPanels * 8) {
      const auto row = [&](int load) { return first + load / kPanels * 8 + lane_row; };
      const auto chunk = [&](int load) { return load % kPanels * 4 + lane_chunk; };
      arch::Bytes16 loaded[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (row(i) < keys && 16 * chunk(i) < plan_.problem.head_dim) {
          loaded[i] = arch::load_streaming(source + i % kPanels * 4 * tile::kChunkBytes);
        }
        if (i % kPanels == kPanels - 1) source += 8 * row_stride_bytes_;
      }
#pragma unroll
      for (int i = 0; i < 2 * kLoadsInFlight; ++i) {
        arch::Bytes16 wide;
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          const std::uint32_t word = loaded[i / 2].words[i % 2 * 2 + pair / 2];
          wide.words[pair] =
              arch::to_halves<Stored>(static_cast<std::uint16_t>(word >> (pair % 2 * 16)));
        }
        tile::convert<Half, T>(wide.words);
        arch::store_shared(target.chunk(row(i / 2), 2 * chunk(i / 2) + i % 2), wide);
      }
    }
  }

  // `common` is positive, as the softmax needs of the keys' scale.
  FOVEAL_DEVICE void post_scales(BlockScales& target, const float (&scales)[kLaneKeys]) const {
    float common = arch::shuffle(scales[0], 0);
    const bool varies = cache_.scale.strides.token != 0 || !(common > 0);
    if (varies) {
      float largest = 0x1p-100F;
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) largest = arch::max(largest, arch::abs(scales[i]));
      largest = tile::max_over_lanes<tile::kWarpThreads>(largest);
      common = side_ == Shared::kKeys ? 1 : largest / kLargestKeyScale;
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        target.keys[BlockScales::place_of(own_key(i))] = scales[i] * arch::reciprocal(common);
      }
    }
    if (tile::lane_index() == 0) {
      target.common = common;
      target.varies = varies;
    }
  }

  const Plan& plan_;
  Shared& shared_;
  const Cache& cache_;
  int side_;
  int element_bytes_;
  std::int64_t row_stride_bytes_;
};

}  // namespace foveal::gpu::paged::listed
