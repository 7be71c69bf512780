#include "kernels/video/backward/coarse_problem.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/channels.cuh"
#include "kernels/common/row_runs.cuh"
#include "kernels/common/scratch.h"
#include "kernels/video/means.h"

namespace foveal::gpu::video {
namespace {

struct UnpackParams {
  AttentionProblem coarse;
  Means means;
  RowRuns runs;
  std::uint8_t* visible;
};

template <auto WordIndex>
FOVEAL_DEVICE arch::Bytes16 gathered_chunk(const TileMeans& means, const RunRow& row, int chunk) {
  arch::Bytes16 gathered;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const int index = WordIndex(row.token, chunk, word, means.tile_chunks);
    gathered.words[word] = means.of_head(row.batch, row.head)[index / 4].words[index % 4];
  }
  return gathered;
}

FOVEAL_KERNEL(kRunThreads, 1) void unpack_kernel(const FOVEAL_GRID_CONSTANT UnpackParams params) {
  const AttentionProblem& coarse = params.coarse;
  const Means& means = params.means;
  const RunRow row = params.runs.row();
  for_own_channels(coarse.head_dim, [&](int channel) {
    const int chunk = channel / kChannels;
    const auto store = [&](const Rows& rows, const arch::Bytes16& mean) {
      arch::store_global(chunk_at(rows, row.offset(rows.strides) + channel), mean);
    };
    if (row.token < coarse.q_tokens)
      store(coarse.q, gathered_chunk<query_word_index>(means.q, row, chunk));
    if (row.token >= coarse.kv_tokens || row.head >= coarse.kv_heads) return;
    const int chunks = means.v.tile_chunks;
    store(coarse.k, gathered_chunk<key_word_index>(means.k, row, chunk));
    store(coarse.v,
          means.v.of_head(row.batch, row.head)[value_chunk_index(row.token, chunk, chunks)]);
    if (params.visible != nullptr && row.batch == 0 && row.head == 0 && chunk == 0) {
      params.visible[row.token] = means.empty_keys[row.token] == 0 ? 1 : 0;
    }
  });
}

}  // namespace

AttentionProblem coarse_problem(const VideoProblem& problem, const Means& means,
                                const Context& context) {
  const AttentionProblem& fine = problem.attention;
  AttentionProblem coarse{.device = fine.device,
                          .batch = fine.batch,
                          .q_tokens = problem.queries.count,
                          .kv_tokens = problem.keys.count,
                          .heads = fine.heads,
                          .kv_heads = fine.kv_heads,
                          .head_dim = fine.head_dim,
                          .value_dim = fine.value_dim,
                          .options = fine.options};
  coarse.q = scratch_rows(context, fine.q.dtype, coarse.q_shape());
  coarse.k = scratch_rows(context, fine.q.dtype, coarse.k_shape());
  coarse.v = scratch_rows(context, fine.q.dtype, coarse.v_shape());
  std::uint8_t* const visible =
      problem.keys.is_raster() ? nullptr : scratch<std::uint8_t>(context, coarse.kv_tokens);
  coarse.mask = {.data = visible, .key_stride = 1};

  const RowsShape both{coarse.batch, std::max(coarse.q_tokens, coarse.kv_tokens), coarse.heads};
  const UnpackParams params{coarse, means, {both}, visible};
  arch::launch<unpack_kernel>(params.runs.launch_shape(), context.stream, params);
  return coarse;
}

}  // namespace foveal::gpu::video
