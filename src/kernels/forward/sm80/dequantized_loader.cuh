// Copies the keys and values that dequantize.h has laid out. Their rows are adjacent and as wide as
// the tile's, so any piece is copied without a branch.
#pragma once

#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/forward/sm80/loader.cuh"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/storage.cuh"
#include "kernels/masks/piece_lists.h"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::sm80 {

// Each warp has the piece of its own number, and a share of those that are left over.
template <class S>
class DequantizedLoader {
 public:
  FOVEAL_DEVICE DequantizedLoader(const Params& params, S& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {
    const Copier copier;
    char* const origin = reinterpret_cast<char*>(&shared.k);
    // Without this idle shuffle, the compiler finds the offset anew for each tile.
    target_offset_ = arch::shuffle(static_cast<unsigned>(copier.place.moved(origin, 0, 0) - origin),
                                   tile::lane_index());
  }

  // Starts one piece of K (side 0) or V (side 1).
  template <int Side>
  FOVEAL_DEVICE void start_piece(const Note& note, unsigned piece) const {
    const unsigned first_row = piece * kPieceKeys;
    char* const target =
        reinterpret_cast<char*>((Side == 0 ? shared_.k : shared_.v).panel_row(0, first_row));
    const unsigned own_row = target_offset_ / tile::kPanelBytes;
    const unsigned own_byte = (target_offset_ ^ own_row * tile::kChunkBytes) % tile::kPanelBytes;
    const char* const source = note.rows[Side][piece] + (own_row * kRowBytes + own_byte);
    const std::uint32_t present = note.present.halves[piece / 2] >> (first_row % 32 + own_row);
#pragma unroll
    for (int row = 0; row < kPieceKeys; row += Copier::kRowsAtOnce) {
      char* const swizzled =
          target + (target_offset_ ^ row % tile::kPanelChunks * tile::kChunkBytes);
#pragma unroll
      for (int panel = 0; panel < kRowBytes / tile::kPanelBytes; ++panel) {
        arch::copy_async(swizzled + (panel * kTileKeys + row) * tile::kPanelBytes,
                         source + row * kRowBytes + panel * tile::kPanelBytes,
                         (present & 1U << row) != 0);
      }
    }
    arch::commit_copies();
  }

  // Starts this warp's pieces from `piece` on, of which there must be one.
  template <int Side>
  FOVEAL_DEVICE void start_from(const Note& note, unsigned piece) const {
#pragma unroll 1
    do {
      start_piece<Side>(note, piece);
      piece += params_.plan.warps;
    } while (piece < kTilePieces);
  }

  template <int Side>
  FOVEAL_DEVICE void start(const Note& note, int /*flags*/) const {
    start_from<Side>(note, warp_);
  }

 private:
  static_assert(S::kHeadDim == S::kValueDim);
  static constexpr int kRowBytes = S::kHeadDim * sizeof(typename S::Element);
  using Copier = RowCopier<kRowBytes, kTileKeys>;

  const Params& params_;
  S& shared_;
  int warp_;
  unsigned target_offset_;  // of this lane's first chunk, in a piece
};

}  // namespace foveal::gpu::forward::sm80
