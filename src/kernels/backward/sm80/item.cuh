// What a block works on at a time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/dropout.h"
#include "core/geometry.h"
#include "core/tile_slots.h"
#include "core/views.h"
#include "kernels/backward/sm80/params.h"
#include "kernels/masks/bit_range.cuh"
#include "kernels/masks/tile_meetings.h"

namespace foveal::gpu::backward::sm80 {

// One side of a sequence.
struct Tokens {
  int batch;
  int head;  // for queries that stream, the first of the group
  int first;
  int count;  // of queries, the live ones

  [[nodiscard]] FOVEAL_DEVICE std::int64_t offset(const Strides& strides, int token = 0) const {
    return strides.offset(batch, first + token, head);
  }
};

// Its tokens count from the start of the sequence.
struct Item {
  Tokens owned;
  Tokens streamed;
  int begin;  // the tile's owned tokens
  int end;
  Band band;  // from the owned tokens towards the streamed ones
  int split;
  int sequence_idx;
  int owned_offset;  // for ALiBi: it puts an owned token among the streamed ones
  DropoutSeed seed;

  // The tokens of a step that lie from the window's start for one owned token to its end for
  // another.
  [[nodiscard]] FOVEAL_DEVICE std::uint32_t in_window(int step, int low_token,
                                                      int high_token) const {
    const int first = step * kStepRows;
    return bits_between(low_token + band.low - first, high_token + band.high + 1 - first);
  }
};

// Blocks go head by head, for L2, and under a causal mask the longest first.
template <bool OwnsKeys, int TileRows = kTileRows>
FOVEAL_DEVICE Item find_item(const Params& params, int index) {
  const AttentionProblem& problem = params.problem;
  const int line = index / params.tiles;
  const int place = index % params.tiles;
  const int head_idx = line / params.splits;
  const int head = head_idx % params.heads;
  TilePlace found{head_idx / params.heads,
                  params.first_tile + (OwnsKeys ? place : params.tiles.value() - 1 - place)};
  const IndexVector& offsets = OwnsKeys ? problem.cu_seqlens_k : problem.cu_seqlens_q;
  if (offsets.present()) {
    found =
        find_packed_tile(offsets, problem.batch, OwnsKeys ? problem.kv_tokens : problem.q_tokens,
                         TileRows, found.tile_idx);
  }

  const Sequence sequence = problem.sequence(found.sequence);
  const Tokens queries{sequence.q_batch, OwnsKeys ? head * params.group.value() : head,
                       sequence.rows.first, sequence.live_queries};
  const Tokens keys{sequence.kv_batch, OwnsKeys ? head : head / params.group, sequence.keys.first,
                    sequence.keys.count};
  const Tokens owned = OwnsKeys ? keys : queries;
  const Tokens streamed = OwnsKeys ? queries : keys;
  const Band band = band_of(problem, sequence);
  const bool exists = found.tile_idx >= 0 && found.tile_idx < ceil_div(owned.count, TileRows);
  const int begin = exists ? found.tile_idx * TileRows : owned.count;
  return {.owned = owned,
          .streamed = streamed,
          .begin = begin,
          .end = std::min(begin + TileRows, owned.count),
          .band = OwnsKeys ? band.reversed() : band,
          .split = line % params.splits,
          .sequence_idx = found.sequence,
          .owned_offset = static_cast<int>(OwnsKeys ? -sequence.q_offset : sequence.q_offset),
          .seed = problem.dropout.seed()};
}

// The tokens of a step that the mask or the block pattern shows to a cell.
template <bool OwnsKeys>
FOVEAL_DEVICE std::uint32_t shown_to_cell(const Params& params, const Item& item, int cell,
                                          int query_head, int step) {
  const PairBits& pairs = params.pairs;
  if (pairs.words != nullptr) return pairs.of_cell(item.owned.batch, cell, query_head)[step];
  if (!params.meetings.present()) return ~0U;

  const TileMeetings& meetings = params.meetings;
  const int token = cell * pairs.cell_tokens.value();
  const int own_tile = token / kMeetingTokens;
  const int streamed_tile = step * kStepRows / kMeetingTokens;
  const int bits =
      meetings.find(meetings.unit(item.owned.batch, query_head),
                    OwnsKeys ? streamed_tile : own_tile, OwnsKeys ? own_tile : streamed_tile);
  if (bits == Meeting::kHidden) return 0;
  if (bits != Meeting::kWhole) {
    const MeetingBits& stored = meetings.bits[bits];
    return static_cast<std::uint32_t>(
        (OwnsKeys ? stored.of_key : stored.of_query)[token % kMeetingTokens] >>
        step * kStepRows % kMeetingTokens);
  }
  const BlockPattern& blocks = params.problem.blocks;
  if (OwnsKeys || !blocks.present() || blocks.block_keys % kMeetingTokens != 0) return ~0U;
  const TokenRange keys =
      blocks.keys_of(step * kStepRows / blocks.block_keys, params.problem.kv_tokens);
  return bits_between(0, keys.first + keys.count - step * kStepRows);
}

}  // namespace foveal::gpu::backward::sm80
