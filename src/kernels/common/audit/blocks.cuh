// The audit of a block pattern, and of a video's tiles.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/team.cuh"

namespace foveal::gpu::audit {

// An axis along which the pattern broadcasts counts once.
constexpr RowsShape lists_shape(const AttentionProblem& problem) {
  const BlockPattern& pattern = problem.blocks;
  const bool listed = pattern.indices.present() || pattern.counts.present();
  if (!listed || pattern.indptr.present() || problem.batch == 0) return {};
  return {pattern.varies_by_batch() ? problem.batch : 1, pattern.rows,
          pattern.varies_by_head() ? problem.heads : 1, pattern.list_length};
}

FOVEAL_DEVICE bool finds_bad_size(const IndexVector& sizes, int count, std::int64_t most,
                                  const Team& team) {
  return sizes.present() &&
         team.finds(0, count, [&](int index) { return is_outside(sizes[index], most); });
}

FOVEAL_DEVICE void check_bsr(const BlockPattern& pattern, const Log& log, const Team& team) {
  const IndexVector& indptr = pattern.indptr;
  const int length = pattern.list_length;
  log.record_if(
      team.finds(0, pattern.rows + 1,
                 [&](int row) { return is_bad_offset(indptr, row, pattern.rows, length); }),
      Fault::indptr);
  log.record_if(team.finds(indptr.clamped(0, 0, length), indptr.clamped(pattern.rows, 0, length),
                           [&](int entry) { return pattern.indices[entry] >= pattern.columns; }),
                Fault::indices);
}

FOVEAL_DEVICE void check_block_lists(const AttentionProblem& problem, Fault column_fault,
                                     const Log& log, const Team& team) {
  const BlockPattern& pattern = problem.blocks;
  const RowsShape shape = lists_shape(problem);
  team.each_to_a_warp(shape.rows(), [&](std::int64_t index) {
    const auto row_idx = static_cast<int>(index % shape.tokens);
    const auto head = static_cast<int>(index / shape.tokens % shape.heads);
    const auto batch = static_cast<int>(index / shape.tokens / shape.heads);
    if (pattern.counts.present()) {
      const std::int64_t count = pattern.counts[pattern.count_strides.offset(batch, row_idx, head)];
      log.record_if(is_outside(count, pattern.list_length), Fault::counts);
    }
    const BlockRow row = pattern.row(batch, row_idx, head);
    const auto reaches = [&](const IndexVector& list, std::int64_t offset, int limit) {
      return list.present() && one_warp().finds(0, row.entries, [&](int entry) {
        return list.element(offset + entry * list.stride) >= limit;
      });
    };
    log.record_if(reaches(pattern.indices, row.offset, pattern.columns), column_fault);
    log.record_if(reaches(pattern.inner_indices, row.inner_offset, pattern.inner_count),
                  Fault::inner_indices);
  });
}

FOVEAL_DEVICE void check_pattern(const AttentionProblem& problem, const Log& log,
                                 const Team& team) {
  const BlockPattern& pattern = problem.blocks;
  if (pattern.indptr.present()) check_bsr(pattern, log, team);
  check_block_lists(problem, Fault::indices, log, team);
  log.record_if(finds_bad_size(pattern.key_sizes, pattern.columns, pattern.most_key_size, team),
                Fault::kv_block_sizes);
}

FOVEAL_DEVICE void check(const VideoProblem& problem, const Log& log, const Team& team) {
  const auto check_sizes = [&](const Tiling& tiling, Fault fault) {
    log.record_if(finds_bad_size(tiling.sizes, tiling.count, tiling.volume, team), fault);
  };
  check_sizes(problem.queries, Fault::q_block_sizes);
  check_sizes(problem.keys, Fault::kv_block_sizes);
  check_block_lists(problem.attention, Fault::video_blocks, log, team);
}

}  // namespace foveal::gpu::audit
