// A step is up to 64 tokens of one side, which stream past a warpgroup's own rows of the other.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/common/row_terms.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

inline constexpr int kPieceLanes = tile::kWarpThreads / kTilePieces;

template <class T, int HeadDim>
struct TilePair {
  using Tile = tile::SharedTile<T, kTileTokens, HeadDim>;

  Tile scored;  // q or k
  Tile valued;  // d_out or v
};

using TermPair = tile::Vector<RowTerm, 2>;

// One term of a step's queries. A consumer reads those of its four columns in a piece at once.
struct ColumnTerms {
  using Four = tile::Vector<float, 4>;

  Four pieces[kTilePieces][tile::kRowLanes];

  [[nodiscard]] FOVEAL_DEVICE Four of_piece(int piece_idx) const {
    return pieces[piece_idx][tile::lane_index() % tile::kRowLanes];
  }

  FOVEAL_DEVICE float& operator[](int column) {
    return pieces[column / kPieceTokens][column / 2 % tile::kRowLanes]
        .elements[column / 8 % 2 * 2 + column % 2];
  }
};

// What a loader says about a step.
struct Note {
  enum Flag : std::uint8_t {
    kLast = 1,
    kEdge = 2,  // some scores must be hidden; shifted left by the warpgroup's number
  };

  // If the step is queries. Columns without one are idle.
  ColumnTerms lse2;
  ColumnTerms delta;
  // A piece's columns are the 16 positions before its end. Those before its begin hold zeros.
  Span pieces[kTilePieces];
  int flags;

  // Each of a loader's lanes sets its two columns.
  FOVEAL_DEVICE void set_terms(const TermPair& terms) {
    const int column = 2 * tile::lane_index();
    tile::store_vector<2>(&lse2[column], {{terms.elements[0].lse2, terms.elements[1].lse2}});
    tile::store_vector<2>(&delta[column], {{terms.elements[0].delta, terms.elements[1].delta}});
  }
};

// Where a sequence's head is in one side's tensors.
struct Source {
  int batch;
  int first_token;
  int head;
};

template <class Tile, int Rows>
FOVEAL_DEVICE arch::BoxOrigin box_origin(const Source& source, Span span, int panel) {
  return {{panel * Tile::kPanelColumns, span.size() - Rows, source.first_token + span.begin,
           source.head, source.batch}};
}

// One thread fills `Rows` rows from `first_row`: zeros, and then the tokens of `span`.
template <int Rows, class Pair>
FOVEAL_DEVICE void load_rows(Pair& target, int first_row, const PairMaps& maps,
                             const Source& source, Span span, arch::Barrier& landed) {
#pragma unroll
  for (int panel = 0; panel < Pair::Tile::kPanels; ++panel) {
    const auto origin = box_origin<typename Pair::Tile, Rows>(source, span, panel);
    arch::load_box(target.scored.panel_row(panel, first_row), maps.scored, origin, landed);
    arch::load_box(target.valued.panel_row(panel, first_row), maps.valued, origin, landed);
  }
}

template <class Pair>
FOVEAL_DEVICE void prefetch_tile(const PairMaps& maps, const Source& source, Span span) {
#pragma unroll
  for (int panel = 0; panel < Pair::Tile::kPanels; ++panel) {
    const auto origin = box_origin<typename Pair::Tile, kTileTokens>(source, span, panel);
    arch::prefetch_box_to_l2(maps.scored, origin);
    arch::prefetch_box_to_l2(maps.valued, origin);
  }
}

// A loader's lanes each hold one piece of a step. This is the lane's, when the step is `span`.
FOVEAL_DEVICE Span piece_of(Span span) {
  const int later_pieces = kTilePieces - 1 - tile::lane_index() / kPieceLanes;
  return {span.begin, span.end - later_pieces * kPieceTokens};
}

// The terms of this lane's two columns.
FOVEAL_DEVICE TermPair load_terms(const RowTerms& terms, const Source& source, Span piece) {
  const RowTerm* const rows = terms.of_head(source.batch, source.head) + source.first_token;
  const int position = piece.end - kPieceTokens + 2 * (tile::lane_index() % kPieceLanes);
  return {{position >= piece.begin ? rows[position] : RowTerm{},
           position + 1 >= piece.begin ? rows[position + 1] : RowTerm{}}};
}

// Whether any of the warp's pieces has a token outside `clear`.
FOVEAL_DEVICE bool leaves(Span piece, Span clear) {
  const int first = piece.end - kPieceTokens > piece.begin ? piece.end - kPieceTokens : piece.begin;
  return arch::any_lane(first < piece.end && (first < clear.begin || piece.end > clear.end));
}

// Completes a note, and gives its barrier the second of two arrivals.
FOVEAL_DEVICE void post(Note& note, Span piece, int flags, arch::Barrier& full) {
  const int lane = tile::lane_index();
  if (lane % kPieceLanes == 0) note.pieces[lane / kPieceLanes] = piece;
  if (lane == 0) note.flags = flags;
  arch::sync_warp();
  if (lane == 0) arch::arrive(full);
}

}  // namespace foveal::gpu::backward::sm90
