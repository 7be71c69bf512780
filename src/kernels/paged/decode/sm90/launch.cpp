// Decode with lists, for requests of a single token: one launch, and no scratch memory.
#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <limits>
#include <utility>

#include "arch/sm90/launch_clusters.h"
#include "arch/sm90/tensor_map.h"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/route.h"
#include "kernels/paged/decode/sm90/params.h"
#include "kernels/paged/launch.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::paged::decode::sm90 {
namespace {

// A block on this share of the SMs keeps the memory busy.
constexpr double kSaturatingShare = 0.75;

struct Axis {
  int size;
  std::int64_t stride;
};

// Whether it is int32, with offsets that are too.
bool is_narrow(const IndexVector& indices, std::initializer_list<Axis> axes) {
  return indices.narrow != nullptr && std::ranges::all_of(axes, [&](const Axis& axis) {
           constexpr std::int64_t kMostOffset = std::numeric_limits<int>::max();
           return axis.size <= 1 || (axis.stride >= 0 && axis.stride <= kMostOffset &&
                                     axis.stride * axis.size * std::ssize(axes) <= kMostOffset);
         });
}

Lookup make_lookup(const PagedProblem& problem) {
  const PagedBatch& batch = problem.batch;
  const BlockLists& lists = problem.lists;
  return {.lengths = batch.seq_lens.narrow,
          .lists = lists.entries.narrow,
          .table = batch.table.narrow,
          .length_stride = static_cast<unsigned>(batch.seq_lens.stride),
          .list_token_stride = static_cast<unsigned>(lists.strides.token),
          .list_head_stride = static_cast<unsigned>(lists.strides.head),
          .entry_stride = static_cast<unsigned>(lists.entries.stride),
          .table_stride = static_cast<unsigned>(batch.table_stride),
          .column_stride = static_cast<unsigned>(batch.table.stride),
          .entries = lists.length,
          .columns = batch.table_columns,
          .pages = batch.pages,
          .window_left = narrow_window_left(problem.options),
          .stops_at_live_count = lists.stops_at_live_count};
}

arch::TensorMap step_map(const PagedProblem& problem, const Rows& cache) {
  const RowsShape shape{problem.batch.pages, kListBlockKeys, problem.kv_heads, problem.head_dim};
  const Strides strides = used_strides(cache.strides, shape);
  return arch::make_tensor_map(
      {.data = cache.data,
       .extents = {shape.width, shape.tokens, shape.heads, shape.batch, 1},
       .stride_bytes = {strides.token * 2, strides.head * 2, strides.batch * 2, 0},
       .box = {64, kStepKeys, 1, 1, 1}});
}

int choose_cluster_shift(int clusters, int entries, int num_sms) {
  const int most_blocks = std::min(entries, arch::kMostClusterBlocks);
  int shift = 0;
  while (2 << shift <= most_blocks && clusters << shift < kSaturatingShare * num_sms) ++shift;
  return shift;
}

// With more than one slot, a block needs a whole SM. Those come in groups of uneven
// size that no cluster can span, so large clusters cannot count on all of them.
int choose_slots(int blocks, int cluster_blocks, int entries, int num_sms) {
  const int places = cluster_blocks <= 2 ? num_sms : num_sms * 3 / 4;
  return blocks <= places ? std::min(ceil_div(entries, cluster_blocks), kMostSlots) : 1;
}

bool fits(const PagedProblem& problem, const Target& /*target*/) {
  const PagedBatch& batch = problem.batch;
  const BlockLists& lists = problem.lists;
  const bool single_tokens = batch.request_tokens == 1 && batch.tokens == batch.requests;
  return single_tokens && batch.pages > 0 && lists.length > 0 && lists.length <= kMostEntries &&
         problem.heads <= std::int64_t{problem.kv_heads} * kMostRows &&
         problem.head_dim <= kLargeHead &&
         std::in_range<int>(std::int64_t{batch.tokens} * problem.kv_heads) &&
         is_narrow(batch.seq_lens, {{batch.requests, batch.seq_lens.stride}}) &&
         is_narrow(batch.table, {{batch.requests, batch.table_stride},
                                 {batch.table_columns, batch.table.stride}}) &&
         is_narrow(lists.entries, {{batch.tokens, lists.strides.token},
                                   {problem.kv_heads, lists.strides.head},
                                   {lists.length, lists.entries.stride}});
}

void launch(const PagedProblem& problem, const Call& call) {
  const int num_sms = call.target.num_sms;
  const int clusters = problem.batch.tokens * problem.kv_heads;
  const int entries = problem.lists.length;
  const int shift = choose_cluster_shift(clusters, entries, num_sms);
  const int blocks = clusters << shift;
  launch_kernel({.lookup = make_lookup(problem),
                 .cluster_shift = shift,
                 .slots = choose_slots(blocks, 1 << shift, entries, num_sms),
                 .kv_heads = Divisor(problem.kv_heads),
                 .group = problem.heads / problem.kv_heads,
                 .head_dim = problem.head_dim,
                 .scale = tile::LogitScale::of(problem.options),
                 .q = problem.q,
                 .out = problem.outputs.out,
                 .lse = problem.outputs.lse,
                 .sinks = problem.options.sinks,
                 .log = call.log,
                 .k_map = step_map(problem, problem.k.rows),
                 .v_map = step_map(problem, problem.v.rows)},
                blocks, call.context.stream);
}

using enum Needs;

}  // namespace

const Route<PagedProblem> kRoute{"paged/decode/sm90",
                                 causal | softcap | sinks | lse | keep_padding | window | lists,
                                 fits, launch};

}  // namespace foveal::gpu::paged::decode::sm90
