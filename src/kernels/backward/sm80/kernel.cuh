// The backward pass on mma.sync, without atomics. A block owns a tile of one side, whose sums stay
// in registers, and the other side streams past. The two passes mirror each other:
//
//            owned: scored, valued   streamed: scored, valued   results
//   queries  q, d_out                k, v                       d_q = dS k
//   keys     k, v                    q, d_out                   d_k = dS^T q, d_v = P^T d_out
//
// In both, the scores are the product of the scored tensors, and d_out v^T that of the valued ones.
// Each step has one barrier: after it the step's copies have landed, and the other stage is free.
//
// If a query's LSE is large, or a dS overflows fp16, the block takes its item again with care. It
// measures such a query (row_measure.cuh), and the pass over the keys reads the result. That pass
// finds the same logits, since a product's bits do not depend on which operand is the left one.
#pragma once

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm80/alarms.cuh"
#include "kernels/backward/sm80/item.cuh"
#include "kernels/backward/sm80/params.h"
#include "kernels/backward/sm80/row_measure.cuh"
#include "kernels/backward/sm80/steps.cuh"
#include "kernels/backward/sm80/storage.cuh"
#include "kernels/backward/sm80/warp_rows.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {

// `first` is the step's first row.
template <class T, int Width>
FOVEAL_DEVICE void copy_tile(tile::SharedTile<T, kStepRows, Width>& target, const T* first,
                             std::int64_t row_stride, int width, std::uint32_t present) {
  constexpr int kRoundRows = kThreads / tile::kPanelChunks;
  const int own_row = arch::thread_index() / tile::kPanelChunks;
  const int own_chunk = arch::thread_index() % tile::kPanelChunks;
  arch::Bytes16* const place = target.chunk(own_row, own_chunk);
#pragma unroll
  for (int row = 0; row < kStepRows; row += kRoundRows) {
    const T* const source = first + (own_row + row) * row_stride + 8 * own_chunk;
    const int own_width = (present >> own_row >> row & 1) != 0 ? width - 8 * own_chunk : 0;
#pragma unroll
    for (int panel = 0; panel < Width / 64; ++panel) {
      arch::copy_async(place + (panel * kStepRows + row) * tile::kPanelChunks, source + 64 * panel,
                       64 * panel < own_width);
    }
  }
}

template <class C>
FOVEAL_DEVICE void copy_step(Storage<C>& shared, const Params& params, int stage, Step step) {
  const Candidate<C::kOwnsKeys> candidate(params, step.candidate());
  const int token = candidate.step * kStepRows;
  const Strides& scored = params.streamed.scored.strides;
  const Strides& valued = params.streamed.valued.strides;
  copy_tile(shared.stages[stage].scored,
            shared.scored_rows + scored.offset(0, token, candidate.member), scored.token,
            params.problem.head_dim, step.present);
  copy_tile(shared.stages[stage].valued,
            shared.valued_rows + valued.offset(0, token, candidate.member), valued.token,
            params.problem.value_dim, step.present);
  const int row = arch::thread_index();
  if (C::kOwnsKeys && row < kStepRows) {
    const Item& item = shared.item;
    const PaddedTerm* const terms =
        params.streamed_terms.terms_of(item.streamed.batch, candidate.query_head(item));
    arch::copy_async(&shared.terms[stage][row], terms + (item.streamed.first + token + row),
                     (step.present >> row & 1) != 0);
  }
  arch::commit_copies();
}

template <class C>
FOVEAL_DEVICE void share_item(Storage<C>& shared, const Params& params, int index) {
  using T = typename C::T;
  const Item item = find_item<C::kOwnsKeys>(params, index);
  const auto first_row = [&](const Rows& rows) {
    return static_cast<const T*>(rows.data) + item.streamed.offset(rows.strides);
  };
  shared.item = item;
  shared.scored_rows = first_row(params.streamed.scored);
  shared.valued_rows = first_row(params.streamed.valued);
  start_list<C::kOwnsKeys>(shared.list, params, item, Sweep::kUsual);
}

// The whole block calls it. Returns whether the item has rows.
template <class C>
FOVEAL_DEVICE bool start_item(Storage<C>& shared, const Params& params, int index) {
  if (arch::thread_index() == 0) share_item(shared, params, index);
  arch::sync_block();
  return shared.item.begin != shared.item.end;
}

// Streams the list's steps, and calls `body` with the stage of each once it has landed.
template <class C, class Body>
FOVEAL_DEVICE void sweep(Storage<C>& shared, const Params& params, const Body& body) {
  while (const int count = refill_list<C::kOwnsKeys>(shared.list, params, shared.item)) {
    copy_step(shared, params, 0, shared.list.steps[0]);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int stage = i % kStages;
      arch::wait_for_copies<0>();
      arch::sync_block();
      if (i + 1 < count) copy_step(shared, params, 1 - stage, shared.list.steps[i + 1]);
      body(stage, shared.list.steps[i]);
    }
  }
}

template <class C>
FOVEAL_DEVICE void restart_list(Storage<C>& shared, const Params& params, Sweep kind) {
  arch::sync_block();
  if (arch::thread_index() == 0) start_list<C::kOwnsKeys>(shared.list, params, shared.item, kind);
}

// The whole block calls it, with a barrier between two calls.
template <class C>
FOVEAL_DEVICE bool any_in_block(Storage<C>& shared, bool predicate) {
  const bool in_warp = arch::any_lane(predicate);
  if (tile::lane_index() == 0) shared.votes[arch::thread_index() / tile::kWarpThreads] = in_warp;
  arch::sync_block();
  bool any = false;
  for (const bool vote : shared.votes) any = any || vote;
  return any;
}

template <class C, bool Careful>
FOVEAL_DEVICE void add_steps(WarpRows<C, Careful>& rows, Storage<C>& shared, const Params& params) {
  const bool works = rows.any_counts();
  sweep(shared, params, [&](int stage, const Step& step) {
    if (!works) return;
    if (step.plain() && !params.problem.dropout.present()) {
      rows.template add_plain_step<false>(stage, step);
    } else if (step.plain() && !Careful) {
      rows.template add_plain_step<true>(stage, step);
    } else {
      rows.add_any_step(stage, step);
    }
  });
}

// Returns false, and stores nothing, if the item needs care.
template <class C>
FOVEAL_DEVICE bool try_item(Storage<C>& shared, const Params& params) {
  WarpRows<C, false> rows(params, shared);
  add_steps(rows, shared, params);
  if constexpr (C::kMayFail) {
    if (any_in_block(shared, rows.has_large_lse() || rows.overflowed())) return false;
  }
  rows.store();
  return true;
}

template <class C>
FOVEAL_DEVICE void take_item_with_care(Storage<C>& shared, const Params& params) {
  WarpRows<C, true> rows(params, shared);
  if constexpr (!C::kOwnsKeys) {
    if (any_in_block(shared, rows.has_large_lse())) {
      restart_list(shared, params, Sweep::kMeasuring);
      RowMeasure measures[tile::kThreadRows];
      sweep(shared, params,
            [&](int stage, const Step& step) { rows.measure_step(measures, stage, step); });
      rows.refine_terms(measures);
      restart_list(shared, params, Sweep::kCareful);
    }
  }
  // dS is below 2^42, so two shrinks bring any finite one into range.
  for (int shrinks_left = C::kMayOverflow ? 2 : 0;; --shrinks_left) {
    add_steps(rows, shared, params);
    if (shrinks_left == 0 || !any_in_block(shared, rows.overflowed())) break;
    rows.restart_shrunk();
    restart_list(shared, params, Sweep::kCareful);
  }
  rows.store();
}

template <class C>
FOVEAL_KERNEL(kThreads, C::kBlocksPerSm)
void backward_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  auto& shared = arch::shared_storage<Storage<C>>();
  if (params.streamed_terms.alarms == nullptr) {
    if (!start_item(shared, params, arch::block_index()) || try_item(shared, params)) return;
  } else if (!any_alarm(params.streamed_terms)) {
    return;
  }
  // After Hopper's kernels there are fewer blocks than items.
  for (std::int64_t index = arch::block_index(); index < params.items;
       index += arch::block_count()) {
    arch::sync_block();
    if (start_item(shared, params, static_cast<int>(index))) take_item_with_care(shared, params);
  }
}

template <int Width, Pass ThePass>
void launch_pass(const Params& params, int blocks, void* stream) {
  const auto launch = [&]<class T>(T /*element*/) {
    using C = Config<T, Width, ThePass>;
    static_assert(sizeof(Storage<C>) <= most_shared_bytes(Width) &&
                  most_shared_bytes(Width) <= 99 * 1024);
    arch::launch<backward_kernel<C>>({.blocks = blocks,
                                      .threads = kThreads,
                                      .shared_bytes = sizeof(Storage<C>),
                                      .overlap_previous = params.streamed_terms.alarms != nullptr},
                                     stream, params);
  };
  if (params.problem.q.dtype == DType::float16) {
    launch(Half{});
  } else {
    launch(BFloat16{});
  }
}

template <int Width>
void launch_instance(bool owns_keys, const Params& params, int blocks, void* stream) {
  if (!owns_keys) {
    launch_pass<Width, Pass::kQueries>(params, blocks, stream);
  } else if constexpr (Width <= 128) {
    launch_pass<Width, Pass::kKeysAndValues>(params, blocks, stream);
  } else {
    launch_pass<Width, Pass::kKeys>(params, blocks, stream);
    launch_pass<Width, Pass::kValues>(params, blocks, stream);
  }
}

}  // namespace foveal::gpu::backward::sm80
