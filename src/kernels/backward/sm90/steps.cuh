// A step is up to 64 tokens of one side, which stream past a warpgroup's own rows of the other.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/dropout.h"
#include "core/score_options.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/params.h"
#include "kernels/common/row_terms.h"
#include "kernels/masks/tile_meetings.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {

inline constexpr int kPieceLanes = tile::kWarpThreads / kTilePieces;
inline constexpr int kPanelChannels = tile::kPanelBytes / 2;

// No product can start in the middle of one panel and go on into the next, so each warpgroup's
// channels of d_q have a panel of the keys to themselves.
constexpr int key_panel_channels(int head_dim) {
  return head_dim > kPanelChannels && head_dim < 2 * kPanelChannels ? sum_channels(head_dim)
                                                                    : kPanelChannels;
}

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

// What the options come to for one sequence and head.
struct HeadOptions {
  float slope = 0;  // ALiBi's, in base 2
  DropoutWords query_words{};
  DropoutWords key_words{};

  FOVEAL_DEVICE static HeadOptions of(const AttentionProblem& problem, int sequence, int head) {
    HeadOptions options;
    const AlibiSlopes& alibi = problem.options.alibi;
    if (alibi.present()) options.slope = alibi.at(sequence, head) * kLog2E;
    if (problem.dropout.present()) {
      const DropoutSeed seed = problem.dropout.seed();
      options.query_words = seed.queries(sequence, head);
      options.key_words = seed.keys();
    }
    return options;
  }
};

// What a loader says about a step.
struct Note {
  // Those after the first are shifted left by the warpgroup's number.
  enum Flag : std::uint16_t {
    kLast = 1,
    kEdge = 2,     // the window, a length or the limit hides some scores
    kUnseen = 8,   // some of the own rows are hidden whole
    kMasked = 32,  // the bits hide some scores
    kBiased = 128,
  };

  struct Share {
    int limit;  // columns from this position on are hidden
    Meeting meeting;
  };

  // If the step is queries. Columns without one are idle.
  ColumnTerms lse2;
  ColumnTerms delta;
  // A piece's columns are the 16 positions before its end. Those before its begin hold zeros.
  Span pieces[kTilePieces];
  Share shares[kItemTiles];  // by warpgroup
  int flags;
  HeadOptions options;

  // Each of a loader's lanes sets its two columns.
  FOVEAL_DEVICE void set_terms(const TermPair& terms) {
    const int column = 2 * tile::lane_index();
    tile::store_vector<2>(&lse2[column], {{terms.elements[0].lse2, terms.elements[1].lse2}});
    tile::store_vector<2>(&delta[column], {{terms.elements[0].delta, terms.elements[1].delta}});
  }
};

// For a tile of keys, of which these are `seen`, and the `real` queries of a step. The windows of
// the `clear` queries hold all of its keys that count.
//
// A key that is not seen has weights of any size, which must not reach d_q. Idle terms hide the
// columns that are not real, unless their bias is NaN.
FOVEAL_DEVICE int step_flags(const TileMeetings& meetings, Meeting meeting, std::uint64_t seen,
                             Span clear, Span real) {
  if (meeting.bits == Meeting::kHidden || seen == 0) return Note::kUnseen;
  const int adds = meeting.tile >= 0 ? Note::kBiased : 0;
  const int masks = meeting.bits != Meeting::kWhole ? Note::kMasked : 0;
  if (masks != 0 && !meetings.same_for_queries) return adds | masks;
  const bool edge = real.begin < clear.begin || real.end > clear.end;
  return adds | masks | (edge || (adds != 0 && real.size() < kTileTokens) ? Note::kEdge : 0) |
         (~seen != 0 ? Note::kUnseen : 0);
}

// Where a sequence's head is in one side's tensors.
struct Source {
  int batch;
  int first_token;
  int head;
};

// A whole span may stick out of the tensor, where it gets zeros.
template <int Rows>
FOVEAL_DEVICE arch::BoxOrigin box_origin(const Source& source, Span span, int channel) {
  const int first = source.first_token + span.begin;
  const bool whole = span.size() == Rows;
  return {
      {channel, whole ? first : span.size() - Rows, whole ? 0 : first, source.head, source.batch}};
}

// One thread fills `Rows` rows from `first_row`: zeros, and then the tokens of `span`.
template <int Rows, int ScoredPanelChannels = kPanelChannels, class Pair>
FOVEAL_DEVICE void load_rows(Pair& target, int first_row, const PairMaps& maps,
                             const Source& source, Span span, arch::Barrier& landed) {
#pragma unroll
  for (int panel = 0; panel < Pair::Tile::kPanels; ++panel) {
    arch::load_box(target.scored.panel_row(panel, first_row), maps.scored,
                   box_origin<Rows>(source, span, panel * ScoredPanelChannels), landed);
    arch::load_box(target.valued.panel_row(panel, first_row), maps.valued,
                   box_origin<Rows>(source, span, panel * kPanelChannels), landed);
  }
}

template <class Pair>
FOVEAL_DEVICE void prefetch_tile(const PairMaps& maps, const Source& source, Span span) {
#pragma unroll
  for (int panel = 0; panel < Pair::Tile::kPanels; ++panel) {
    const auto origin = box_origin<kTileTokens>(source, span, panel * kPanelChannels);
    arch::prefetch_box_to_l2(maps.scored, origin);
    arch::prefetch_box_to_l2(maps.valued, origin);
  }
}

// Rows that a mask hides may hold NaN, which a weight of zero does not cancel. A loader waits for
// such a tile, and zeroes them before it hands the tile on.
class Scrubber {
 public:
  // The whole warp calls it. `start(barrier)` issues copies of `bytes`, which give `full` one
  // arrival. If the tile is `dirty`, `clean` runs in between.
  FOVEAL_DEVICE void load(arch::Barrier& full, arch::Barrier& landed, int bytes, bool dirty,
                          const auto& start, const auto& clean) {
    if (arch::elect_one()) {
      arch::Barrier& target = dirty ? landed : full;
      arch::arrive_expecting(target, bytes);
      start(target);
    }
    if (!dirty) return;
    arch::wait(landed, parity_);
    parity_ ^= 1;
    clean();
    arch::fence_async_proxy();
    arch::sync_warp();
    if (arch::elect_one()) arch::arrive(full);
  }

  // Bit i of `rows` is for row 2 * lane + i.
  template <class Tile>
  FOVEAL_DEVICE static void zero(Tile& target, unsigned rows) {
    const int lane = tile::lane_index();
#pragma unroll 1
    for (int i = 0; i < 2 * Tile::kPanels; ++i) {
      if ((rows >> i % 2 & 1) == 0) continue;
      arch::Bytes16* const row = target.panel_row(i / 2, 2 * lane + i % 2);
#pragma unroll 2
      for (int chunk = 0; chunk < tile::kPanelChunks; ++chunk) {
        arch::store_shared(row + (chunk + lane) % tile::kPanelChunks, {});
      }
    }
  }

 private:
  int parity_ = 0;
};

FOVEAL_DEVICE unsigned idle_rows(const TermPair& terms) {
  return (terms.elements[0].idle() ? 1 : 0) | (terms.elements[1].idle() ? 2 : 0);
}

// A loader's lanes each hold one piece of a step. This is the lane's, when the step is `span`.
FOVEAL_DEVICE Span piece_of(Span span) {
  const int later_pieces = kTilePieces - 1 - tile::lane_index() / kPieceLanes;
  return {span.begin, span.end - later_pieces * kPieceTokens};
}

// That of the first of this lane's two columns.
FOVEAL_DEVICE int position_in(Span piece) {
  return piece.end - kPieceTokens + 2 * (tile::lane_index() % kPieceLanes);
}

// The terms of this lane's two columns, which are idle outside `real`.
FOVEAL_DEVICE TermPair load_terms(const RowTerms& terms, const Source& source, Span piece,
                                  Span real) {
  const RowTerm* const rows = terms.of_head(source.batch, source.head) + source.first_token;
  const auto term = [&](int position) {
    return position >= real.begin && position < real.end ? rows[position] : RowTerm{};
  };
  return {{term(position_in(piece)), term(position_in(piece) + 1)}};
}

// Whether any of the warp's pieces has a token outside `clear`.
FOVEAL_DEVICE bool leaves(Span piece, Span clear) {
  const int first = piece.end - kPieceTokens > piece.begin ? piece.end - kPieceTokens : piece.begin;
  return arch::any_lane(first < piece.end && (first < clear.begin || piece.end > clear.end));
}

// Completes a note, and gives its barrier the second of two arrivals.
FOVEAL_DEVICE void post(Note& note, Span piece, arch::Barrier& full) {
  const int lane = tile::lane_index();
  if (lane % kPieceLanes == 0) note.pieces[lane / kPieceLanes] = piece;
  arch::sync_warp();
  if (lane == 0) arch::arrive(full);
}

}  // namespace foveal::gpu::backward::sm90
