// A warp's products with `Rows` rows of a step's tile, from `first_row`. The warp has `Bands` times
// 16 rows of its own, and each fragment of the tile serves them all.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/backward/sm80/params.h"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {

// A lane's addresses for loading 16 x 16 pieces of a tile. They differ from one another by an
// exclusive or, which is the swizzle, and a constant.
class Pieces {
 public:
  FOVEAL_DEVICE Pieces(const void* tile, int row, int chunk)
      : tile_(static_cast<const char*>(tile)),
        offset_(row * tile::kPanelBytes + ((chunk ^ row) & 7) * tile::kChunkBytes) {}

  [[nodiscard]] FOVEAL_DEVICE const void* at(int row_piece, int channel_piece) const {
    const int rows = channel_piece / 4 * kStepRows + 16 * row_piece;
    return tile_ + (offset_ ^ (channel_piece % 4 * 2 * tile::kChunkBytes)) +
           rows * tile::kPanelBytes;
  }

 private:
  const char* tile_;
  int offset_;
};

template <class T, int Width>
FOVEAL_DEVICE auto from_registers(const tile::Operand<T, Width>* bands) {
  return [bands](int band, int piece, std::uint32_t (&words)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = bands[band].steps[piece][i];
  };
}

// result = left tile^T, where `left(band, piece, words)` gives 16 channels of the left operand.
template <int Bands = 1, class T, int Width, int Rows, class Left>
FOVEAL_DEVICE void sum_over_channels(tile::Accumulator<Rows>* result, const Left& left,
                                     const tile::SharedTile<T, kStepRows, Width>& tile,
                                     int first_row) {
  const int lane = tile::lane_index();
  const Pieces pieces(&tile, first_row + lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
  for (int band = 0; band < Bands; ++band) result[band] = {};
#pragma unroll
  for (int channels = 0; channels < Width / 16; ++channels) {
    std::uint32_t words[Bands][4];
#pragma unroll
    for (int band = 0; band < Bands; ++band) left(band, channels, words[band]);
#pragma unroll
    for (int rows = 0; rows < Rows / 16; ++rows) {
      std::uint32_t right[4];
      arch::load_matrices(right, pieces.at(rows, channels));
#pragma unroll
      for (int band = 0; band < Bands; ++band) {
        arch::mma<T>(&result[band].values[8 * rows], words[band], right[0], right[1]);
        arch::mma<T>(&result[band].values[8 * rows + 4], words[band], right[2], right[3]);
      }
    }
  }
}

// result += left tile.
template <int Bands = 1, class T, int Width, int Rows>
FOVEAL_DEVICE void sum_over_rows(tile::Accumulator<Width>* result,
                                 const tile::Operand<T, Rows>* left,
                                 const tile::SharedTile<T, kStepRows, Width>& tile, int first_row) {
  const int lane = tile::lane_index();
  const Pieces pieces(&tile, first_row + lane % 16, lane / 16);
#pragma unroll
  for (int rows = 0; rows < Rows / 16; ++rows) {
#pragma unroll
    for (int channels = 0; channels < Width / 16; ++channels) {
      std::uint32_t right[4];
      arch::load_transposed_matrices(right, pieces.at(rows, channels));
#pragma unroll
      for (int band = 0; band < Bands; ++band) {
        float* const sums = &result[band].values[8 * channels];
        arch::mma<T>(sums, left[band].steps[rows], right[0], right[1]);
        arch::mma<T>(sums + 4, left[band].steps[rows], right[2], right[3]);
      }
    }
  }
}

}  // namespace foveal::gpu::backward::sm80
