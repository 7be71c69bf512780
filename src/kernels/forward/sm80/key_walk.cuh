// The tile iterators. Each is a function from a piece's number to its keys. One warp runs it for 32
// pieces at a time, drops the empty tiles, and leaves a note for each of the others.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "core/views.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/storage.cuh"
#include "kernels/forward/sm80/work.cuh"
#include "kernels/masks/bit_range.cuh"
#include "kernels/masks/piece_lists.h"
#include "tile/key_bits.h"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::sm80 {

inline constexpr std::uint32_t kWholePiece = (1U << kPieceKeys) - 1;

struct Piece {
  int first_key = 0;
  std::uint32_t present = 0;  // a bit for each key
  int batch = 0;              // where the first key is stored
  int token = 0;
  int flags = 0;
};

// Those of the `keys` from `first_key` that lie in the item's range.
FOVEAL_DEVICE Piece clipped_piece(const Work& work, int first_key, int keys) {
  return {
      .first_key = first_key,
      .present = bits_between(work.key_begin - first_key, std::min(work.key_end - first_key, keys)),
      .batch = work.kv_batch,
      .token = work.kv_origin + first_key};
}

// The first word of the span that holds `key`; see key_bits.h.
FOVEAL_DEVICE const std::uint32_t* span_of(const std::uint32_t* row, unsigned key) {
  return row + (key / tile::kSpanKeys + 1) * tile::kSpanWords;
}

// `first_key` is a multiple of 16.
FOVEAL_DEVICE std::uint32_t piece_bits(const std::uint32_t* row, unsigned first_key) {
  const auto* const span = reinterpret_cast<const arch::Bytes16*>(span_of(row, first_key));
  const arch::Bytes16 halves[2] = {span[0], span[1]};
  std::uint32_t bits = 0;
#pragma unroll
  for (int word = 0; word < tile::kSpanWords; ++word) {
    const std::uint32_t pair = halves[word / 4].words[word % 4] >> first_key % tile::kSpanKeys / 8;
    bits |= ((pair & 1) | (pair & 2) << 7) << word;
  }
  return bits;
}

FOVEAL_DEVICE void apply_mask(Piece& piece, const Params& params, const Work& work) {
  const auto bits_of = [&](const tile::KeyBits& rows) {
    return piece_bits(
        rows.row(work.q_batch, work.item_idx, work.first_head / params.plan.packed_heads),
        piece.first_key);
  };
  // A whole piece is quicker to load than only the keys that are seen.
  const std::uint32_t real = piece.present & bits_of(params.mask.real);
  piece.present = (piece.present & bits_of(params.mask.seen)) != 0 ? real : 0;
  if ((piece.present & ~bits_of(params.mask.unchanged)) != 0) piece.flags |= Note::kMasked;
}

// A piece may span several pages, which the loader then looks up for itself.
FOVEAL_DEVICE void find_pages(Piece& piece, const PagedBatch& batch, const Work& work) {
  piece.token = batch.slot_of(piece.token);
#pragma unroll 1
  for (int key = 0; key < kPieceKeys; key += batch.page_size()) {
    const std::uint32_t in_page = bits_between(key, key + batch.page_size());
    if ((piece.present & in_page) == 0) continue;
    piece.batch = batch.page(work.kv_batch, batch.column_of(piece.first_key + key));
    if (piece.batch < 0) piece.present &= ~in_page;
  }
}

FOVEAL_DEVICE Piece find_piece(const Params& params, const Work& work, int number) {
  Piece piece;
  if (params.walk == Walk::kLists) {
    const piece_lists::PieceLists& lists = params.lists;
    const std::int64_t place = work.list_start * kTilePieces + number;
    const piece_lists::ListedPiece listed = lists.pieces[place];
    piece = clipped_piece(work, listed.first_key(), listed.keys());
    if (lists.inner != nullptr) {
      const piece_lists::PieceSight sight =
          lists.sights[work.q_batch * lists.sight_batch_stride + place];
      piece.present &= sight.by_some;
      if ((piece.present & ~std::uint32_t{sight.by_all}) != 0) piece.flags |= Note::kMasked;
    }
  } else {
    piece = clipped_piece(work, number * kPieceKeys, kPieceKeys);
    if (params.walk == Walk::kMask) apply_mask(piece, params, work);
    if (params.walk == Walk::kPages) find_pages(piece, params.pages.batch, work);
  }
  if (piece.present != kWholePiece) piece.flags |= Note::kHoles | Note::kScattered;
  if (params.scatters_all) piece.flags |= Note::kScattered;
  const std::uint32_t seen_by_all =
      bits_between(work.window.begin + work.live_tokens - 1 - piece.first_key,
                   work.window.end - piece.first_key);
  if ((piece.present & ~seen_by_all) != 0) piece.flags |= Note::kEdge;
  return piece;
}

template <class T>
FOVEAL_DEVICE const char* row_address(const Rows& rows, int batch, int token, int head) {
  return static_cast<const char*>(rows.data) +
         rows.strides.offset(batch, token, head) * std::int64_t{sizeof(T)};
}

// Writes one or more notes, from number `first_note` of the ring. A whole warp calls it.
template <class S>
FOVEAL_DEVICE void write_notes(const Params& params, S& shared, unsigned first_note) {
  Work& work = shared.work;
  const int lane = tile::lane_index();
  const int own = lane % kTilePieces;
  int next_tile = work.next_tile;
  int tile_idx = 0;
  Piece piece;
  std::uint32_t filled = 0;
  while (filled == 0 && next_tile < work.end_tile) {
    tile_idx = next_tile + lane / kTilePieces;
    next_tile += kRoundTiles;
    if (tile_idx < work.end_tile) piece = find_piece(params, work, tile_idx * kTilePieces + own);
    filled = arch::ballot(piece.present != 0);
  }
  if (filled == 0) {
    if (lane == 0) shared.notes[first_note % kNotes].flags = Note::kEnd;
    // The loop for dequantized keys copies even this note's K.
    if (S::kDequantized && lane == 0) shared.notes[first_note % kNotes].present = {};
    return;
  }

  filled |= filled >> 1;
  filled = (filled | filled >> 2) & 0x11111111;  // a bit for each tile
  const std::uint32_t from_own = filled >> (lane - own);
  int flags = piece.flags | arch::shuffle_xor(piece.flags, 1);
  flags |= arch::shuffle_xor(flags, 2);
  const std::uint32_t pair = piece.present | arch::shuffle_xor(piece.present, 1) << kPieceKeys;
  if (lane == 0) work.next_tile = next_tile;
  if ((from_own & 1) == 0) return;

  using T = typename S::Element;
  Note& note =
      shared.notes[(first_note + arch::count_bits(filled) - arch::count_bits(from_own)) % kNotes];
  note.first_keys[own] = piece.first_key;
  note.rows[0][own] = row_address<T>(params.problem.k, piece.batch, piece.token, work.kv_head);
  note.rows[1][own] = row_address<T>(params.problem.v, piece.batch, piece.token, work.kv_head);
  if (own % 2 == 0) note.present.halves[own / 2] = pair;
  if (own == 0) {
    note.flags = flags | (from_own == 1 ? Note::kLatest : 0);
    note.tile_idx = tile_idx;
  }
}

}  // namespace foveal::gpu::forward::sm80
