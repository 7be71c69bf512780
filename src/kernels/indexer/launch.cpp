#include "kernels/indexer/launch.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/target.h"
#include "kernels/indexer/params.h"

namespace foveal::gpu::indexer {
namespace {

using Count = std::int64_t;

constexpr Count kMostRows = Count{1} << 30;
constexpr int kWarpgroupRows = 64;

// Scratch scores take no more room than the inputs, within these bounds.
constexpr Count kLeastScoreBytes = Count{1} << 20;
constexpr Count kMostScoreBytes = Count{128} << 20;

Count row_count(const SelectProblem& problem) {
  return Count{problem.batch.tokens} * problem.heads;
}

int most_request_rows(const SelectProblem& problem) {
  const PagedBatch& batch = problem.batch;
  return (batch.cu_seqlens_q.present() ? batch.tokens : batch.request_tokens) * problem.heads;
}

int choose_warpgroups(const SelectProblem& problem, const Target& target) {
  const int most_warpgroups =
      target.hopper ? sm90::most_warpgroups(problem.head_dim) : sm80::kMostWarpgroups;
  return most_request_rows(problem) <= kWarpgroupRows ? 1 : most_warpgroups;
}

ScoreParams make_params(const SelectProblem& problem, const Target& target, int thread_blocks) {
  const int warpgroups = choose_warpgroups(problem, target);
  const int row_sets = target.hopper ? 1 : sm80::row_sets(problem.head_dim, warpgroups);
  const int tile_rows = warpgroups * row_sets * kWarpgroupRows;
  return {.warpgroups = warpgroups,
          .tile_rows = Divisor(tile_rows),
          .tile_tokens = (tile_rows + problem.heads / 2) / problem.heads,
          .requests = Divisor(std::max(problem.batch.requests, 1)),
          .thread_requests = ceil_div(problem.batch.requests, score_threads(warpgroups)),
          .share_fraction = (1 + 0x1p-20F) / static_cast<float>(thread_blocks)};
}

// No more than there can be pages to multiply.
int choose_thread_blocks(const SelectProblem& problem, const Target& target) {
  const int row_sets = sm80::row_sets(problem.head_dim, choose_warpgroups(problem, target));
  const int resident = target.hopper ? 1 : sm80::resident_blocks(problem.head_dim, row_sets);
  const Count most_tiles = row_count(problem) / kWarpgroupRows + problem.batch.requests;
  return static_cast<int>(std::clamp<Count>(most_tiles * problem.batch.table_columns, 1,
                                            Count{resident} * target.num_sms));
}

Count token_score_bytes(const SelectProblem& problem) {
  return Count{problem.heads} * problem.batch.table_columns * Count{sizeof(float)};
}

// Absent if scores are wanted, or are the smaller: when rows have few blocks, or many portions.
RowLists allocate_lists(const ScoreParams& params, int thread_blocks, const Context& context) {
  const SelectProblem& problem = params.selection.problem;
  const Count rows = row_count(problem);
  const int stride = std::min(most_request_rows(problem), params.tile_rows.value());
  const Count lists = rows + Count{thread_blocks} * stride;
  if (problem.scores != nullptr || problem.topk > kListLength ||
      lists * Count{sizeof(List)} >= problem.batch.tokens * token_score_bytes(problem)) {
    return {};
  }
  return {scratch<List>(context, lists), scratch<LaterLists>(context, rows), stride};
}

// Finds room for the scores, unless the caller gave some. Returns how many tokens it holds.
int allocate_scores(SelectProblem& problem, const Context& context) {
  const PagedBatch& batch = problem.batch;
  if (problem.scores != nullptr) return batch.tokens;
  const int columns = batch.table_columns;
  const Count input_bytes = (row_count(problem) + Count{batch.pages} * kListBlockKeys) *
                            problem.head_dim * size_of(problem.q.dtype);
  const Count room = std::clamp(input_bytes, kLeastScoreBytes, kMostScoreBytes);
  const int tokens =
      static_cast<int>(std::clamp<Count>(room / token_score_bytes(problem), 1, batch.tokens));
  problem.scores = scratch<float>(context, Count{tokens} * problem.heads * columns);
  problem.scores_strides = {.token = Count{problem.heads} * columns, .head = columns};
  problem.score_stride = 1;
  problem.score_columns = columns;
  return tokens;
}

// Scores and ranks as many tokens at a time as there is room for.
template <class Score>
void run_slices(Selection& selection, int most_list_entries, int num_sms, const Context& context,
                const Score& score) {
  SelectProblem& problem = selection.problem;
  const int tokens = problem.batch.tokens;
  const int slice_tokens = selection.keeps_lists() ? tokens : allocate_scores(problem, context);
  const int most_candidates = selection.keeps_lists() ? most_list_entries : problem.score_columns;
  for (int first = 0; first < tokens; first += slice_tokens) {
    selection.slice = {first, std::min(slice_tokens, tokens - first)};
    score();
    if (problem.blocks != nullptr) {
      launch_rank(selection, most_candidates, num_sms, context.stream);
    }
  }
}

Selection whole_selection(const SelectProblem& problem, const Call& call) {
  if (row_count(problem) > kMostRows) {
    throw Error(ErrorKind::not_implemented, "tokens * heads is " +
                                                std::to_string(row_count(problem)) +
                                                "; the GPU takes at most 2^30 rows in one call");
  }
  return {.problem = problem,
          .slice = {0, problem.batch.tokens},
          .heads = Divisor(problem.heads),
          .log = call.log};
}

bool has_scores(const SelectProblem& problem, const Target& /*target*/) {
  return problem.q.data == nullptr;
}

bool is_fp32(const SelectProblem& problem, const Target& /*target*/) {
  return problem.q.dtype == DType::float32;
}

void launch_ranking(const SelectProblem& problem, const Call& call) {
  launch_rank(whole_selection(problem, call), problem.score_columns, call.target.num_sms,
              call.context.stream);
}

void launch_fp32(const SelectProblem& problem, const Call& call) {
  Selection whole = whole_selection(problem, call);
  run_slices(whole, 0, call.target.num_sms, call.context,
             [&] { launch_score_fp32(whole, call.target.num_sms, call.context.stream); });
}

void launch_sm80(const SelectProblem& problem, const Call& call) {
  select(problem, call, sm80::launch_score);
}

using enum Needs;

}  // namespace

const Route<SelectProblem> kRank{"indexer/rank", varlen | prefix_lens | scores, has_scores,
                                 launch_ranking};
const Route<SelectProblem> kFp32{"indexer/fp32", varlen | prefix_lens | scores | fp32, is_fp32,
                                 launch_fp32};
const Route<SelectProblem> kSm80{"indexer/sm80", varlen | prefix_lens | scores | fp8, nullptr,
                                 launch_sm80};

void select(const SelectProblem& problem, const Call& call,
            void (*launch_score)(const ScoreParams&, int, void*)) {
  const Target& target = call.target;
  const Context& context = call.context;
  const Selection whole = whole_selection(problem, call);
  const int thread_blocks = choose_thread_blocks(problem, target);
  ScoreParams params = make_params(problem, target, thread_blocks);
  Selection& selection = params.selection = whole;
  selection.problem.q =
      mappable(problem.q, {1, problem.batch.tokens, problem.heads, problem.head_dim}, context);
  selection.lists = allocate_lists(params, thread_blocks, context);
  run_slices(selection, (thread_blocks - 1) * kListLength, target.num_sms, context,
             [&] { launch_score(params, thread_blocks, context.stream); });
}

}  // namespace foveal::gpu::indexer
