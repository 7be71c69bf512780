// Video Sparse Attention. One pass pools the keys and values. Then each query tile of each head is
// a task that does all the rest, so no score matrix and no tiled copy is ever stored.
#include <cstdint>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"
#include "cpu/video_parts.h"

namespace foveal::cpu {
namespace {

class Worker {
 public:
  Worker(const VideoProblem& problem, const KeyTiles& key_tiles, const Kernels& kernels)
      : problem_(problem),
        kernels_(kernels),
        tile_(problem, key_tiles, kernels),
        lse_(problem.queries.volume),
        fine_(lse_.size() * problem.attention.head_dim + kMaxLanes) {}

  void run(std::int64_t index) {
    const AttentionProblem& attention = problem_.attention;
    const int tiles = problem_.queries.count;
    const auto head = static_cast<int>(index / tiles % attention.heads);
    const auto batch = static_cast<int>(index / tiles / attention.heads);
    tile_.start(batch, static_cast<int>(index % tiles), head);

    const SoftmaxOutputs fine{.out = {fine_.data(), DType::float32, {.token = attention.head_dim}},
                              .lse = {lse_.data(), {.token = 1}}};
    for (const AttentionTask& task : tile_.fine_tasks(fine)) {
      kernels_.attend(attention, task, thread_workspace(kernels_.workspace_bytes));
    }
    const TileTokens& queries = tile_.queries();
    kernels_.join_branches(problem_, queries, tile_.coarse().data(), fine_.data());
    for (int slot = 0; problem_.fine.data != nullptr && slot < queries.count; ++slot) {
      kernels_.store_row(problem_.fine, {batch, queries.tokens[slot], head}, attention.head_dim,
                         fine_.data() + std::int64_t{slot} * attention.head_dim);
    }
    const RowScalars& lse = attention.outputs.lse;
    for (int slot = 0; lse.data != nullptr && slot < queries.count; ++slot) {
      lse.data[lse.strides.offset(batch, queries.tokens[slot], head)] = lse_[slot];
    }
  }

 private:
  const VideoProblem& problem_;
  const Kernels& kernels_;
  QueryTile tile_;
  std::vector<float> lse_;
  std::vector<float> fine_;
};

void run(const VideoProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  const AttentionProblem& attention = problem.attention;
  const KeyTiles key_tiles(problem, kernels);
  parallel_for_workers(std::int64_t{attention.batch} * attention.heads * problem.queries.count,
                       threads_for(multiply_adds_of(problem)),
                       [&] { return Worker(problem, key_tiles, kernels); });
}

}  // namespace

void video_sparse_attention(const VideoProblem& problem) {
  with_scratch("video_sparse_attention", [&] { run(problem); });
}

}  // namespace foveal::cpu
