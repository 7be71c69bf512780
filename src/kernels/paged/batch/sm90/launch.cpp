// Any batch without lists: prefill, decode and shared prefixes, side by side in one kernel.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/paged_problem.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/sm90/key_map.h"
#include "kernels/paged/batch/sm90/params.h"
#include "kernels/paged/launch.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::paged::batch {
namespace {

Config config_of(const PagedProblem& problem) {
  return config_for(std::max(problem.head_dim, problem.value_dim), is_fp8(problem.k.rows.dtype));
}

// Of one request, for one KV head.
std::int64_t most_rows(const PagedProblem& problem) {
  const PagedBatch& batch = problem.batch;
  return std::int64_t{batch.cu_seqlens_q.present() ? batch.tokens : batch.request_tokens} *
         (problem.heads / problem.kv_heads);
}

// Side 0 is K, and side 1 is V.
std::pair<Rows, RowsShape> cache_of(const PagedProblem& problem, int side) {
  const RowsShape shape{problem.batch.pages, problem.batch.page_size(), problem.kv_heads,
                        side == 0 ? problem.head_dim : problem.value_dim};
  Rows rows = side == 0 ? problem.k.rows : problem.v.rows;
  rows.strides = used_strides(rows.strides, shape);
  return {rows, shape};
}

bool has_narrow_offsets(const PagedProblem& problem, int side) {
  const auto [rows, shape] = cache_of(problem, side);
  const std::int64_t last =
      rows.strides.offset(shape.batch - 1, shape.tokens - 1, shape.heads - 1) + kMaxHeadSize;
  return std::in_range<std::uint32_t>(last * size_of(rows.dtype) / kRowAlignment);
}

std::int64_t column_bytes(const PagedBatch& batch) {
  return batch.table_columns > 1 ? batch.table.stride * (batch.table.wide != nullptr ? 8 : 4) : 0;
}

// The kernels count in 32 bits, and offsets that fall can give every request all the rows.
bool has_small_counts(const PagedProblem& problem) {
  constexpr std::int64_t kMostCount = kMaxTokens / 4;
  const PagedBatch& batch = problem.batch;
  const std::int64_t jobs =
      std::int64_t{std::min(batch.requests, kMostRequests) + kMostGroups} * problem.kv_heads;
  return batch.most_keys() < kMostCount &&
         std::int64_t{batch.tokens} * problem.heads < kMostCount &&
         jobs * (batch.most_keys() / kGrain + 16) < kMostCount &&
         jobs * (most_rows(problem) / kTileRows + 1) < kMostCount &&
         std::in_range<std::uint32_t>(column_bytes(batch)) && has_narrow_offsets(problem, 0) &&
         has_narrow_offsets(problem, 1);
}

// Of its largest request, unless some have none.
int likely_most_tokens(const PagedBatch& batch) {
  return batch.cu_seqlens_q.present() ? batch.tokens - (batch.requests - 1) : batch.request_tokens;
}

// Looking for shared prefixes takes most of a microsecond, which a small batch could not win back.
bool may_share(const PagedProblem& problem, int num_sms) {
  constexpr double kLeastSmBytes = 1 << 20;
  constexpr int kLeastRequests = 8;
  const PagedBatch& batch = problem.batch;
  const double most_bytes = static_cast<double>(batch.requests) * batch.most_keys() *
                            problem.kv_heads * (problem.head_dim + problem.value_dim) *
                            size_of(problem.k.rows.dtype);
  return batch.requests >= kLeastRequests && batch.most_keys() >= kLeastSharedKeys &&
         most_bytes >= kLeastSmBytes * num_sms && !has_window(problem) &&
         (batch.cu_seqlens_q.present() || most_rows(problem) <= kMostMemberRows);
}

// The decode kernel starts sooner, and widens FP8 in registers. So it keeps the batches of a few
// rows a request, unless they may share prefixes at no loss.
bool decode_is_faster(const PagedProblem& problem, int num_sms) {
  constexpr int kMostRows = 32;
  const int tokens = likely_most_tokens(problem.batch);
  const bool widens_slowly = is_fp8(problem.k.rows.dtype) && problem.head_dim != 128;
  return tokens <= std::min(kMostRows / (problem.heads / problem.kv_heads), kShortRows) &&
         (widens_slowly || !may_share(problem, num_sms));
}

bool fits(const PagedProblem& problem, const Target& target) {
  const PagedBatch& batch = problem.batch;
  return batch.requests > 0 && batch.pages > 0 && batch.table_columns > 0 &&
         has_small_counts(problem) && !decode_is_faster(problem, target.num_sms);
}

// A warp takes longer to issue smaller boxes than to gather their rows.
int choose_box_keys(const Params& params) {
  const int keys = std::gcd(params.problem.batch.page_size(), 32);
  return keys < 16 || params.scales_vary ? 0 : keys;
}

void describe_caches(Params& params) {
  params.box_keys = choose_box_keys(params);
  params.inner_keys = params.box_keys == 16 ? 0xFFFEFFFE : 0xFFFFFFFE;
  for (const int side : {0, 1}) {
    const auto [rows, shape] = cache_of(params.problem, side);
    const auto chunks = [bytes = size_of(rows.dtype)](std::int64_t elements) {
      return static_cast<std::uint32_t>(elements * bytes / kRowAlignment);
    };
    params.caches[side] = {rows.data, chunks(rows.strides.batch), chunks(rows.strides.token),
                           chunks(rows.strides.head), static_cast<int>(chunks(shape.width))};
    if (params.box_keys > 0) params.maps[side] = key_map(rows, shape, params.box_keys);
  }
}

// In one piece, since each allocation costs the host a call into the framework.
void allocate(Params& params, int blocks, bool shares, bool draws_tickets, const Context& context) {
  const PagedProblem& problem = params.problem;
  const int tokens = problem.batch.tokens;
  const int group = params.group_heads.value();
  Partials& partials = params.partials;
  partials.slots = kSlotsPerBlock * blocks;
  partials.slot_rows = static_cast<int>(
      std::min<std::int64_t>(shares ? tokens * group : most_rows(problem), kTileRows));
  if (shares) {
    partials.grouped_tokens =
        std::min({tokens, kMostGroupedTokens,
                  std::min(problem.batch.requests, kMostRequests) * (kMostMemberRows / group)});
  }
  const std::int64_t grouped_rows = std::int64_t{partials.grouped_tokens} * problem.heads;
  const std::int64_t rows = std::int64_t{partials.slots} * partials.slot_rows + 2 * grouped_rows;
  const std::int64_t recipes = std::int64_t{tokens} * problem.heads + grouped_rows;
  const std::size_t bytes = recipes * sizeof(Recipe) +
                            rows * (problem.value_dim * sizeof(float) + sizeof(Statistics)) +
                            kMostRequests * sizeof(Match) + sizeof(std::uint32_t);
  partials.recipes =
      reinterpret_cast<Recipe*>(scratch<char>(context, static_cast<std::int64_t>(bytes)));
  partials.values = reinterpret_cast<float*>(partials.recipes + recipes);
  partials.statistics = reinterpret_cast<Statistics*>(partials.values + rows * problem.value_dim);
  auto* const matches = reinterpret_cast<Match*>(partials.statistics + rows);
  if (shares) params.matches = matches;
  if (draws_tickets)
    params.tickets_drawn = reinterpret_cast<std::uint32_t*>(matches + kMostRequests);
}

IndexVector moved(IndexVector indices, std::int64_t elements) {
  if (indices.narrow != nullptr) indices.narrow += elements;
  if (indices.wide != nullptr) indices.wide += elements;
  return indices;
}

// The call for only `count` requests from `first`.
PagedProblem slice_of(PagedProblem problem, int first, int count) {
  PagedBatch& batch = problem.batch;
  batch.requests = count;
  for (IndexVector* const vector : {&batch.cu_seqlens_q, &batch.seq_lens, &batch.prefix_lens})
    *vector = moved(*vector, first * vector->stride);
  batch.table = moved(batch.table, first * batch.table_stride);
  AlibiSlopes& alibi = problem.options.alibi;
  if (alibi.present()) alibi.data += first * alibi.sequence_stride;
  if (batch.cu_seqlens_q.present()) return problem;

  const int skipped = first * batch.request_tokens;
  batch.tokens -= skipped;
  for (Rows* const rows : {&problem.q, &problem.outputs.out})
    rows->data = static_cast<std::uint16_t*>(rows->data) + skipped * rows->strides.token;
  RowScalars& lse = problem.outputs.lse;
  if (lse.data != nullptr) lse.data += skipped * lse.strides.token;
  return problem;
}

void launch_slice(const Params& params, Padding padding, int blocks, void* stream) {
  if (params.tickets_drawn != nullptr) launch_matching(params, stream);
  const int head_dim = config_of(params.problem).head_dim;
  if (head_dim == 64) {
    launch_attention<64>(params, blocks, stream);
  } else if (head_dim == 96) {
    launch_attention<96>(params, blocks, stream);
  } else if (head_dim == 128) {
    launch_attention<128>(params, blocks, stream);
  } else {
    launch_attention<256>(params, blocks, stream);
  }
  launch_merge(params, padding, blocks, stream);
}

// Small keys are over sooner, and many rows take longer to load and store.
int unit_grains(const PagedProblem& problem) {
  const bool small_keys = problem.head_dim * size_of(problem.k.rows.dtype) <= 128;
  const int rows =
      problem.batch.tokens / problem.batch.requests * (problem.heads / problem.kv_heads);
  // With more rows than a tile, the average says nothing of the narrow jobs.
  const int for_rows = rows > kTileRows || rows <= 16 ? 0 : rows / 12;
  return (small_keys ? 5 : 3) + for_rows;
}

int narrow_side(std::int64_t keys) {
  return static_cast<int>(std::min<std::int64_t>(keys, kMaxTokens / 2));
}

// Whether wide jobs may have more items than there are blocks. Otherwise dealing them out is as
// good as drawing them, and saves a launch.
bool may_need_tickets(const PagedProblem& problem, int blocks) {
  const std::int64_t tokens = problem.batch.tokens;
  return most_rows(problem) > kTileRows &&
         tokens * problem.heads > std::int64_t{blocks} * kTileRows / 2;
}

void launch(const PagedProblem& problem, const Call& call) {
  const PagedBatch& batch = problem.batch;
  const bool scales_vary = problem.k.scale.vary() || problem.v.scale.vary();
  const auto scale = tile::LogitScale::of(problem.options);
  const int blocks = call.target.num_sms;
  Params params{.maps = {},
                .problem = problem,
                .group_heads = Divisor(problem.heads / problem.kv_heads),
                .kv_heads = Divisor(problem.kv_heads),
                .heads = Divisor(problem.heads),
                .requests = {},
                .unit_grains = unit_grains(problem),
                .window_left = narrow_side(problem.options.window_left),
                .window_right = narrow_side(problem.options.window_right),
                .column_bytes = static_cast<std::uint32_t>(column_bytes(batch)),
                .has_wide_table = batch.table.wide != nullptr,
                .scale = scale,
                .scales_vary = scales_vary,
                .adjusts_scores = scales_vary || scale.capped() || problem.options.alibi.present(),
                .log = call.log};
  const bool shares = may_share(problem, blocks);
  allocate(params, blocks, shares, shares || may_need_tickets(problem, blocks), call.context);
  describe_caches(params);
  trace::RouteScope::note_plan({{"box_keys", params.box_keys}, {"finds_prefixes", shares ? 1 : 0}});

  const int slice_requests = ceil_div(batch.requests, ceil_div(batch.requests, kMostRequests));
  for (int first = 0; first < batch.requests; first += slice_requests) {
    const int count = std::min(slice_requests, batch.requests - first);
    params.problem = slice_of(problem, first, count);
    params.requests = Divisor(count);
    const Padding padding{problem.writes_padding && first == 0,
                          problem.writes_padding && first + count == batch.requests};
    launch_slice(params, padding, blocks, call.context.stream);
  }
}

using enum Needs;

}  // namespace

const Route<PagedProblem> kSm90{"paged/batch/sm90",
                                causal | softcap | sinks | lse | keep_padding | window | varlen |
                                    prefix_lens | fp8 | alibi | later_keys | value_dim,
                                fits, launch};

}  // namespace foveal::gpu::paged::batch
