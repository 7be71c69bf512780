// A warp's copies of one step of every stage. Each lane finds the address of one key, so every page
// size takes the same path.
#pragma once

#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "kernels/common/stored_index.cuh"
#include "kernels/masks/bit_range.cuh"
#include "kernels/paged/decode/sm80/params.h"
#include "kernels/paged/decode/sm80/stages.cuh"
#include "kernels/paged/decode/sm80/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm80 {

// What one call reads from global memory is first used by the next, so that none waits for it.
template <class S>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const Params& params, const Share& share, Storage<S>& storage)
      : params_(params),
        share_(share),
        storage_(storage),
        step_(tile::warp_index() - (kWarps - S::kSteps)) {}

  // With fewer steps than warps, the first warps only attend.
  [[nodiscard]] FOVEAL_DEVICE bool has_step() const { return S::kSteps == kWarps || step_ >= 0; }

  // Finds the pages for the next `copy`.
  FOVEAL_DEVICE void look_up(const Stages<S>& stages, int index) {
    const PagedBatch& batch = params_.problem.batch;
    const Stage stage = stages[index];
    first_key_ = stage.first_key + step_ * S::kStepKeys;
    tokens_ = stage.tokens;
    const int key = first_key_ + tile::lane_index();
    const bool has_key = tile::lane_index() < S::kStepKeys;
    if (stages.listed()) {
      wanted_ = has_key && is_seen(key);
      page_ = {wanted_ ? stage.page : -1, 0};
    } else {
      const Span keys = tile_keys(params_, share_.item.tile);
      wanted_ = has_key && key >= keys.begin && key < keys.end;
      const unsigned column = batch.column_of(key);
      page_ = StoredIndex::load(
          batch.table, share_.item.request * batch.table_stride + column * batch.table.stride,
          wanted_ && batch.table.present());
    }
  }

  FOVEAL_DEVICE void copy(int slot) {
    const PagedProblem& problem = params_.problem;
    if (wanted_ && !problem.batch.table.present()) page_.low = share_.item.request;
    const bool present = page_.below(problem.batch.pages) >= 0;
    lacked_page_ |= wanted_ && !present;
    const unsigned page = present ? page_.low : 0;
    const unsigned row = problem.batch.slot_of(first_key_ + tile::lane_index());
    const std::uint32_t keys = arch::ballot(present);
    if (tile::lane_index() == 0) storage_.notes[slot][step_] = {first_key_, tokens_, keys};
    if (S::kFp8 && params_.scales_vary) {
      k_scale_ = present ? problem.k.scale.at(page, row, share_.kv_head) : 0;
      v_scale_ = present ? problem.v.scale.at(page, row, share_.kv_head) : 0;
    }
    Step<S>& step = storage_.steps[slot][step_];
    copy_rows(step.k, address(problem.k.rows, page, row), keys, problem.head_dim);
    copy_rows(step.v, address(problem.v.rows, page, row), keys, problem.value_dim);
  }

  // Whether the table gave one of this lane's keys a page that the cache does not have.
  [[nodiscard]] FOVEAL_DEVICE bool lacked_page() const { return lacked_page_; }

  // Those that the last `copy` read.
  FOVEAL_DEVICE void store_scales(int parity) {
    if (!S::kFp8 || !params_.scales_vary || tile::lane_index() >= S::kStepKeys) return;
    storage_.scales[parity][step_].k[tile::lane_index()] = k_scale_;
    storage_.scales[parity][step_].v[tile::lane_index()] = v_scale_;
  }

 private:
  // By a token that lists its block. Any other key may hold NaN, and is not copied.
  [[nodiscard]] FOVEAL_DEVICE bool is_seen(int key) const {
    const Request& tile = share_.item.tile;
    const int own_token = key - tile.first_position;
    const std::uint32_t later = tokens_ & ~bits_between(0, own_token);
    return key < tile.keys && later != 0 &&
           arch::lowest_bit(later) - own_token <= params_.window_left;
  }

  [[nodiscard]] FOVEAL_DEVICE std::uintptr_t address(const Rows& cache, unsigned page,
                                                     unsigned row) const {
    return reinterpret_cast<std::uintptr_t>(cache.data) +
           cache.strides.offset(page, row, static_cast<unsigned>(share_.kv_head)) *
               sizeof(typename S::Element);
  }

  // One instruction takes a cache line from each of a few rows.
  FOVEAL_DEVICE void copy_rows(char* rows, std::uintptr_t own_address, std::uint32_t keys,
                               int width) const {
    constexpr int kRowLanes = S::kSwizzledChunks;
    constexpr int kChunkElements = kChunkBytes / sizeof(typename S::Element);
    const int own_key = tile::lane_index() / kRowLanes;
    const int own_chunk = tile::lane_index() % kRowLanes;
    const int start = S::offset(own_key, own_chunk);
    const int channels_left = width - own_chunk * kChunkElements;
#pragma unroll
    for (int key = 0; key < S::kStepKeys; key += tile::kWarpThreads / kRowLanes) {
      const char* const source =
          reinterpret_cast<const char*>(arch::shuffle(own_address, own_key + key)) +
          own_chunk * kChunkBytes;
#pragma unroll
      for (int chunk = 0; chunk < S::kRowChunks; chunk += kRowLanes) {
        const std::uint32_t wanted = chunk * kChunkElements < channels_left ? keys >> own_key : 0;
        arch::copy_async(rows + S::moved(start, key, chunk), source + chunk * kChunkBytes,
                         (wanted >> key & 1) != 0);
      }
    }
  }

  const Params& params_;
  const Share& share_;
  Storage<S>& storage_;
  int step_;

  int first_key_ = 0;
  std::uint32_t tokens_ = 0;
  StoredIndex page_{};
  bool wanted_ = false;
  bool lacked_page_ = false;
  float k_scale_ = 0;
  float v_scale_ = 0;
};

}  // namespace foveal::gpu::paged::decode::sm80
