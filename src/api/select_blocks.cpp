#include <algorithm>
#include <array>
#include <cstdint>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/index_values.h"
#include "api/outputs.h"
#include "api/paged_indices.h"
#include "api/paged_inputs.h"
#include "core/arithmetic.h"
#include "core/fail.h"
#include "core/paged_problem.h"
#include "cpu/cpu.h"
#include "foveal/paged.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

constexpr std::array kInt32Only{DType::int32};
constexpr int kMostBlocks = kMaxTokens / kListBlockKeys;

int checked_count(const char* name, std::int64_t count, int least) {
  if (count < least || count > kMostBlocks) {
    fail(ErrorKind::value, name, " is ", count, ", but must be from ", least, " to ", kMostBlocks);
  }
  return static_cast<int>(count);
}

// `tokens` is the queries or the scores.
SelectProblem problem_of(const Argument& tokens, const Selection& selection, const Tensor* out,
                         Outputs& outputs) {
  SelectProblem problem{.device = tokens.tensor().device,
                        .heads = tokens.count(1, "heads"),
                        .init_blocks = checked_count("init_blocks", selection.init_blocks, 0),
                        .local_blocks = checked_count("local_blocks", selection.local_blocks, 0)};
  if (out == nullptr) return problem;
  problem.topk = checked_count("topk", selection.topk, 1);
  const Argument lists({"out"}, *out, kInt32Only);
  lists.require_shape({tokens.count(0, "tokens"), problem.heads, problem.topk},
                      "topk entries for each token and head");
  outputs.add(lists);
  problem.blocks = static_cast<std::int32_t*>(out->data);
  problem.blocks_strides = {.token = out->strides[0], .head = out->strides[1]};
  problem.entry_stride = out->strides[2];
  return problem;
}

void set_scores(SelectProblem& problem, const Argument& scores, const Argument& tokens) {
  const Tensor& tensor = scores.tensor();
  scores.require_rank(3, "[T, H, blocks]");
  scores.require_shape({tokens.count(0, "tokens"), problem.heads, tensor.shape[2]},
                       "a row for each token and head");
  problem.score_columns = checked_count("the number of columns in scores", tensor.shape[2], 1);
  problem.scores = static_cast<float*>(tensor.data);
  problem.scores_strides = {.token = tensor.strides[0], .head = tensor.strides[1]};
  problem.score_stride = tensor.strides[2];
}

void require_index_cache_for(const Argument& q, const Argument& cache) {
  if (cache.rank() != 4 || cache.tensor().shape[2] != 1) {
    cache.require_rank(3, "[pages, 128, D], or else be [pages, 128, 1, D]");
  }
  require_list_pages(cache, "to be blocks");
  require_cache_for(q, cache);
}

void dispatch(const SelectProblem& problem, const Tensor* block_table, Backend backend,
              const Context& context) {
  if (problem.batch.tokens == 0 || problem.heads == 0) return;
  if (checks_index_values(backend)) {
    check_index_values(problem, block_table, {backend, problem.device, context});
  }
  if (backend == Backend::gpu) {
    gpu::select_blocks(problem, context);
  } else {
    cpu::select_blocks(problem);
  }
}

void run(const SelectBlocksArgs& args, const Context& context) {
  const Argument q({"index_q"}, args.index_q, kFloatTypes);
  const Argument cache({"index_cache"}, args.index_cache, kInputTypes);
  q.require_rank(3, "[T, H, D]");
  require_index_cache_for(q, cache);
  if (!args.out && !args.scores) {
    fail(ErrorKind::value, "out and scores are both absent, but select_blocks needs an output");
  }
  const Backend backend = backend_for(q);
  if (backend == Backend::gpu) require_gpu_head_size(q);

  Outputs outputs(q);
  SelectProblem problem = problem_of(q, args.selection, pointer_to(args.out), outputs);
  if (args.scores) set_scores(problem, outputs.add({{"scores"}, *args.scores, kFloat32Only}), q);
  problem.stores_forced_scores = args.force_scores;
  outputs.check_input(q);
  outputs.check_input(cache);
  problem.head_dim = q.head_size();
  problem.q = q.rows(false);
  problem.keys = cache_rows(cache, backend);
  if (args.index_scale) {
    const RowScalars scale =
        cache_scale(outputs.input({"index_scale"}, *args.index_scale, kFloat32Only), cache);
    problem.key_scale = {scale.data, scale.strides};
  }
  problem.batch = batch_of(args.rows, args.block_table, args.seq_lens, q, cache, outputs);
  if (args.scores) {
    problem.batch.table_columns = std::min(problem.batch.table_columns, problem.score_columns);
  }
  dispatch(problem, &args.block_table, backend, context);
}

void run(const RankBlocksArgs& args, const Context& context) {
  const Argument scores({"scores"}, args.scores, kFloat32Only);
  scores.require_rank(3, "[T, H, blocks]");
  if (!args.rows.prefix_lens) {
    fail(ErrorKind::value, "prefix_lens is absent, but rank_blocks needs it to place the tokens");
  }
  Outputs outputs(scores);
  SelectProblem problem = problem_of(scores, args.selection, &args.out, outputs);
  outputs.check_input(scores);
  set_scores(problem, scores, scores);
  const Argument prefix_lens({"prefix_lens"}, *args.rows.prefix_lens, kIndexTypes);
  problem.batch = batch_of(args.rows, prefix_lens, scores, outputs);
  problem.batch.table_columns = problem.score_columns;
  problem.batch.page_slots = Divisor(kListBlockKeys);
  dispatch(problem, nullptr, backend_for(scores), context);
}

}  // namespace
}  // namespace api

void select_blocks(const SelectBlocksArgs& args, const Context& context) {
  api::run(args, context);
}

void rank_blocks(const RankBlocksArgs& args, const Context& context) { api::run(args, context); }

}  // namespace foveal
