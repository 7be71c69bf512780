// Brings a run's keys, or its values, into shared memory. It dequantizes FP8, and leaves zeros for
// slots past the request's end and for values that no edge sees, which may hold NaN.
#pragma once

#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/paged/topk_prefill/block_scales.cuh"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/seen_keys.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill {

// One warp's part is `WarpKeys` keys.
template <class T, int HeadDim, int WarpKeys>
class BlockReader {
 public:
  using KeyTile = tile::SharedTile<T, kListBlockKeys, HeadDim>;
  using LaneScales = float[kLaneKeys];  // of `own_key`

  struct Source {
    const char* first_key;
    std::uint32_t unseen;  // see `find_unseen_keys`
  };

  FOVEAL_DEVICE BlockReader(const Pass& pass, bool is_keys)
      : pass_(pass),
        plan_(pass.plan),
        cache_(is_keys ? plan_.problem.k : plan_.problem.v),
        is_keys_(is_keys),
        element_bytes_(is_fp8(cache_.rows.dtype) ? 1 : 2),
        row_stride_bytes_(cache_.rows.strides.token * element_bytes_) {}

  // What can be done while the last block is still in use. The run is whole.
  FOVEAL_DEVICE Source open(const Run& run, LaneScales& scales) const {
    const std::uint32_t unseen = is_keys_ ? 0 : find_unseen_keys(pass_, run);
    const int kv_head = run.pack / plan_.kv_head_packs;
    const char* const source = static_cast<const char*>(cache_.rows.data) +
                               cache_.rows.strides.offset(run.page, 0, kv_head) * element_bytes_;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const bool present = own_key(i) < run.keys && (unseen >> i & 1) == 0;
      if (present && element_bytes_ == 1) {
        arch::prefetch_global(source + own_key(i) * row_stride_bytes_);
      }
      scales[i] = present ? cache_.scale.at(run.page, own_key(i), kv_head) : 0;
    }
    return {source, unseen};
  }

  // Returns when this lane's part has landed.
  FOVEAL_DEVICE void read(KeyTile& target, const Source& source, const Run& run,
                          int first_key) const {
    if (element_bytes_ == 2) {
      copy(target, source.first_key, first_key, run.keys);
    } else if (cache_.rows.dtype == DType::float8_e4m3) {
      dequantize<E4M3>(target, source.first_key, first_key, run.keys);
    } else {
      dequantize<E5M2>(target, source.first_key, first_key, run.keys);
    }
    if (arch::any_lane(source.unseen != 0)) [[unlikely]] {
      arch::sync_warp();
      clear(target, source.unseen, first_key);
    }
  }

  // `common` is positive, as the softmax needs of the keys' scale.
  FOVEAL_DEVICE void post_scales(BlockScales& target, const LaneScales& scales) const {
    float common = arch::shuffle(scales[0], 0);
    const bool varies = cache_.scale.strides.token != 0 || !(common > 0);
    if (varies) {
      float largest = 0x1p-100F;
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) largest = arch::max(largest, arch::abs(scales[i]));
      largest = tile::max_over_lanes<tile::kWarpThreads>(largest);
      common = is_keys_ ? 1 : largest / kLargestKeyScale;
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

 private:
  static constexpr int kLoadsInFlight = 8;  // of FP8, for each lane
  // Weights of at most 1 are multiplied by at most this, which suits fp16's range.
  static constexpr float kLargestKeyScale = 16384;

  FOVEAL_DEVICE static void clear(KeyTile& target, std::uint32_t unseen, int first_key) {
#pragma unroll 1
    for (int done = 0; done < WarpKeys; done += tile::kWarpThreads) {
      const int index = (first_key + done) / tile::kWarpThreads;
      if ((unseen >> index & 1) == 0) continue;
#pragma unroll 1
      for (int chunk = 0; chunk < HeadDim / 8; ++chunk) {
        arch::store_shared(target.chunk(own_key(index), chunk), {});
      }
    }
  }

  FOVEAL_DEVICE void copy(KeyTile& target, const char* source, int first_key, int keys) const {
    constexpr int kRows = tile::kWarpThreads / tile::kPanelChunks;
    const int first_row = first_key + tile::lane_index() / tile::kPanelChunks;
    const int first_chunk = tile::lane_index() % tile::kPanelChunks;
    source += first_row * row_stride_bytes_ + first_chunk * tile::kChunkBytes;
#pragma unroll 4
    for (int step = 0; step < WarpKeys / kRows; ++step) {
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
  FOVEAL_DEVICE void dequantize(KeyTile& target, const char* source, int first_key,
                                int keys) const {
    constexpr int kPanels = KeyTile::kPanels;
    const int lane_row = first_key + tile::lane_index() / 4;
    const int lane_chunk = tile::lane_index() % 4;
    source += lane_row * row_stride_bytes_ + lane_chunk * tile::kChunkBytes;
#pragma unroll 1
    for (int first = 0; first < WarpKeys; first += kLoadsInFlight / kPanels * 8) {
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

  const Pass& pass_;
  const Plan& plan_;
  const Cache& cache_;
  bool is_keys_;
  int element_bytes_;
  std::int64_t row_stride_bytes_;
};

}  // namespace foveal::gpu::paged::topk_prefill
