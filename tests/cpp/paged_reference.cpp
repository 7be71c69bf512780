#include "paged_reference.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "paged_fixtures.h"

namespace foveal::test {
namespace {

// A padding row sees no key.
struct Query {
  std::int64_t request = -1;
  std::int64_t position = 0;
  std::int64_t end_key = 0;

  [[nodiscard]] std::int64_t blocks() const { return (end_key + kBlockKeys - 1) / kBlockKeys; }
};

Query query_of(const QueryRows& rows, const Tensor& seq_lens, std::int64_t token) {
  for (std::int64_t request = 0; request < seq_lens.shape[0]; ++request) {
    const std::int64_t first = integer_at(present(rows.cu_seqlens_q), {request});
    const std::int64_t end = integer_at(present(rows.cu_seqlens_q), {request + 1});
    if (token < first || token >= end) continue;
    const std::int64_t keys = integer_at(seq_lens, {request});
    const std::int64_t position = rows.prefix_lens
                                      ? integer_at(*rows.prefix_lens, {request}) + token - first
                                      : keys - (end - token);
    return {request, position, std::clamp<std::int64_t>(position + 1, 0, keys)};
  }
  return {};
}

double product(const Tensor& q, std::int64_t token, std::int64_t head, const Tensor& cache,
               Index place) {
  double sum = 0;
  for (Index at{token, head, 0}; at[2] < q.shape[2]; place[3] = ++at[2]) {
    sum += get(q, at) * get(cache, place);
  }
  return sum;
}

double scale_at(const std::optional<Tensor>& scale, const Index& place) {
  return scale ? get(*scale, {place.end() - scale->rank, place.end()}) : 1;
}

bool is_visible(const PagedAttentionArgs& args, const Query& query, std::int64_t token,
                std::int64_t kv_head, std::int64_t key) {
  if (args.window.left >= 0 && query.position - key > args.window.left) return false;
  if (!args.blocks) return true;
  for (std::int64_t entry = 0; entry < args.blocks->shape[2]; ++entry) {
    if (args.stop_at_live_count && entry >= query.blocks()) break;
    if (integer_at(*args.blocks, {token, kv_head, entry}) == key / kBlockKeys) return true;
  }
  return false;
}

void add_row(Expected& expected, const PagedAttentionArgs& args, std::int64_t token,
             std::int64_t head) {
  const Query query = query_of(args.rows, args.seq_lens, token);
  const std::int64_t kv_head = head / (args.q.shape[1] / args.k_cache.shape[2]);
  const std::int64_t width = args.q.shape[2];
  const double scale = args.scale ? *args.scale : 1 / std::sqrt(width);
  double sum = args.sinks && query.request >= 0 ? std::exp(get(*args.sinks, {head})) : 0;
  std::vector<double> acc(static_cast<std::size_t>(width));
  for (std::int64_t key = 0; key < query.end_key; ++key) {
    if (!is_visible(args, query, token, kv_head, key)) continue;
    Index place = place_of(args.k_cache, args.block_table, query.request, key, kv_head);
    double score = product(args.q, token, head, args.k_cache, place);
    score *= scale * scale_at(args.k_scale, place);
    if (args.softcap > 0) score = args.softcap * std::tanh(score / args.softcap);
    sum += std::exp(score);
    const double weight = std::exp(score) * scale_at(args.v_scale, place);
    for (; place[3] < width; ++place[3]) acc[place[3]] += weight * get(args.v_cache, place);
  }
  for (const double each : acc) expected.out.push_back(sum > 0 ? each / sum : 0);
  expected.lse.push_back(std::log(sum));
}

}  // namespace

Expected reference_paged_attention(const PagedAttentionArgs& args) {
  Expected expected;
  for (const Index& row : indices_of(selected(args.q, 2, 0))) {
    add_row(expected, args, row[0], row[1]);
  }
  return expected;
}

std::vector<double> reference_scores(const SelectBlocksArgs& args, std::int64_t token,
                                     std::int64_t head) {
  const Query query = query_of(args.rows, args.seq_lens, token);
  std::vector<double> scores(static_cast<std::size_t>(query.blocks()), -kInf);
  for (std::int64_t key = 0; key < query.end_key; ++key) {
    const Index place = place_of(args.index_cache, args.block_table, query.request, key);
    double& score = scores[key / kBlockKeys];
    score = std::max(score, product(args.index_q, token, head, args.index_cache, place));
  }
  return scores;
}

std::vector<double> with_forcing(std::vector<double> scores, const Selection& selection) {
  const std::int64_t count = std::ssize(scores);
  std::fill_n(scores.begin(), std::min(count, selection.init_blocks), 1e30F);
  std::fill_n(scores.rbegin(), std::min(count, selection.local_blocks), 1e29F);
  return scores;
}

std::vector<double> reference_list(std::vector<double> scores, const Selection& selection) {
  scores = with_forcing(scores, selection);
  std::ranges::replace_if(scores, [](double x) { return std::isnan(x); }, -1e30F);
  std::vector<double> list(scores.size());
  std::iota(list.begin(), list.end(), 0);
  std::ranges::sort(list, {}, [&](double block) {
    return std::pair(-scores[static_cast<std::size_t>(block)], block);
  });
  list.resize(static_cast<std::size_t>(selection.topk), -1);
  return list;
}

}  // namespace foveal::test
