// The indexer's scores for fp32 inputs, which the tensor cores would round. A warp takes one row
// and one block at a time. Rows do not share their loads, so it is for checking, not for serving.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/nan_max.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/block_scores.h"
#include "core/paged_problem.h"
#include "kernels/common/audit/paged.cuh"
#include "kernels/common/token_owner.cuh"
#include "kernels/indexer/params.h"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * tile::kWarpThreads;
constexpr int kWarpsPerMultiprocessor = 32;

struct Fp32Params {
  Selection selection;
  Divisor row_warps;  // which take a row's blocks in turn
};

FOVEAL_DEVICE float product(const float* query, const float* key, int channels) {
  float sum = 0;
  for (int channel = 0; channel < channels; channel += 4) {
    const auto part = tile::load_vector<4>(key + channel);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = arch::fma(query[channel + i], part.elements[i], sum);
  }
  return sum;
}

// The largest product with the page's first `keys` keys. All lanes call it.
FOVEAL_DEVICE float page_score(const SelectProblem& problem, const float* query, int page,
                               int keys) {
  const auto* const cache = static_cast<const float*>(problem.keys.data);
  float score = -kInfinity;
#pragma unroll 1
  for (int slot = tile::lane_index(); slot < keys; slot += tile::kWarpThreads) {
    const float* const key = cache + problem.keys.strides.offset(page, slot, 0);
    score = arch::max_or_nan(score, product(query, key, problem.head_dim));
  }
#pragma unroll
  for (int distance = 1; distance < tile::kWarpThreads; distance *= 2) {
    score = arch::max_or_nan(score, arch::shuffle_xor(score, distance));
  }
  return score;
}

FOVEAL_KERNEL(kThreads, kWarpsPerMultiprocessor / kWarps)
void score_fp32_kernel(const FOVEAL_GRID_CONSTANT Fp32Params params) {
  const Selection& selection = params.selection;
  const SelectProblem& problem = selection.problem;
  const int warp = arch::block_index() * kWarps + tile::warp_index();
  audit::check(problem, selection.log, {warp, arch::block_count() * kWarps});
  const int row = warp / params.row_warps;
  if (row / selection.heads >= selection.slice.count) return;
  const int token = selection.slice.first + row / selection.heads;
  const int head = row % selection.heads;

  const TokenOwner owner = owner_of(problem.batch, token);
  const int visible = blocks_before(owner.key_end);
  const float* const query =
      static_cast<const float*>(problem.q.data) + problem.q.strides.offset(0, token, head);
  float* const scores = problem.scores + selection.score_offset(token, head);
  for (int block = warp % params.row_warps; block < visible; block += params.row_warps.value()) {
    const int page = problem.batch.page(owner.index, block);
    const int keys = std::min(owner.key_end - block * kListBlockKeys, int{kListBlockKeys});
    float score = page_score(problem, query, page, page < 0 ? 0 : keys);
    if (problem.stores_forced_scores) score = forced_score(problem, score, block, visible);
    if (tile::lane_index() == 0) scores[block * problem.score_stride] = score;
  }
}

}  // namespace

void launch_score_fp32(const Selection& selection, int num_sms, void* stream) {
  const int rows = selection.slice.count * selection.heads.value();
  const int row_warps = std::clamp(num_sms * kWarpsPerMultiprocessor / rows, 1,
                                   selection.problem.batch.table_columns);
  arch::launch<score_fp32_kernel>(
      {.blocks = ceil_div(rows * row_warps, kWarps), .threads = kThreads}, stream,
      Fp32Params{selection, Divisor(row_warps)});
}

}  // namespace foveal::gpu::indexer
