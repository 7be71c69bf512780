// An instance's types, and its shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/thread.cuh"
#include "core/dropout.h"
#include "core/half.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/work.cuh"
#include "kernels/masks/piece_lists.h"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::sm80 {

// All that the loop knows of a tile of keys: four pieces, which ascend.
struct alignas(16) Note {
  static constexpr int kHoles = 1;   // some key is not present
  static constexpr int kEdge = 2;    // the window hides some key from some row
  static constexpr int kMasked = 4;  // the rows' own masks or biases apply
  static constexpr int kHides = kHoles | kEdge | kMasked;
  static constexpr int kScattered = 8;  // the loader must find each key's address
  static constexpr int kLatest = 16;    // the next note has not been written
  static constexpr int kEnd = 32;       // this is no tile, and none follows
  static constexpr int kAgain = 64;     // a warp adds this to its copy, to weigh the tile anew

  int first_keys[kTilePieces];
  const char* rows[2][kTilePieces];  // the address of each first key in K, and in V
  TileBits present;                  // the other keys are hidden, and loaded as zeros
  int flags;
  int tile_idx;
};

inline constexpr int kRoundTiles = tile::kWarpThreads / kTilePieces;
inline constexpr int kNotes = 2 * kRoundTiles;

// A lane's place in a SharedTile of `Rows` rows. Moving it by constants costs one instruction at
// most, since the swizzle is an exclusive or.
template <int Rows>
class TilePlace {
 public:
  // `chunk` lies in the first panel.
  FOVEAL_DEVICE TilePlace(int row, int chunk)
      : offset_(row * tile::kPanelBytes + swizzled(row, chunk)) {}

  template <int Other>
  FOVEAL_DEVICE explicit TilePlace(const TilePlace<Other>& other) : offset_(other.offset_) {}

  // Modulo 8, neither distance has a bit in common with the place's own row or chunk.
  [[nodiscard]] FOVEAL_DEVICE char* moved(void* in_tile, int rows, int chunks) const {
    return static_cast<char*>(in_tile) + (offset_ ^ swizzled(rows, chunks)) +
           (chunks / tile::kPanelChunks * Rows + rows) * tile::kPanelBytes;
  }

  // The same, which then stays in a register. The compiler would find it anew at each use.
  [[nodiscard]] FOVEAL_DEVICE TilePlace kept() const {
    TilePlace copy = *this;
    copy.offset_ = arch::shuffle(offset_, tile::lane_index());
    return copy;
  }

 private:
  template <int>
  friend class TilePlace;

  FOVEAL_DEVICE static int swizzled(int row, int chunk) {
    return ((row ^ chunk) & (tile::kPanelChunks - 1)) * tile::kChunkBytes;
  }

  int offset_;
};

// Stands for FP8 inputs whose K has been dequantized to fp16, and V to bf16; see dequantize.h.
struct DequantizedFp8 {};

// T is the type of K and V. A tile of Q for each warp follows the struct.
template <class T, int WidthsIdx>
struct Storage {
  static constexpr bool kDequantized = std::is_same_v<T, DequantizedFp8>;
  using Element = std::conditional_t<kDequantized, Half, T>;
  static constexpr bool kFp8 = sizeof(Element) == 1;        // the loop dequantizes K and V
  static constexpr bool kScaled = kFp8 || kDequantized;     // the inputs have scales
  using Operand = std::conditional_t<kFp8, Half, Element>;  // of Q K^T
  using Weight = std::conditional_t<kDequantized, BFloat16, Operand>;  // and of P V
  static constexpr int kHeadDim = kWidths[WidthsIdx].head;
  static constexpr int kValueDim = kWidths[WidthsIdx].value;
  static constexpr int kWarpRows = kWidths[WidthsIdx].warp_rows();
  static constexpr int kBands = kWarpRows / tile::kWarpRows;      // of 16 rows, in a warp
  static constexpr int kThreadRows = kBands * tile::kThreadRows;  // row i is fragment_row(i)

  using Scores = tile::Accumulator<kTileKeys>[kBands];
  using Weights = tile::Operand<Weight, kTileKeys>[kBands];
  using Output = tile::Accumulator<kValueDim>[kBands];
  using QTile = tile::SharedTile<Operand, kWarpRows, kHeadDim>;

  tile::SharedTile<Element, kTileKeys, kHeadDim> k;
  tile::SharedTile<Element, kTileKeys, kValueDim> v;
  Note notes[kNotes];
  Work work;
  const void* mask_rows[kMostWarps * kWarpRows];  // each row's bits or biases
  union {
    float row_scales[kMostWarps * kWarpRows];         // with FP8, what makes each row's scores real
    std::uint32_t row_words[kMostWarps * kWarpRows];  // with dropout
  };
  DropoutWords key_words;
  float row_references[kMostWarps * kWarpRows];  // with dequantized keys; see warp_state.cuh

  static constexpr int bytes(int warps) { return sizeof(Storage) + warps * sizeof(QTile); }

  FOVEAL_DEVICE QTile& queries(int warp) { return reinterpret_cast<QTile*>(this + 1)[warp]; }
};

}  // namespace foveal::gpu::forward::sm80
