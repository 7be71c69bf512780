// The decode kernel's shapes and its shared memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/paged/decode/sm80/params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm80 {

inline constexpr int kChunkBytes = 16;
inline constexpr int kLineChunks = 8;
inline constexpr int kSlots = 3;          // a stage in use, and two on their way
inline constexpr int kRoundEntries = 96;  // as many as shared memory has room left for

// A step is the part of a stage that one warp copies, and that a warp attends to at once.
template <class T, int HeadDim>
struct Shape {
  using Element = T;
  static constexpr bool kFp8 = sizeof(T) == 1;
  using Operand = std::conditional_t<kFp8, Half, T>;

  static constexpr int kHeadDim = HeadDim;
  static constexpr int kRowBytes = HeadDim * sizeof(T);
  static constexpr int kRowChunks = kRowBytes / kChunkBytes;
  static constexpr int kStageKeys = stage_keys(kRowBytes);
  static constexpr int kStepKeys = std::max(kStageKeys / kWarps, 16);
  static constexpr int kSteps = kStageKeys / kStepKeys;
  static constexpr int kSwizzledChunks = std::min(kRowChunks, kLineChunks);

  // In bytes. No banks clash for one chunk of eight rows, nor for four chunks of two.
  static constexpr int offset(int key, int chunk) {
    const int swizzle = ((key & 1) << 2 | (key >> 1 & 3)) & (kSwizzledChunks - 1);
    return key * kRowBytes + (chunk ^ swizzle) * kChunkBytes;
  }

  // Moves an offset by constants that share no bit with its own key and chunk. In this form, most
  // of the move goes into the instruction.
  static constexpr int moved(int start, int keys, int chunks) {
    constexpr int kSwizzledBits = (kSwizzledChunks - 1) * kChunkBytes;
    const int move = offset(keys, chunks);
    return (start ^ (move & kSwizzledBits)) + (move & ~kSwizzledBits);
  }
};

struct alignas(16) StepNote {
  int first_key;
  std::uint32_t tokens;   // a bit for each of the tile's tokens that lists the block
  std::uint32_t present;  // a bit for each key that was copied; the others are zeros
};

template <class S>
struct Step {
  char k[S::kStepKeys * S::kRowBytes];
  char v[S::kStepKeys * S::kRowBytes];
};

template <class S>
struct alignas(16) StepScales {
  float k[S::kStepKeys];
  float v[S::kStepKeys];
};

// The padding keeps the rows of one store in different banks.
template <class S>
struct WarpResult {
  float rows[tile::kWarpRows][S::kHeadDim + (S::kFp8 ? 16 : 8)];
  Statistics statistics[tile::kWarpRows];
};

// For finding the entries of a round that name the same block.
struct alignas(16) ListTable {
  std::uint32_t names[kThreads];  // a block's number, and below it the entry's place
  std::uint32_t marks[kThreads];
};

struct alignas(8) ListedBlock {
  std::uint32_t number_and_tokens;
  int page;
};

template <class S>
struct Storage {
  union {
    ListTable table;
    Step<S> steps[kSlots][S::kSteps];
    WarpResult<S> results[kWarps];
  };
  StepNote notes[kSlots][S::kSteps];
  StepScales<S> scales[2][S::kSteps];  // for even and odd stages
  ListedBlock blocks[kRoundEntries];
};

// Warps that have the same 16 rows take turns at a stage's steps. This many do, as a power of two.
FOVEAL_DEVICE int slice_shift(const Share& share) {
  static_assert(kWarps == 4);
  if (share.rows <= tile::kWarpRows) return 2;
  return share.rows <= 2 * tile::kWarpRows ? 1 : 0;
}

}  // namespace foveal::gpu::paged::decode::sm80
