// What the kernels that unite lists are told.
#pragma once

#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "core/tile_slots.h"
#include "kernels/common/unions.h"

namespace foveal::gpu::paged::unions {

// What shared memory has room for. An item that sees more blocks, or chooses more, is not united.
inline constexpr int kMostBlocks = 16384;
inline constexpr int kMostSteps = 256;

// The listed kernels take as long over this many rows, each with one block, as the dense kernel
// does over a step.
inline constexpr int kStepRows = 43;

// An item for each KV head and place. Places are the slots of a packed batch's tiles of tokens.
struct Items {
  dense::UnionItem* all = nullptr;
  Divisor tile_tokens{};
  Divisor places{};

  [[nodiscard]] constexpr int first_place(int request_idx, int first_row) const {
    return first_packed_slot(request_idx, first_row, tile_tokens);
  }

  // Whether the dense kernel serves a request's row.
  [[nodiscard]] constexpr bool take(int request_idx, const Request& request, int row,
                                    int kv_head) const {
    if (all == nullptr) return false;
    const int place = first_place(request_idx, request.rows.first) + row / tile_tokens;
    return all[index(kv_head, place)].steps > 0;
  }

  // Later tokens see more blocks, so they go first.
  [[nodiscard]] constexpr int index(int kv_head, int place) const {
    return (kv_head + 1) * places.value() - 1 - place;
  }
};

struct Params {
  PagedProblem problem;
  int short_rows;
  Items items;
  Divisor token_lanes;  // tile_tokens, rounded up to a power of two
  int most_steps;       // of an item
  int least_items;      // fewer would leave the card idle, and are all given up

  dense::UnionStep* steps;
  dense::UnionItem* queue;  // the items that have steps
  dense::UnionCounts* counts;

  [[nodiscard]] constexpr int item_count() const { return items.places.value() * problem.kv_heads; }
};

void launch_planning(const Params& params, void* stream);

}  // namespace foveal::gpu::paged::unions
