// Copies rows into shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "core/views.h"
#include "kernels/forward/sm80/key_walk.cuh"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/storage.cuh"
#include "kernels/masks/piece_lists.h"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::sm80 {

// A warp's copies of rows of `RowBytes` into a tile of `TileRows`. One instruction takes a cache
// line from each of a few rows.
template <int RowBytes, int TileRows>
struct RowCopier {
  static constexpr int kRowChunks = RowBytes / tile::kChunkBytes;
  static constexpr int kRowLanes = std::min(kRowChunks, tile::kPanelChunks);
  static constexpr int kRowsAtOnce = tile::kWarpThreads / kRowLanes;

  int own_row = tile::lane_index() / kRowLanes;
  int own_chunk = tile::lane_index() % kRowLanes;
  TilePlace<TileRows> place{own_row, own_chunk};

  // Copies the first `bytes` of this lane's row after `row`, and makes the rest zeros.
  FOVEAL_DEVICE void copy(void* first_row, int row, const char* own_source, int bytes) const {
#pragma unroll
    for (int chunk = 0; chunk < kRowChunks; chunk += kRowLanes) {
      arch::copy_async(place.moved(first_row, row, chunk), own_source + chunk * tile::kChunkBytes,
                       bytes == RowBytes || (own_chunk + chunk) * tile::kChunkBytes < bytes);
    }
  }

  // Lane r has the address of row r, or null for zeros.
  template <int Count>
  FOVEAL_DEVICE void gather(void* first_row, const char* own_address, int bytes) const {
#pragma unroll
    for (int row = 0; row < Count; row += kRowsAtOnce) {
      const std::uintptr_t address =
          arch::shuffle(reinterpret_cast<std::uintptr_t>(own_address), own_row + row);
      copy(first_row, row, reinterpret_cast<const char*>(address + own_chunk * tile::kChunkBytes),
           address != 0 ? bytes : 0);
    }
  }
};

// Each warp copies whole pieces of a tile.
template <class S>
class KeyLoader {
 public:
  FOVEAL_DEVICE KeyLoader(const Params& params, S& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // Starts K (side 0) or V (side 1).
  template <int Side>
  FOVEAL_DEVICE void start(const Note& note, int flags) const {
    const int bytes =
        (Side == 0 ? params_.problem.head_dim : params_.problem.value_dim) * sizeof(T);
    if ((flags & Note::kScattered) != 0) [[unlikely]] {
      for_own_pieces<Side>([&](unsigned piece, void* target) {
        Copier<Side>{}.template gather<kPieceKeys>(target, own_key<Side>(note, piece), bytes);
      });
    } else if (bytes == kRowBytes<Side>) [[likely]] {
      copy_runs<Side>(note, kRowBytes<Side>);
    } else {
      copy_runs<Side>(note, bytes);
    }
    arch::commit_copies();
  }

 private:
  using T = typename S::Element;
  template <int Side>
  static constexpr int kRowBytes = (Side == 0 ? S::kHeadDim : S::kValueDim) * sizeof(T);
  template <int Side>
  using Copier = RowCopier<kRowBytes<Side>, kTileKeys>;

  template <int Side, class Action>
  FOVEAL_DEVICE void for_own_pieces(const Action& action) const {
    unsigned piece = warp_;
#pragma unroll 1
    do {
      const unsigned row = piece * kPieceKeys;
      action(piece, Side == 0 ? shared_.k.panel_row(0, row) : shared_.v.panel_row(0, row));
      piece += params_.plan.warps;
    } while (piece < kTilePieces);
  }

  template <int Side>
  FOVEAL_DEVICE void copy_runs(const Note& note, int bytes) const {
    const Copier<Side> copier;
    const std::uint32_t stride = params_.key_stride_bytes[Side];
    const std::uint32_t offset = copier.own_row * stride + copier.own_chunk * tile::kChunkBytes;
    for_own_pieces<Side>([&](unsigned piece, void* target) {
      const char* source = note.rows[Side][piece] + offset;
#pragma unroll
      for (int row = 0; row < kPieceKeys; row += Copier<Side>::kRowsAtOnce) {
        copier.copy(target, row, source, bytes);
        source += Copier<Side>::kRowsAtOnce * stride;
      }
    });
  }

  // The address of the piece's key that has this lane's number, or null.
  template <int Side>
  [[nodiscard]] FOVEAL_DEVICE const char* own_key(const Note& note, unsigned piece) const {
    const Rows& rows = Side == 0 ? params_.problem.k : params_.problem.v;
    const int lane = tile::lane_index();
    const std::uint32_t present = note.present.halves[piece / 2] >> piece % 2 * kPieceKeys;
    if (((present & kWholePiece) >> lane & 1) == 0) return nullptr;
    if (!params_.pages.tiny)
      return note.rows[Side][piece] + lane * rows.strides.token * std::int64_t{sizeof(T)};
    const PagedBatch& batch = params_.pages.batch;
    const int key = note.first_keys[piece] + lane;
    return row_address<T>(rows, batch.page(shared_.work.kv_batch, batch.column_of(key)),
                          batch.slot_of(key), shared_.work.kv_head);
  }

  const Params& params_;
  S& shared_;
  int warp_;
};

}  // namespace foveal::gpu::forward::sm80
