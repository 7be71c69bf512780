// Paged attention is causal attention whose keys are found through a table. With lists, each token
// and KV head is a task of its own, over the keys of its blocks in ascending order.
#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "core/paged_as_attention.h"
#include "core/paged_problem.h"
#include "cpu/attention_tasks.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/request_pages.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

bool varies_by_key(const Scales& scales) {
  return scales.strides.batch != 0 || scales.strides.token != 0;
}

AttentionProblem as_attention(const PagedProblem& paged) {
  AttentionProblem problem = attention_without_batch(paged);
  // Those go with each sequence's pages instead.
  if (varies_by_key(problem.k_scale)) problem.k_scale = {};
  if (varies_by_key(problem.v_scale)) problem.v_scale = {};
  return problem;
}

PlacedSequence as_sequence(const PagedProblem& paged, const RequestPages& entry) {
  return {.sequence = entry.request.sequence(),
          .sequence_idx = entry.index,
          .paging = {.pages = entry.pages.data(),
                     .page_slots = paged.batch.page_slots,
                     .k_scale = varies_by_key(paged.k.scale) ? paged.k.scale : Scales{},
                     .v_scale = varies_by_key(paged.v.scale) ? paged.v.scale : Scales{}}};
}

class ListWorker {
 public:
  ListWorker(const PagedProblem& paged, const AttentionProblem& problem,
             std::span<const RequestPages> requests, const Kernels& kernels)
      : paged_(paged), problem_(problem), requests_(requests), kernels_(kernels) {}

  // Neighbouring tasks are neighbouring tokens, which tend to share blocks.
  void run(std::int64_t index) {
    const auto token = static_cast<int>(index % paged_.batch.tokens);
    const auto kv_head = static_cast<int>(index / paged_.batch.tokens);
    const auto entry = std::ranges::upper_bound(requests_, token, {}, [](const RequestPages& each) {
      return each.request.rows.first + each.request.rows.count;
    });
    if (entry == requests_.end() || token < entry->request.rows.first) return;
    const int row = token - entry->request.rows.first;
    list_keys(token, kv_head, entry->request.key_end(row));

    const PlacedSequence placed = as_sequence(paged_, *entry);
    const int group = paged_.heads / paged_.kv_heads;
    for (int first = 0; first < group; first += kMaxTaskRows) {
      const AttentionTask task{.sequence = placed.sequence,
                               .sequence_idx = placed.sequence_idx,
                               .first_head = kv_head * group,
                               .group = group,
                               .first_row = std::int64_t{row} * group + first,
                               .row_count = std::min(kMaxTaskRows, group - first),
                               .peer_rows = group,
                               .keys = {0, static_cast<int>(keys_.size())},
                               .key_tokens = keys_.data(),
                               .paging = placed.paging,
                               .outputs = moved_to(paged_.outputs, 0, placed.sequence.rows.first),
                               .sinks = paged_.options.sinks};
      kernels_.attend(problem_, task, thread_workspace(kernels_.workspace_bytes));
    }
  }

 private:
  void list_keys(int token, int kv_head, int end_key) {
    blocks_.clear();
    for (int entry = 0; entry < paged_.lists.live_entries(end_key); ++entry) {
      const int block = paged_.lists.block(token, kv_head, entry, end_key);
      if (block >= 0) blocks_.push_back(block);
    }
    std::ranges::sort(blocks_);
    blocks_.erase(std::ranges::unique(blocks_).begin(), blocks_.end());

    keys_.clear();
    for (const int block : blocks_) {
      const int end = std::min((block + 1) * kListBlockKeys, end_key);
      for (int key = block * kListBlockKeys; key < end; ++key) keys_.push_back(key);
    }
  }

  const PagedProblem& paged_;
  const AttentionProblem& problem_;
  std::span<const RequestPages> requests_;
  const Kernels& kernels_;
  std::vector<int> blocks_;
  std::vector<int> keys_;
};

void attend_lists(const PagedProblem& paged, std::span<const RequestPages> requests) {
  const Kernels& kernels = chosen_kernels();
  const AttentionProblem problem = as_attention(paged);
  const double rows = paged.heads + static_cast<double>(paged.kv_heads) * kKeyReadRows;
  const double keys = std::min(paged.lists.length, paged.batch.table_columns) * kListBlockKeys;
  parallel_for_workers(
      std::int64_t{paged.batch.tokens} * paged.kv_heads,
      threads_for(paged.batch.tokens * rows * keys * (paged.head_dim + paged.value_dim)),
      [&] { return ListWorker(paged, problem, requests, kernels); });
}

void attend_all(const PagedProblem& paged, std::span<const RequestPages> requests) {
  std::vector<PlacedSequence> sequences;
  sequences.reserve(requests.size());
  for (const RequestPages& entry : requests) sequences.push_back(as_sequence(paged, entry));
  attend_sequences(as_attention(paged), sequences);
}

// They are sequences without keys or a sink.
void write_padding(const PagedProblem& paged) {
  AttentionProblem problem = as_attention(paged);
  problem.options.sinks = {};
  const auto [before, after] = padding_of(paged.batch);
  attend_sequences(problem, {{{.sequence = {.rows = before}}, {.sequence = {.rows = after}}}});
}

}  // namespace

void paged_attention(const PagedProblem& problem) {
  with_scratch("paged_attention", [&] {
    const std::vector<RequestPages> requests = requests_of(problem.batch);
    if (problem.lists.present()) {
      attend_lists(problem, requests);
    } else {
      attend_all(problem, requests);
    }
    if (problem.writes_padding) write_padding(problem);
  });
}

}  // namespace foveal::cpu
