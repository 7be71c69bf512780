// Softmax attention on every GPU from Ampere on: O = softmax(Q K^T) V, for one work item a block.
//
// A block has one to four warps, each with 32 rows (16 for heads over 128). All of them copy and
// compute. K and V have one buffer each, and each is filled while the other is in use:
//
//   barrier       what has landed    what is free    so the warps start    and compute
//   first         this tile's K      V's buffer      this tile's V         Q K^T, and the softmax
//   second        this tile's V      K's buffer      the next tile's K     P V
//
// With late weights (warp_state.cuh), most of the exponentials come after the second barrier.
//
// The loop knows nothing of ranges, masks, pages or lists: it follows the notes that the first warp
// writes between the two barriers, up to eight at a time (key_walk.cuh).
#pragma once

#include <type_traits>

#include "arch/launch.cuh"
#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/common/audit/sequences.cuh"
#include "kernels/common/audit/team.cuh"
#include "kernels/forward/sm80/dequantized_loader.cuh"
#include "kernels/forward/sm80/epilogue.cuh"
#include "kernels/forward/sm80/key_walk.cuh"
#include "kernels/forward/sm80/loader.cuh"
#include "kernels/forward/sm80/params.h"
#include "kernels/forward/sm80/products.cuh"
#include "kernels/forward/sm80/queries.cuh"
#include "kernels/forward/sm80/storage.cuh"
#include "kernels/forward/sm80/warp_state.cuh"
#include "kernels/forward/sm80/work.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::sm80 {

template <class S>
using Loader = std::conditional_t<S::kDequantized, DequantizedLoader<S>, KeyLoader<S>>;

// Named, since warps without rows reach it in a loop of their own.
FOVEAL_DEVICE void await_tile(const Params& params) {
  arch::wait_for_copies<0>();
  arch::named_barrier_sync(1, params.plan.warps * tile::kWarpThreads);
}

// Starts the copies of Q and of the first tile's K. Returns whether there is such a tile.
template <class S>
FOVEAL_DEVICE bool start_item(const Params& params, S& shared, const Loader<S>& loader, int warp) {
  const Work& work = shared.work;
  if (work.live_tokens == 0) return false;
  const LaneRow<S> own(params, work, warp);
  own.load(shared.queries(warp), params.problem.q, work.q_batch, params.problem.head_dim);
  if (params.walk == Walk::kMask || params.lists.inner != nullptr) {
    if (tile::lane_index() < S::kWarpRows)
      shared.mask_rows[own.row] = find_mask_row(params, work, own);
  }
  if (!S::kScaled && params.problem.dropout.present()) share_dropout_words(params, shared, own);
  if (warp == 0) write_notes(params, shared, 0);
  arch::sync_block();
  if (shared.notes[0].flags == Note::kEnd) {
    await_tile(params);
    return false;
  }
  loader.template start<0>(shared.notes[0], shared.notes[0].flags);
  if constexpr (S::kScaled) {
    arch::wait_for_copies<1>();
    arch::sync_warp();
    match_fp8_keys(params, shared, own, warp);
  }
  return true;
}

// A warp without live rows only copies. The first warp has some.
template <bool HasRows, class S>
FOVEAL_DEVICE void walk_keys(const Params& params, S& shared, const KeyLoader<S>& loader,
                             WarpState<S>& state, int warp) {
  unsigned number = 0;
  int flags = shared.notes[0].flags;
#pragma unroll 1
  do {
    const Note& note = shared.notes[number % kNotes];
    if ((flags & Note::kAgain) == 0) [[likely]] {
      await_tile(params);
      loader.template start<1>(note, flags);
      if (HasRows && warp == 0 && (flags & Note::kLatest) != 0) [[unlikely]] {
        write_notes(params, shared, number + 1);
      }
    }
    typename WarpState<S>::Weighed weighed;
    if (HasRows && !state.weigh(weighed, note, flags, [] {})) [[unlikely]] {
      flags |= Note::kAgain;
      continue;
    }

    await_tile(params);
    const Note& next = shared.notes[++number % kNotes];
    flags = next.flags;
    if (flags != Note::kEnd) loader.template start<0>(next, flags);
    if constexpr (HasRows) state.add(weighed);
  } while (flags != Note::kEnd);
}

// The same for dequantized keys, with fewer branches. V's copy starts inside the first product, so
// a tile that is weighed anew has it copied twice. The last tile is followed by a K of zeros.
template <bool HasRows, class S>
FOVEAL_DEVICE void walk_keys(const Params& params, S& shared, const DequantizedLoader<S>& loader,
                             WarpState<S>& state, int warp) {
  const bool has_spares = params.plan.warps < kTilePieces;
  const int rare_flags = Note::kAgain | (warp == 0 ? Note::kLatest : 0);
  unsigned number = 0;
  int flags = shared.notes[0].flags;
#pragma unroll 1
  do {
    const Note& note = shared.notes[number % kNotes];
    if ((flags & rare_flags) == 0 && !has_spares) [[likely]] {
      await_tile(params);
    } else if ((flags & Note::kAgain) == 0) {
      const int spare = warp + params.plan.warps;
      if (HasRows && (flags & rare_flags) != 0) write_notes(params, shared, number + 1);
      await_tile(params);
      if (spare < kTilePieces) loader.template start_from<1>(note, spare);
    }
    const auto start_values = [&] { loader.template start_piece<1>(note, warp); };
    typename WarpState<S>::Weighed weighed;
    if constexpr (!HasRows) {
      start_values();
    } else if (!state.weigh(weighed, note, flags, start_values)) [[unlikely]] {
      arch::wait_for_copies<0>();
      flags = Note::kAgain;
      continue;
    }

    const Note& next = shared.notes[++number % kNotes];
    await_tile(params);
    flags = next.flags;
    loader.template start<0>(next, flags);  // among the second product, this would spill
    if constexpr (HasRows) state.add(weighed);
  } while (flags != Note::kEnd);
  arch::wait_for_copies<0>();
  if constexpr (HasRows) state.recall_references();
}

template <class S>
FOVEAL_DEVICE void run_item(const Params& params, S& shared, int warp) {
  const Loader<S> loader(params, shared, warp);
  const bool has_keys = start_item(params, shared, loader, warp);
  WarpState<S> state(params, shared, warp);
  if (has_keys) {
    if (warp * S::kWarpRows < shared.work.live_tokens * params.plan.packed_heads.value()) {
      walk_keys<true>(params, shared, loader, state, warp);
    } else {
      walk_keys<false>(params, shared, loader, state, warp);
    }
  }
  Epilogue<S>(params, shared, warp).run(state);
}

template <class S>
FOVEAL_KERNEL(kMostWarps* tile::kWarpThreads, S::kHeadDim == 64 ? 3 : 2)
void attention_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  S& shared = arch::shared_storage<S>();
  const int warp = tile::warp_index();
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  if (warp == 0) {
    const Work work = find_work(params);
    if (tile::lane_index() == 0) shared.work = work;
  }
  arch::sync_block();
  if (shared.work.tokens != 0) run_item(params, shared, warp);
  // Before the item, this code slowed the loop for heads of 64 by about 3%.
  if (warp == params.plan.warps - 1) audit::check(params.audited, audit::Team::across_blocks());
}

template <class S>
void launch_kernel(const Params& params, void* stream) {
  static_assert(S::bytes(kMostWarps) <= 99 * 1024, "more shared memory than every GPU has");
  static_assert(S::bytes(1) <= Widths{S::kHeadDim, S::kValueDim}.most_shared_bytes(
                                   sizeof(typename S::Element), 1));
  const Plan& plan = params.plan;
  arch::launch<attention_kernel<S>>({.blocks = plan.units * plan.unit_items.value(),
                                     .threads = plan.warps * tile::kWarpThreads,
                                     .shared_bytes = S::bytes(plan.warps),
                                     .overlap_previous = true},
                                    stream, params);
}

template <int WidthsIdx, bool Fp8>
void launch_instance(const Params& params, void* stream) {
  using First = std::conditional_t<Fp8, E4M3, BFloat16>;
  using Second = std::conditional_t<Fp8, E5M2, Half>;
  params.problem.k.dtype == First::kDType
      ? launch_kernel<Storage<First, WidthsIdx>>(params, stream)
      : launch_kernel<Storage<Second, WidthsIdx>>(params, stream);
}

template <int WidthsIdx>
void launch_dequantized(const Params& params, void* stream) {
  launch_kernel<Storage<DequantizedFp8, WidthsIdx>>(params, stream);
}

}  // namespace foveal::gpu::forward::sm80
