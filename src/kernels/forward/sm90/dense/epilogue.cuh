// A consumer warpgroup writes its rows of a finished work item.
#pragma once

#include <algorithm>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/forward/sm90/dense/params.h"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "kernels/forward/sm90/dense/warp_rows.cuh"
#include "tile/fragments.cuh"
#include "tile/row_totals.cuh"
#include "tile/store.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

template <class Out, int Columns>
FOVEAL_DEVICE void store_from_registers(const WarpRows& rows,
                                        const tile::Accumulator<Columns>& output,
                                        const float (&factors)[tile::kThreadRows]) {
  const Rows& out = rows.params.problem.outputs.out;
  const Work& work = rows.work;
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const RowPlace at = rows.place(row);
    if (at.token >= work.tokens) continue;
    Out* const target = static_cast<Out*>(out.data) +
                        out.strides.offset(work.out_batch, work.first_token + at.token, at.head);
    tile::store_row(target, rows.params.problem.value_dim, output, row, factors[row]);
  }
}

// The LSE or the statistics.
FOVEAL_DEVICE void store_row_outputs(const WarpRows& rows, const tile::RowTotals& totals) {
  if (!rows.params.has_row_outputs) return;
  const Work& work = rows.work;
  const RowPlace at = rows.place(tile::RowTotals::own_row());
  if (at.token < work.tokens)
    totals.store(rows.params.problem.outputs, work.out_batch, work.first_token + at.token, at.head);
}

template <class Shared>
FOVEAL_DEVICE int staging_barrier(const WarpRows& rows) {
  return 1 + Shared::kWarpgroups + rows.warpgroup();
}

// Returns once nothing reads the warpgroup's staging tile, or the long sum that shares its memory.
template <class Shared>
FOVEAL_DEVICE void await_staging(const WarpRows& rows) {
  if (rows.first_row() == 0) arch::wait_for_store_sources();
  arch::named_barrier_sync(staging_barrier<Shared>(rows), tile::kWarpgroupThreads);
}

// The warpgroup's first warp sends what all four have staged.
template <class Shared>
FOVEAL_DEVICE void store_through_staging(Shared& shared, const WarpRows& rows,
                                         const tile::Accumulator<Shared::kValueDim>& output,
                                         const float (&factors)[tile::kThreadRows]) {
  using Staging = typename Shared::Staging;
  const Params& params = rows.params;
  const Work& work = rows.work;
  Staging& staging = shared.outputs[rows.warpgroup()].staging;
  const int barrier = staging_barrier<Shared>(rows) + Shared::kWarpgroups;
  const bool sends = rows.first_row() == 0;
  const int capacity = params.plan.warpgroup_tokens;
  const int tokens = std::min(work.tokens - rows.warpgroup() * capacity, capacity);
  const int end_token = work.first_token + rows.warpgroup() * capacity + tokens;
  arch::BoxOrigin origin{{0, work.first_head, capacity - tokens, end_token, work.out_batch}};

#pragma unroll
  for (int column = 0; column < Shared::kValueDim; column += Shared::kStagingColumns) {
    await_staging<Shared>(rows);
    if (params.problem.outputs.out.dtype == DType::bfloat16) {
      tile::stage<BFloat16>(staging, rows.first_row(), output, column, factors);
    } else {
      tile::stage<Half>(staging, rows.first_row(), output, column, factors);
    }
    arch::fence_async_proxy();
    if (!sends) {
      arch::named_barrier_arrive(barrier, tile::kWarpgroupThreads);
      continue;
    }
    arch::named_barrier_sync(barrier, tile::kWarpgroupThreads);
    if (tokens > 0 && arch::elect_one()) {
#pragma unroll
      for (int panel = 0; panel < Staging::kPanels; ++panel) {
        origin.at[0] = column + panel * Staging::kPanelColumns;
        if (origin.at[0] < params.problem.value_dim) {
          arch::store_box(params.out_map, origin, staging.panel_row(panel, 0));
        }
      }
      arch::commit_stores();
    }
  }
}

template <class Shared>
FOVEAL_DEVICE void store_item(Shared& shared, const WarpRows& rows,
                              const tile::Accumulator<Shared::kValueDim>& output,
                              const tile::RowTotals& totals) {
  const Params& params = rows.params;
  const SoftmaxOutputs& outputs = params.problem.outputs;
  const auto& factors = totals.factors;
  if (outputs.out.dtype == DType::float32) [[unlikely]] {
    store_from_registers<float>(rows, output, factors);
  } else if constexpr (Shared::kStagingColumns > 0) {
    store_through_staging(shared, rows, output, factors);
  } else if (outputs.out.dtype == DType::bfloat16) {
    store_from_registers<BFloat16>(rows, output, factors);
  } else {
    store_from_registers<Half>(rows, output, factors);
  }
  store_row_outputs(rows, totals);
}

}  // namespace foveal::gpu::dense
