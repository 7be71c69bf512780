// The rows of a piece: those of its tile, and those of the cache that they see.
#pragma once

#include <cstdint>
#include <limits>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/latent_problem.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/latent/params.h"
#include "kernels/latent/pieces.cuh"
#include "kernels/latent/results.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::latent {

// The addresses of this many steps' rows are looked up together.
inline constexpr int kLookupSteps = kWarps;

FOVEAL_DEVICE int own_share(const Params& params) { return arch::block_index() / params.head_sets; }
FOVEAL_DEVICE int own_head_set(const Params& params) {
  return arch::block_index() % params.head_sets;
}

struct TileRow {
  int token;
  int head;
  bool is_live;

  FOVEAL_DEVICE static TileRow of(const Params& params, const Piece& piece, int row) {
    const int index = row / params.tile_heads;
    const int head = own_head_set(params) * params.tile_heads.value() + row % params.tile_heads;
    return {piece.first_token + index, head, index < piece.tokens && head < params.problem.heads};
  }
};

// The blocks share out the rows of no request, and the audit of the offsets.
FOVEAL_DEVICE void write_padding(const Params& params) {
  const LatentProblem& problem = params.problem;
  const IndexVector& offsets = problem.sources[0].batch.cu_seqlens_q;
  if (!offsets.present()) return;
  const audit::Team team{arch::block_index() * kWarps + tile::warp_index(),
                         arch::block_count() * kWarps};
  team.each_to_a_thread(problem.requests() + 1, [&](int index) {
    params.log.record_if(audit::is_bad_offset(offsets, index, problem.requests(), problem.tokens()),
                         audit::Fault::cu_seqlens_q);
  });
  const Span owned = problem.owned_tokens();
  const std::int64_t rows = std::int64_t{problem.tokens() - owned.size()} * problem.heads;
  team.each_to_a_warp(rows, [&](std::int64_t row) {
    const auto index = static_cast<int>(row / problem.heads);
    const int token = index < owned.begin ? index : index + owned.size();
    const auto head = static_cast<int>(row % problem.heads);
    auto* const out = static_cast<std::uint16_t*>(problem.out.data);
    for (int at = 8 * tile::lane_index(); at < kLatentChannels; at += 8 * tile::kWarpThreads)
      arch::store_global(out + problem.out.strides.offset(0, token, head) + at, {});
    if (tile::lane_index() != 0) return;
    store_scalar(problem.lse, token, head, problem.lse_of_keys ? kInfinity : -kInfinity);
    store_scalar(problem.max_logits, token, head, -kInfinity);
    if (params.entries_are_tokens && head == 0) params.split_units[token] = {};
  });
}

template <int Rows>
struct RowNotes {
  Span keys[kSources][Rows];  // those of the piece that the row may see
  void* targets[Rows];        // in the output or the partial results; null if it is not live
};

// The block's first threads call this, one for each row and source.
template <int Rows>
FOVEAL_DEVICE void describe_rows(const Params& params, const Piece& piece, RowNotes<Rows>& notes) {
  const LatentProblem& problem = params.problem;
  const int source = arch::thread_index() / Rows;
  const int row = arch::thread_index() % Rows;
  if (source >= problem.source_count) return;
  const LatentKeys& keys = problem.sources[source];
  const TileRow own = TileRow::of(params, piece, row);
  Span seen{0, own.is_live ? std::numeric_limits<int>::max() : 0};
  if (own.is_live && !keys.lists.present()) {
    const Request& request = piece.requests[source];
    seen = keys.visible_rows(request, own.token - request.rows.first);
  }
  notes.keys[source][row] = seen;
  if (source > 0) return;
  void* target = nullptr;
  if (own.is_live && piece.slot >= 0) {
    target = params.partial_values +
             params.partial_row(piece.slot, own_head_set(params), row) * kLatentChannels;
  } else if (own.is_live) {
    target = static_cast<std::uint16_t*>(problem.out.data) +
             problem.out.strides.offset(0, own.token, own.head);
  }
  notes.targets[row] = target;
}

// Where a key of the piece lies. The page is -1 if nobody sees it.
FOVEAL_DEVICE AppendProblem::Place find_row(const Params& params, const Piece& piece, int source,
                                            int key) {
  constexpr AppendProblem::Place kNowhere{-1, 0};
  const LatentKeys& keys = params.problem.sources[source];
  const TokenLists& lists = keys.lists;
  const PagedBatch& batch = keys.batch;
  const int end = piece.keys[source].end;
  if (key >= end) return kNowhere;
  std::int64_t row = key;
  if (lists.present()) {
    row = lists.value(piece.first_token, key);
    if (const int later = key + kLookupSteps * kStepKeys; later < end)
      prefetch(lists.entries,
               piece.first_token * lists.token_stride + later * lists.entries.stride);
    if (row < 0) return kNowhere;
    if (row >= (keys.has_table() ? batch.most_keys() : keys.cache.capacity())) [[unlikely]] {
      params.log.record_if(!params.problem.skips_bad_entries, audit::Fault::indices);
      return kNowhere;
    }
    if (!keys.has_table()) return AppendProblem{.page_slots = keys.cache.page_slots}.place_of(row);
    if (row < piece.visible[source].begin || row >= piece.visible[source].end) return kNowhere;
  }
  const int page = batch.page(piece.request, batch.column_of(static_cast<int>(row)));
  params.log.record_if(page < 0, audit::Fault::block_table);
  return {page, batch.slot_of(static_cast<int>(row))};
}

// Of q or of its RoPE part. Null for a row that is not live.
FOVEAL_DEVICE const std::uint16_t* query_row(const Params& params, const Piece& piece,
                                             const Rows& rows, int row) {
  const TileRow own = TileRow::of(params, piece, row);
  const auto* const data = static_cast<const std::uint16_t*>(rows.data);
  return own.is_live ? data + rows.strides.offset(0, own.token, own.head) : nullptr;
}

// Stores a row's statistics. Returns what turns its values into those to be stored.
FOVEAL_DEVICE float store_state(const Params& params, const Piece& piece, int row,
                                const RowState& state) {
  const TileRow own = TileRow::of(params, piece, row);
  if (!own.is_live) return 0;
  if (piece.slot < 0) return finish_row(params.problem, state, own.token, own.head, true);
  params.partial_states[params.partial_row(piece.slot, own_head_set(params), row)] = state;
  return 1;
}

// The thread that announces a share's pieces calls this first.
FOVEAL_DEVICE void clear_entry(const Params& params) {
  if (params.split_units != nullptr && !params.entries_are_tokens && own_head_set(params) == 0)
    params.split_units[own_share(params)] = {};
}

}  // namespace foveal::gpu::latent
