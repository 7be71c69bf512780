#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

#include "fixtures.h"

namespace foveal::test {

inline constexpr std::int64_t kBlockKeys = 128;

struct PagedShape {
  Index rows{2, 1};  // of each request
  Index keys{200, 130};
  std::int64_t page_size = kBlockKeys;
  std::int64_t heads = 4;
  std::int64_t kv_heads = 2;
  std::int64_t head_dim = 16;
  DType dtype = DType::float32;
  DType cache_dtype = dtype;
  std::int64_t padding = 0;  // rows after the last request's
};

inline Tensor present(const std::optional<Tensor>& tensor) {
  if (!tensor) throw std::bad_optional_access();
  return *tensor;
}

class PagedArrays : protected Arrays {
 public:
  // Pages are shuffled. Unused slots and the outputs hold NaN, and unused table entries no page.
  PagedAttentionArgs make_paged(const PagedShape& s = {}) {
    const std::int64_t requests = std::ssize(s.keys);
    const std::int64_t columns = std::ranges::max(s.keys) / s.page_size + 2;
    Index pages(static_cast<std::size_t>(requests * columns));
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, std::mt19937(static_cast<unsigned>(columns)));
    Index offsets{0};
    std::partial_sum(s.rows.begin(), s.rows.end(), std::back_inserter(offsets));

    const Index q_shape{offsets.back() + s.padding, s.heads, s.head_dim};
    const Index cache_shape{std::ssize(pages), s.page_size, s.kv_heads, s.head_dim};
    const PagedAttentionArgs args{.q = gaussian(q_shape, s.dtype),
                                  .k_cache = gaussian(cache_shape, s.cache_dtype),
                                  .v_cache = gaussian(cache_shape, s.cache_dtype),
                                  .block_table = filled({requests, columns}, 1e9, DType::int32),
                                  .seq_lens = integers(s.keys),
                                  .out = poisoned(q_shape, s.dtype),
                                  .lse = poisoned({q_shape[0], s.heads}),
                                  .rows = {.cu_seqlens_q = integers(offsets, DType::int64)}};
    for (std::int64_t index = 0; index < std::ssize(pages); ++index) {
      const std::int64_t request = index / columns;
      const std::int64_t column = index % columns;
      const auto used =
          std::clamp<std::int64_t>(s.keys[request] - column * s.page_size, 0, s.page_size);
      if (used > 0) set(args.block_table, {request, column}, static_cast<double>(pages[index]));
      for (const Tensor& cache : {args.k_cache, args.v_cache}) {
        fill(sliced(selected(cache, 0, pages[index]), 0, used, s.page_size - used), kNaN);
      }
    }
    return args;
  }

  // The same requests, with the first KV head's keys as the index keys.
  SelectBlocksArgs make_select(const PagedShape& shape, const Selection& selection) {
    const PagedAttentionArgs args = make_paged(shape);
    return {.index_q = args.q,
            .index_cache = sliced(args.k_cache, 2, 0, 1),
            .block_table = args.block_table,
            .seq_lens = args.seq_lens,
            .rows = args.rows,
            .selection = selection,
            .out = filled({args.q.shape[0], shape.heads, selection.topk}, -7, DType::int32),
            .scores = poisoned({args.q.shape[0], shape.heads, args.block_table.shape[1]})};
  }

  AppendKvArgs make_append(const Index& slots, DType dtype, DType cache_dtype) {
    return {.k = gaussian({std::ssize(slots), 2, 24}, dtype),
            .v = gaussian({std::ssize(slots), 2, 24}, dtype),
            .k_cache = filled({3, 4, 2, 24}, 5, cache_dtype),
            .v_cache = filled({3, 4, 2, 24}, 5, cache_dtype),
            .slots = integers(slots)};
  }
};

}  // namespace foveal::test
