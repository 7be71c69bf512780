// Latent attention for tiles of up to 32 rows. params.h says how the work is shared out.
#pragma once

#include <cstdint>
#include <limits>

#include "arch/launch.cuh"
#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/latent_problem.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/latent/sm80/formats.h"
#include "kernels/latent/sm80/loader.cuh"
#include "kernels/latent/sm80/params.h"
#include "kernels/latent/sm80/pieces.cuh"
#include "kernels/latent/sm80/products.cuh"
#include "kernels/latent/sm80/results.cuh"
#include "kernels/latent/sm80/softmax.cuh"
#include "kernels/latent/sm80/storage.cuh"
#include "tile/elements.cuh"

namespace foveal::gpu::latent::sm80 {

struct TileRow {
  int token;
  int head;
  bool is_live;

  FOVEAL_DEVICE static TileRow of(const Params& params, const Piece& piece, int row) {
    const int index = row / params.tile_heads;
    const int head = arch::block_index() % params.head_sets * params.tile_heads.value() +
                     row % params.tile_heads;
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

// One thread calls this. It also tells the merge which units are split.
FOVEAL_DEVICE void take_piece(const Params& params, Share& share, Piece& piece) {
  const int index = arch::block_index() / params.head_sets;
  const SplitUnit unit = share.next(params, index, piece);
  if (params.split_units == nullptr || piece.request < 0) return;
  if (arch::block_index() % params.head_sets != 0) return;
  if (!params.entries_are_tokens) {
    if (unit.tokens > 0) params.split_units[index] = unit;
  } else if (piece.slot != params.partial_slot(index, false)) {
#pragma unroll 1
    for (int i = 0; i < piece.tokens; ++i)
      params.split_units[piece.first_token + i] = i == 0 ? unit : SplitUnit{};
  }
}

template <class Format, int Rows>
FOVEAL_DEVICE void set_row_keys(const Params& params, Storage<Format, Rows>& shared) {
  const int source = arch::thread_index() / Rows;
  const int row = arch::thread_index() % Rows;
  if (source >= params.problem.source_count) return;
  const LatentKeys& keys = params.problem.sources[source];
  const TileRow own = TileRow::of(params, shared.piece, row);
  Span seen{0, own.is_live ? std::numeric_limits<int>::max() : 0};
  if (own.is_live && !keys.lists.present()) {
    const Request& request = shared.piece.requests[source];
    seen = keys.visible_rows(request, own.token - request.rows.first);
  }
  shared.row_keys[source][row] = seen;
}

template <class Format, int Rows>
FOVEAL_DEVICE void store_piece(const Params& params, Storage<Format, Rows>& shared,
                               const Softmax<Format, Rows>& softmax,
                               const Products<Format, Rows>& products) {
  const LatentProblem& problem = params.problem;
  const Piece& piece = shared.piece;
  const int slot = piece.slot;
  const std::int64_t first_partial =
      params.partial_row(slot, arch::block_index() % params.head_sets, 0);
  const RowState state = softmax.total();
  if (softmax.leads_row()) {
    const TileRow own = TileRow::of(params, piece, softmax.row());
    float factor = power_of_two(-kHeadroom<Format>);
    if (slot >= 0) {
      params.partial_states[first_partial + softmax.row()] = state;
    } else if (own.is_live) {
      factor *= finish_row(problem, state, own.token, own.head, true);
    }
    shared.row_factors[softmax.row()] = factor;
  }
  arch::sync_block();

  if (slot >= 0) {
    if (piece.steps.size() == 0) return;  // the merge skips values that have no weight
    products.store_values(
        shared,
        [&](int row) {
          return TileRow::of(params, piece, row).is_live
                     ? params.partial_values + (first_partial + row) * kLatentChannels
                     : nullptr;
        },
        [](float* row, int channel, float low, float high) {
          if (row != nullptr) tile::store_vector<2, float>(row + channel, {{low, high}});
        });
    return;
  }
  products.store_values(
      shared,
      [&](int row) {
        const TileRow own = TileRow::of(params, piece, row);
        auto* const out = static_cast<std::uint16_t*>(problem.out.data);
        return own.is_live ? out + problem.out.strides.offset(0, own.token, own.head) : nullptr;
      },
      [&](std::uint16_t* row, int channel, float low, float high) {
        const std::uint32_t pair = problem.out.dtype == Half::kDType
                                       ? arch::pack<Half>(low, high)
                                       : arch::pack<BFloat16>(low, high);
        if (row != nullptr) *reinterpret_cast<std::uint32_t*>(row + channel) = pair;
      });
}

template <class Format, int Rows>
FOVEAL_DEVICE void attend_piece(const Params& params, Storage<Format, Rows>& shared) {
  using Load = Loader<Format, Rows>;
  constexpr int kStages = Storage<Format, Rows>::kStages;
  const LatentProblem& problem = params.problem;
  const Piece& piece = shared.piece;
  const int steps = piece.steps.size();

  Products<Format, Rows> products;
  products.load_queries(problem, [&](const foveal::Rows& rows, int row) {
    const TileRow own = TileRow::of(params, piece, row);
    const auto* const data = static_cast<const std::uint16_t*>(rows.data);
    return own.is_live ? data + rows.strides.offset(0, own.token, own.head) : nullptr;
  });
  Load::look_up(params, shared, 0);
  arch::sync_block();
#pragma unroll 1
  for (int step = 0; step < kStages; ++step) {
    if (step < steps) Load::copy(params, shared, step, step);
    arch::commit_copies();
  }
  Load::fetch_scales(shared, 0);
  set_row_keys(params, shared);
  products.prepare_queries(problem, shared);

  Softmax<Format, Rows> softmax;
#pragma unroll 1
  for (int step = 0, stage = 0; step < steps; ++step, stage = stage + 1 < kStages ? stage + 1 : 0) {
    const int source = piece.source_of(piece.steps.begin + step);
    arch::wait_for_copies<kStages - 1>();
    arch::sync_block();
    if (arch::thread_index() < tile::kWarpThreads) set_levels(shared, step, stage, source);
    products.score(problem, shared, step, stage, source);
    arch::sync_block();
    softmax.weigh(shared, source, piece.first_key(piece.steps.begin + step));
    arch::sync_block();
    products.add_values(shared, step, stage, source);

    const int next = step + kStages;
    const bool looks_up = next % kLookupSteps == 0 && next < steps;
    if (looks_up) Load::look_up(params, shared, next);
    arch::sync_block();
    if (next < steps) Load::copy(params, shared, next, stage);
    arch::commit_copies();
    if (looks_up) Load::fetch_scales(shared, next);
  }
  arch::wait_for_copies<0>();
  store_piece(params, shared, softmax, products);
}

template <class Format, int Rows>
FOVEAL_KERNEL(kThreads, kBlocksPerSm)
void latent_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  auto& shared = arch::shared_storage<Storage<Format, Rows>>();
  const int share = arch::block_index() / params.head_sets;
  const int thread = arch::thread_index();
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  if (params.split_units != nullptr && !params.entries_are_tokens && thread == 0 &&
      arch::block_index() % params.head_sets == 0) {
    params.split_units[share] = {};
  }
  if (Format::kFormat == LatentFormat::e4m3 && thread < params.problem.source_count) {
    const float* const scale = params.problem.sources[thread].cache.scale;
    shared.cache_scales[thread] = scale != nullptr ? *scale : 1;
  }
  shared.share.find(params, share);
  while (true) {
    arch::sync_block();
    if (thread == 0) take_piece(params, shared.share, shared.piece);
    arch::sync_block();
    if (shared.piece.request < 0) break;
    attend_piece(params, shared);
  }
  write_padding(params);
}

template <class Format, int Rows>
void launch_with_rows(const Params& params, void* stream) {
  arch::launch<latent_kernel<Format, Rows>>(
      {.blocks = params.most_shares * params.head_sets.value(),
       .threads = kThreads,
       .shared_bytes = sizeof(Storage<Format, Rows>),
       .overlap_previous = true},
      stream, params);
}

template <class Format>
void launch_pieces(const Params& params, void* stream) {
  if (params.tile_rows == kRowStep) return launch_with_rows<Format, kRowStep>(params, stream);
  if (params.tile_rows == 2 * kRowStep)
    return launch_with_rows<Format, 2 * kRowStep>(params, stream);
  launch_with_rows<Format, 4 * kRowStep>(params, stream);
}

}  // namespace foveal::gpu::latent::sm80
