// What the kernels of prefill with lists tell each other.
//
// A pack is the query heads of one KV head, or an equal share of them if they overfill a tile.
// An edge is one entry of a token's list, for one pack. A run is all the edges of a pack that name
// one block. A pass takes a range of tokens through a range of packs; its partial results fill the
// scratch memory, and are merged before the next pass.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "kernels/paged/topk_prefill/union_params.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::paged::topk_prefill {

inline constexpr int kTileRows = 64;
inline constexpr int kMaxTileEdges = 32;  // a lane for each
inline constexpr int kEdgesAhead = 64;    // how far the sorted edges are prefetched

// Some keys of a block. Without a window they start at 0, and `bits` is just their number.
struct KeySpan {
  int bits;

  static constexpr KeySpan from(int first, int end) { return {first << 8 | end}; }
  [[nodiscard]] constexpr int first() const { return bits >> 8; }
  [[nodiscard]] constexpr int end() const { return bits & 0xFF; }
};

// An edge, in the order of the lists: [pack, token, entry].
struct alignas(16) Link {
  static constexpr int kSkipped = -1;  // padding, a repeat, or a block that the token cannot see
  static constexpr int kForeign = -2;  // the token is not this kernel's to write

  int place;  // among its pass's sorted edges; at first, within its run
  std::uint32_t counter;
  int page;
  std::uint8_t keys;      // how many of the block's keys the request has
  bool ragged;            // whether some token of the request cannot see them all
  std::uint16_t visible;  // the token's KeySpan
};

// An edge, sorted by run.
struct alignas(8) Edge {
  int token;
  int visible;
};

struct alignas(16) Run {
  int first;  // among its pass's sorted edges
  int edges;
  int page;
  std::uint16_t pack;
  std::uint8_t keys;  // these two are its links'
  bool ragged;
};

// A pass's numbers of runs and edges share a word, so that one atomic addition keeps both in order.
struct Totals {
  std::uint64_t word;

  static constexpr Totals one_run(std::uint32_t edges) { return {std::uint64_t{1} << 32 | edges}; }
  [[nodiscard]] constexpr int runs() const { return static_cast<int>(word >> 32); }
  [[nodiscard]] constexpr int edges() const { return static_cast<int>(word & 0xFFFFFFFFU); }
};

// The inverted lists of a range of tokens, for every pack. In each array of edges or runs, a pass
// starts at its first pack's first edge.
struct Plan {
  PagedProblem problem;
  int short_rows;
  unions::Items united;
  int first_token;
  Divisor tokens;
  Divisor entries;  // of a list
  Divisor pack_heads;
  Divisor kv_head_packs;
  Divisor pass_packs;
  int packs;

  Link* links;
  Edge* edges;
  Run* runs;
  Totals* totals;           // for each pass
  std::uint32_t* counters;  // for each pack, request and block
  std::uint32_t counter_mask;

  [[nodiscard]] constexpr int edges_before(int pack) const {
    return pack * tokens.value() * entries.value();
  }
};

struct Pass {
  Plan plan;
  int index;
  int first_pack;
  int packs;
  void* partials;
};

struct BlockParams {
  Pass pass;
  tile::LogitScale scale;
  Divisor tile_edges;
  Divisor blocks;
};

void launch_inversion(const Plan& plan, void* stream);
void launch_merge(const Pass& pass, int head_dim, void* stream);

namespace sm90 {
void launch_blocks(const BlockParams& params, int head_dim, void* stream);
}

namespace sm80 {
inline constexpr int kResidentBlocks = 2;  // on an SM that has the shared memory
inline constexpr int kMostSharedBytes = 68 * 1024;
void launch_blocks(const BlockParams& params, int head_dim, void* stream);
}  // namespace sm80

}  // namespace foveal::gpu::paged::topk_prefill
