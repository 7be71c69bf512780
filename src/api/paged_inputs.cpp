#include "api/paged_inputs.h"

#include <bit>
#include <cstdint>

#include "core/fail.h"

namespace foveal::api {
namespace {

constexpr int kPageStep = 16;
constexpr int kGpuHeadStep = 16;
constexpr int kGpuRowAlignment = 16;

void require_gpu_layout(const Argument& cache, const Rows& rows) {
  bool suits = reinterpret_cast<std::uintptr_t>(rows.data) % kGpuRowAlignment == 0;
  for (const std::int64_t stride : {rows.strides.batch, rows.strides.token, rows.strides.head}) {
    suits &= stride >= 0 && stride * size_of(rows.dtype) % kGpuRowAlignment == 0;
  }
  if (suits) return;
  fail(ErrorKind::not_implemented, cache.name(), " has strides ", cache.strides(),
       " and starts at address ", rows.data, ", but on a GPU no stride of a cache may be negative",
       ", and each row must be aligned to ", kGpuRowAlignment, " bytes");
}

void set_rows(PagedBatch& batch, const QueryRows& rows, const Argument& tokens,
              const Outputs& outputs) {
  if (rows.cu_seqlens_q) {
    if (rows.request_tokens != 1) {
      fail(ErrorKind::value, "request_tokens is ", rows.request_tokens,
           ", but must be left at 1 when cu_seqlens_q is given");
    }
    const Argument offsets = outputs.input({"cu_seqlens_q"}, *rows.cu_seqlens_q, kIndexTypes);
    offsets.require_shape({batch.requests + 1}, "B + 1 offsets for B requests");
    batch.cu_seqlens_q = offsets.index_vector();
    return;
  }
  if (rows.request_tokens < 1 || rows.request_tokens >= kMaxTokens) {
    fail(ErrorKind::value, "request_tokens is ", rows.request_tokens, ", but must be from 1 to ",
         kMaxTokens - 1);
  }
  if (batch.requests * rows.request_tokens != batch.tokens) {
    fail(ErrorKind::value, tokens.name(), " has ", batch.tokens, " tokens, but must have ",
         rows.request_tokens, " for each of ", batch.requests,
         " requests: pass request_tokens or cu_seqlens_q for other counts");
  }
  batch.request_tokens = static_cast<int>(rows.request_tokens);
}

}  // namespace

CacheShape cache_shape(const Argument& cache) {
  const int pages = cache.count(0, "pages");
  const int page_size = cache.count(1, "slots in a page");
  const bool is_usual = std::has_single_bit(static_cast<unsigned>(page_size));
  if (pages == 0 || page_size == 0 || (!is_usual && page_size % kPageStep != 0)) {
    fail(ErrorKind::value, cache.name(), " has ", pages, " pages of ", page_size, " slots (shape ",
         cache.shape(), "), but must have at least one, and a page size that is a power of two",
         " or a multiple of ", kPageStep);
  }
  return {pages, Divisor(page_size)};
}

Rows cache_rows(const Argument& cache, Backend backend) {
  Rows rows = cache.rows(false);
  rows.strides = {cache.stride(0), cache.stride(1), cache.rank() == 4 ? cache.stride(2) : 0};
  if (backend == Backend::gpu) require_gpu_layout(cache, rows);
  return rows;
}

int table_columns(const Argument& table, int requests, int page_size) {
  table.require_rank(2, "[B, columns]");
  const auto& shape = table.tensor().shape;
  const int most_columns = kMaxTokens / page_size;
  if (shape[0] != requests || shape[1] < 1 || shape[1] > most_columns) {
    fail(ErrorKind::value, "block_table has shape ", table.shape(), ", but must have ", requests,
         " rows, one for each request, and 1 to ", most_columns, " columns");
  }
  return static_cast<int>(shape[1]);
}

void require_list_pages(const Argument& cache, const char* reason) {
  const std::int64_t page_size = cache.tensor().shape[1];
  if (page_size == kListBlockKeys) return;
  fail(ErrorKind::value, cache.name(), " has pages of ", page_size, " slots (shape ", cache.shape(),
       "), but they must have ", kListBlockKeys, " ", reason);
}

void require_cache_for(const Argument& tokens, const Argument& cache) {
  const DType dtype = cache.tensor().dtype;
  if (!is_float8(dtype) && dtype != tokens.tensor().dtype) {
    fail(ErrorKind::type, cache.name(), " has dtype ", name_of(dtype), ", but must be ",
         name_of(tokens.tensor().dtype), ", as ", tokens.name(),
         " is, or float8_e4m3fn or float8_e5m2");
  }
  cache.require_head_size_of(tokens);
}

void require_values_for(const Argument& k_cache, const Argument& v_cache, Backend backend) {
  v_cache.require_rank(4, "[pages, page_size, Hkv, Dv]");
  const auto& shape = k_cache.tensor().shape;
  v_cache.require_shape({shape[0], shape[1], shape[2], v_cache.head_size()},
                        "the same as k_cache, but for the head size");
  v_cache.require_dtype_of(k_cache);
  if (backend == Backend::gpu) require_gpu_head_size(v_cache);
}

RowScalars cache_scale(const Argument& scale, const Argument& cache) {
  cache.require_scalable();
  const auto& shape = cache.tensor().shape;
  auto* const data = static_cast<float*>(scale.tensor().data);
  if (cache.rank() == 3) {
    const auto strides =
        scale.broadcast_strides({1, shape[0], shape[1], 1}, "[1, pages, page_size, 1]");
    return {data, {.batch = strides[1], .token = strides[2]}};
  }
  const auto [page, slot, head, channel] =
      scale.broadcast_strides({shape[0], shape[1], shape[2], 1}, "[pages, page_size, Hkv, 1]");
  return {data, {page, slot, head}};
}

void require_gpu_head_size(const Argument& tokens) {
  if (tokens.head_size() % kGpuHeadStep == 0) return;
  fail(ErrorKind::not_implemented, tokens.name(), " has head size ", tokens.head_size(),
       ", but for a paged cache on a GPU it must be a multiple of ", kGpuHeadStep);
}

void require_gpu_tokens(const Argument& tokens) {
  require_half_precision_on_gpu(tokens);
  require_gpu_head_size(tokens);
}

PagedBatch batch_of(const QueryRows& rows, const Argument& lengths, const Argument& tokens,
                    const Outputs& outputs) {
  lengths.require_rank(1, "one length for each request");
  PagedBatch batch{.requests = lengths.count(0, "requests"), .tokens = tokens.count(0, "tokens")};
  set_rows(batch, rows, tokens, outputs);
  if (rows.prefix_lens) {
    const Argument prefixes = outputs.input({"prefix_lens"}, *rows.prefix_lens, kIndexTypes);
    prefixes.require_shape({batch.requests}, "one length for each request");
    batch.prefix_lens = prefixes.index_vector();
  }
  return batch;
}

PagedBatch batch_of(const QueryRows& rows, const Tensor& block_table, const Tensor& seq_lens,
                    const Argument& tokens, const Argument& cache, const Outputs& outputs) {
  const Argument lengths = outputs.input({"seq_lens"}, seq_lens, kIndexTypes);
  PagedBatch batch = batch_of(rows, lengths, tokens, outputs);
  batch.seq_lens = lengths.index_vector();
  const CacheShape shape = cache_shape(cache);
  batch.pages = shape.pages;
  batch.page_slots = shape.page_slots;

  const Argument table = outputs.input({"block_table"}, block_table, kIndexTypes);
  batch.table_columns = table_columns(table, batch.requests, batch.page_size());
  batch.table = table.index_vector();
  batch.table.stride = block_table.strides[1];
  batch.table_stride = block_table.strides[0];
  return batch;
}

}  // namespace foveal::api
