// What a consumer warp's 16 rows stand for in an item: their queries, their keys and their results.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/geometry.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "kernels/paged/batch/sm90/jobs.cuh"
#include "kernels/paged/batch/sm90/params.h"
#include "kernels/paged/batch/sm90/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/logits.cuh"
#include "tile/masks.cuh"
#include "tile/operands.cuh"
#include "tile/row_result.cuh"
#include "tile/softmax.cuh"
#include "tile/store.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::batch {

struct WarpRows {
  const Params& params;
  const Work& work;
  RowPlace* places;  // the warp's own
  int first_row;     // in the item

  // Spare rows stand where the last does, with queries of zero.
  FOVEAL_DEVICE void find_places(const Jobs& jobs) const {
    const int row = tile::lane_index() % tile::kWarpRows;
    const RowPlace own = jobs.place(params, work.job, work.kv_head,
                                    work.first_row + std::min(first_row + row, work.rows - 1));
    arch::sync_warp();
    places[row] = own;
    arch::sync_warp();
  }

  // These take this thread's row 0 or 1.
  [[nodiscard]] FOVEAL_DEVICE const RowPlace& place(int row) const {
    return places[tile::fragment_row(row)];
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_live(int row) const {
    return first_row + tile::fragment_row(row) < work.rows;
  }

  template <class T, int Columns>
  FOVEAL_DEVICE void load_queries(tile::Operand<T, Columns>& queries) const {
    const Rows& q = params.problem.q;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const RowPlace at = place(row);
      tile::load_row(queries, row,
                     static_cast<const T*>(q.data) + q.strides.offset(0, at.token, at.head),
                     is_live(row) ? params.problem.head_dim : 0);
    }
  }

  // `present` has a bit for each key of the tile, or is null.
  template <int Keys>
  FOVEAL_DEVICE void hide(tile::Accumulator<Keys>& logits, int first_key,
                          const std::uint32_t* present) const {
    tile::VisibleColumns cached{{~0U, ~0U}};
    if (present != nullptr) [[unlikely]] {
#pragma unroll 1
      for (int group = 0; group < Keys / 8; ++group) {
        const std::uint32_t absent =
            ~present[group / 4] >> (group % 4 * 8 + tile::fragment_column());
        cached.sides[0] ^= (absent & 1) << group;
        cached.sides[1] ^= (absent >> 1 & 1) << group;
      }
    }
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const Span keys = keys_at(params, place(row).position, work.keys);
      auto visible = tile::VisibleColumns::between(keys.begin - first_key, keys.end - first_key);
      visible.sides[0] &= cached.sides[0];
      visible.sides[1] &= cached.sides[1];
      tile::hide(logits, row, visible);
    }
  }

  template <int Keys>
  FOVEAL_DEVICE void add_alibi(tile::Accumulator<Keys>& logits, int first_key) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const RowPlace at = place(row);
      tile::add_alibi(logits, row, params.problem.options.alibi.at(at.request, at.head),
                      tile::distances_from(first_key - at.position));
    }
  }

  // Writes the output, or a partial result. `value_scale` is what the values still lack.
  template <int Columns>
  FOVEAL_DEVICE void store(const tile::OnlineSoftmax& softmax,
                           const tile::Accumulator<Columns>& output, float value_scale) const {
    const PagedProblem& problem = params.problem;
    // Each of a row's first two lanes looks after one of their rows.
    const int own_row = tile::lane_index() % 2;
    const bool reports =
        tile::lane_index() % tile::kRowLanes < tile::kThreadRows && is_live(own_row);
    const RowPlace own = place(own_row);
    tile::RowResult result = softmax.own_row();
    // A head's scale may be NaN if none of its keys is seen.
    result.factor = result.sum == 0 ? 0 : value_scale;
    const bool is_partial = work.pieces > 1 || own.grouped >= 0;
    const int partial = is_partial ? partial_row(own, own_row) : 0;
    if (reports && work.is_first_piece) write_recipe(own, own_row, is_partial, partial);
    if (!is_partial) {
      if (problem.options.sinks.data != nullptr) result.add_sink(problem.options.sinks, own.head);
      result.normalize();
      if (reports) result.store({.lse = problem.outputs.lse}, 0, own.token, own.head);
    } else if (reports) {
      params.partials.statistics[partial] = {result.reference, result.sum};
    }

    const Rows& out = problem.outputs.out;
    const std::int64_t own_offset = is_partial ? std::int64_t{partial} * problem.value_dim
                                               : out.strides.offset(0, own.token, own.head);
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int lane = (tile::lane_index() & ~1) + row;
      const float factor = arch::shuffle(result.factor, lane);
      const std::int64_t offset = arch::shuffle(own_offset, lane);
      if (!is_live(row)) continue;
      const auto store_to = [&](auto* data) {
        tile::store_row(data + offset, problem.value_dim, output, row, factor);
      };
      if (is_partial) {
        store_to(params.partials.values);
      } else if (out.dtype == BFloat16::kDType) {
        store_to(static_cast<BFloat16*>(out.data));
      } else {
        store_to(static_cast<Half*>(out.data));
      }
    }
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE bool is_prefix() const {
    return work.job >= params.problem.batch.requests;
  }

  [[nodiscard]] FOVEAL_DEVICE int row_in_slot(int slot, int row) const {
    return slot * params.partials.slot_rows + first_row + tile::fragment_row(row);
  }

  [[nodiscard]] FOVEAL_DEVICE int partial_row(const RowPlace& at, int row) const {
    if (work.pieces > 1) return row_in_slot(work.slot, row);
    return params.partials.slots * params.partials.slot_rows +
           (2 * at.grouped + (is_prefix() ? 1 : 0)) * params.problem.heads + at.head;
  }

  FOVEAL_DEVICE void write_recipe(const RowPlace& at, int row, bool is_partial, int partial) const {
    const int heads = params.problem.heads;
    const int shared =
        at.grouped < 0 ? -1 : (params.problem.batch.tokens + at.grouped) * heads + at.head;
    params.partials.recipes[is_prefix() ? shared : at.token * heads + at.head] = {
        partial, row_in_slot(work.second_slot, row), is_partial ? work.pieces : 0, shared};
  }
};

}  // namespace foveal::gpu::paged::batch
