#include "api/paged_indices.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "core/fail.h"

namespace foveal::api {
namespace {

// A batch whose index tensors the host can read, and whose offsets and lengths are in range.
class HostBatch {
 public:
  // `limit` names the tensor that bounds a request's keys.
  HostBatch(const PagedBatch& batch, const Tensor* table, const char* limit,
            const IndexReader& reader)
      : offsets_(reader.vector("cu_seqlens_q", batch.cu_seqlens_q, batch.requests + 1)),
        seq_lens_(reader.vector("seq_lens", batch.seq_lens, batch.requests)),
        prefix_lens_(reader.vector("prefix_lens", batch.prefix_lens, batch.requests)),
        batch_(batch) {
    batch_.cu_seqlens_q = offsets_.view();
    batch_.seq_lens = seq_lens_.view();
    batch_.prefix_lens = prefix_lens_.view();
    if (table != nullptr) {
      batch_.table = table_.emplace(reader.table("block_table", *table)).view(batch.table.stride);
    }
    offsets_.require_offsets(batch.tokens);
    for_each_request([&](int index, const Request& request) {
      const int most = batch.most_keys();
      if (batch.seq_lens.present()) seq_lens_.require_within(index, most, limit);
      if (!batch.prefix_lens.present()) return;
      prefix_lens_.require_within(
          index, batch.seq_lens.present() ? most : most - request.rows.count, limit);
    });
  }

  [[nodiscard]] int columns() const { return batch_.table_columns; }

  // Those that have rows.
  template <class Function>
  void for_each_request(Function function) const {
    for (int index = 0; index < batch_.requests; ++index) {
      const Request request = batch_.request(index);
      if (request.rows.count > 0) function(index, request);
    }
  }

  void require_pages(int request_idx, int first_key, int end_key) const {
    api::require_pages(batch_, "block_table", request_idx, {first_key, end_key});
  }

 private:
  HostIndices offsets_;
  HostIndices seq_lens_;
  HostIndices prefix_lens_;
  std::optional<HostTable> table_;
  PagedBatch batch_;
};

constexpr const char* kTableLimit = "as block_table has no more columns";

void check_list(const PagedProblem& problem, const BlockLists& lists, const HostBatch& batch,
                int request_idx, const Request& request, int row, int kv_head) {
  const int token = request.rows.first + row;
  const auto [first_key, end_key] = request.visible_keys(problem.options, row);
  for (int entry = 0; entry < lists.live_entries(end_key); ++entry) {
    const std::int64_t value = lists.value(token, kv_head, entry);
    if (value >= batch.columns()) {
      fail(ErrorKind::value, "blocks[", token, ", ", kv_head, ", ", entry, "] is ", value,
           ", but must be less than ", batch.columns(),
           ", the number of block_table's columns, or negative for none");
    }
    if (value < 0) continue;
    const int start = static_cast<int>(value) * kListBlockKeys;
    batch.require_pages(request_idx, std::max(start, first_key),
                        std::min(start + kListBlockKeys, end_key));
  }
}

}  // namespace

void require_pages(const PagedBatch& batch, const char* table_name, int request_idx, Span keys) {
  if (keys.begin >= keys.end) return;
  const int last = batch.column_of(keys.end - 1);
  for (int column = batch.column_of(keys.begin); column <= last; ++column) {
    if (batch.page(request_idx, column) >= 0) continue;
    fail(ErrorKind::value, table_name, "[", request_idx, ", ", column, "] is ",
         batch.table_entry(request_idx, column), ", but must be from 0 to ", batch.pages - 1,
         ", the cache's last page");
  }
}

void check_index_values(const PagedProblem& problem, const PagedAttentionArgs& args,
                        const IndexReader& reader) {
  const HostBatch batch(problem.batch, &args.block_table, kTableLimit, reader);
  if (!args.blocks) {
    return batch.for_each_request([&](int index, const Request& request) {
      const auto [first_key, end_key] =
          request.visible_keys(problem.options, 0, request.rows.count);
      batch.require_pages(index, first_key, end_key);
    });
  }
  const HostTable entries = reader.table("blocks", *args.blocks);
  BlockLists lists = problem.lists;
  lists.entries = entries.view(lists.entries.stride);
  batch.for_each_request([&](int index, const Request& request) {
    for (int row = 0; row < request.rows.count; ++row) {
      for (int kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
        check_list(problem, lists, batch, index, request, row, kv_head);
      }
    }
  });
}

void check_index_values(const SelectProblem& problem, const Tensor* block_table,
                        const IndexReader& reader) {
  const bool table_limits =
      block_table != nullptr && block_table->shape[1] == problem.batch.table_columns;
  const HostBatch batch(problem.batch, block_table,
                        table_limits ? kTableLimit : "as scores has no more columns", reader);
  if (block_table == nullptr) return;
  batch.for_each_request([&](int index, const Request& request) {
    batch.require_pages(index, 0, request.key_end(request.rows.count - 1));
  });
}

void check_index_values(const AppendProblem& problem, const IndexReader& reader) {
  const HostIndices slots = reader.vector("slots", problem.slots, problem.tokens);
  const std::int64_t capacity = problem.capacity();
  std::vector<std::pair<std::int64_t, int>> writes;
  for (int token = 0; token < problem.tokens; ++token) {
    if (slots[token] >= capacity) {
      fail(ErrorKind::value, "slots[", token, "] is ", slots[token], ", but must be less than ",
           capacity, ", the number of the cache's slots, or negative to skip the token");
    }
    if (slots[token] >= 0) writes.emplace_back(slots[token], token);
  }
  std::ranges::sort(writes);
  const auto twice = std::ranges::adjacent_find(writes, {}, [](auto write) { return write.first; });
  if (twice == writes.end()) return;
  fail(ErrorKind::value, "slots[", twice[1].second, "] is ", twice->first, ", as slots[",
       twice->second, "] is, but a slot takes one token: give padding a negative slot");
}

}  // namespace foveal::api
