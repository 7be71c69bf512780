// The caches, tables and lengths that the calls on a paged cache share.
#pragma once

#include <array>
#include <optional>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/outputs.h"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "foveal/paged.h"

namespace foveal::api {

struct CacheShape {
  int pages;
  Divisor page_slots;
};

// Of a cache whose rank is already checked.
CacheShape cache_shape(const Argument& cache);
Rows cache_rows(const Argument& cache, Backend backend);
void require_list_pages(const Argument& cache, const char* reason);

int table_columns(const Argument& table, int requests, int page_size);

// A cache with the head size of `tokens`, and its type or FP8.
void require_cache_for(const Argument& tokens, const Argument& cache);
// A cache that differs from K's in its head size at most.
void require_values_for(const Argument& k_cache, const Argument& v_cache, Backend backend);
// The cache may lack an axis of heads.
RowScalars cache_scale(const Argument& scale, const Argument& cache);

// For new tokens, which are [T, heads, D].
void require_gpu_tokens(const Argument& tokens);
void require_gpu_head_size(const Argument& tokens);  // the same, for any type

// A batch without a table. `lengths` has an entry for each request, and `tokens` a row for each
// token.
PagedBatch batch_of(const QueryRows& rows, const Argument& lengths, const Argument& tokens,
                    const Outputs& outputs);

PagedBatch batch_of(const QueryRows& rows, const Tensor& block_table, const Tensor& seq_lens,
                    const Argument& tokens, const Argument& cache, const Outputs& outputs);

}  // namespace foveal::api
