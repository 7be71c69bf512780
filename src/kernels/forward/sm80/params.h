// What the host hands to the portable kernel.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/fine_stage.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/tiling.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/masks/piece_lists.h"
#include "tile/key_bits.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::forward::sm80 {

// Every walk takes keys in the lists' units.
using piece_lists::kPieceKeys;
using piece_lists::kTileKeys;
using piece_lists::kTilePieces;
using piece_lists::TileBits;

inline constexpr int kMostWarps = 4;

// Heads are padded with zeros to these widths.
struct Widths {
  int head;
  int value;

  // With 32 rows, each fragment of K and V serves two products. Wide values leave no room for that.
  [[nodiscard]] constexpr int warp_rows() const { return value <= 128 ? 32 : 16; }

  // For K and V of `element_bytes`. The kernel checks it.
  [[nodiscard]] constexpr int most_shared_bytes(int element_bytes, int warps) const {
    constexpr int kNotesAndRows = 5 * 1024;
    const int row_bytes = std::max((head + value) * element_bytes, 256);  // a panel for each
    return kTileKeys * row_bytes + warps * warp_rows() * head * 2 + kNotesAndRows;
  }
};

// A call gets the first that it fits. The last but one is compiled for 16-bit inputs only.
inline constexpr std::array<Widths, 4> kWidths{{{64, 64}, {128, 128}, {192, 128}, {256, 256}}};

constexpr int widths_index(const AttentionProblem& problem) {
  const bool fp8 = is_fp8(problem.q.dtype) || is_fp8(problem.k.dtype);
  const auto* const found = std::ranges::find_if(kWidths, [&](const Widths& widths) {
    return problem.head_dim <= widths.head && problem.value_dim <= widths.value &&
           (widths.head == widths.value || !fp8);
  });
  return static_cast<int>(found - kWidths.begin());
}

// Where an item's keys come from; see key_walk.cuh.
enum class Walk : std::uint8_t { kRange, kMask, kPages, kLists };

// How a call is cut into work items, one for each block of threads. An item's row r is token
// r / packed_heads and head r % packed_heads, so query heads that share a KV head share its tiles.
struct Plan {
  int warps = kMostWarps;
  Divisor packed_heads{};
  Divisor item_tokens{};
  Divisor head_groups{};  // heads / packed_heads
  Divisor row_items{};    // in a row of blocks, with lists
  Divisor splits{};       // parts of the keys, which a second kernel merges

  // A unit is one (sequence, split, head group). A packed batch counts as one sequence.
  int units = 0;
  Divisor unit_items{};
  Divisor tail_units{};  // the last ones, whose items are interleaved
  int first_item = 0;    // of each unit, in the band that this launch covers; see block_digest.h
};

// Makes a call's K and V the pages of a cache, and its sequences the batch's requests.
struct Pages {
  PagedBatch batch{};
  int short_rows = 0;        // a packed request of at most this many rows is left alone
  bool scales_vary = false;  // from key to key
  bool tiny = false;         // a page is shorter than a piece
};

struct Params {
  AttentionProblem problem{};  // its outputs are partial states if keys are split
  Plan plan{};
  Walk walk = Walk::kRange;
  Divisor group_heads{};  // heads / kv_heads
  tile::LogitScale scale{};
  bool always_exact = false;  // every tile finds its maximum
  bool adjusts_all = false;   // no tile's scores are ready for the softmax as they are
  // Unless the keys of a piece are at these distances, in K and in V.
  bool scatters_all = false;
  std::array<std::uint32_t, 2> key_stride_bytes{};

  tile::MaskSummary mask{};
  Pages pages{};
  piece_lists::PieceLists lists{};
  Tiling raster{};  // of a video's queries; its volume is 0 unless they are in raster order
  CoarseTerm coarse{};
  audit::Sequences audited{};
};

// Defined in kernel.cuh, and compiled once for each entry of kWidths and element size.
template <int WidthsIdx, bool Fp8>
void launch_instance(const Params& params, void* stream);

// For FP8 inputs after `with_dequantized_keys`.
template <int WidthsIdx>
void launch_dequantized(const Params& params, void* stream);

}  // namespace foveal::gpu::forward::sm80
