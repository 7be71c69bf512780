#include "api/latent_inputs.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "api/paged_indices.h"
#include "api/paged_inputs.h"
#include "core/fail.h"

namespace foveal::api {
namespace {

constexpr std::array kPackedFormats{LatentFormat::bytes_656, LatentFormat::bytes_528,
                                    LatentFormat::bytes_584, LatentFormat::bytes_132};
constexpr std::array<std::int64_t, 3> kPlainChannels{576, 512, 128};
constexpr std::array<std::int64_t, 3> kBlackwellBytes{352, 288, 68};
constexpr std::array kCacheTypes{DType::float32, DType::float16, DType::bfloat16,
                                 DType::float8_e4m3};

bool contains(const auto& values, std::int64_t value) {
  return std::ranges::find(values, value) != values.end();
}

LatentFormat format_of(const Argument& cache) {
  const Tensor& tensor = cache.tensor();
  const std::int64_t last = tensor.shape[tensor.rank - 1];
  const bool has_bytes = is_float8(tensor.dtype);
  if (contains(kPlainChannels, last)) return has_bytes ? LatentFormat::e4m3 : LatentFormat::plain;
  for (const LatentFormat format : kPackedFormats) {
    if (has_bytes && last == layout_of(format).bytes) return format;
  }
  if (has_bytes && contains(kBlackwellBytes, last)) {
    fail(ErrorKind::not_implemented, cache.name(), " has rows of ", last,
         " bytes, which is a format of Blackwell that foveal does not read");
  }
  fail(ErrorKind::value, cache.name(), " has shape ", cache.shape(), " and dtype ",
       name_of(tensor.dtype), ", but its last axis must be 576, 512 or 128 channels,",
       " or 656, 584, 528 or 132 bytes");
}

void require_alignment(const Argument& argument, const LatentCache& cache, Backend backend) {
  if (backend != Backend::gpu) return;
  const int alignment = cache.format == LatentFormat::bytes_132 ? 4 : 16;
  if (reinterpret_cast<std::uintptr_t>(cache.data) % alignment == 0 &&
      cache.page_stride % alignment == 0 && cache.row_stride % alignment == 0) {
    return;
  }
  fail(ErrorKind::not_implemented, argument.name(), " has strides ", argument.strides(),
       " and starts at address ", argument.tensor().data,
       ", but on a GPU each row must be aligned to ", alignment, " bytes");
}

TokenLists lists_of(const Latents& latents, const LatentNames& names, int tokens,
                    const Outputs& outputs) {
  if (!latents.tokens) {
    if (latents.counts) {
      fail(ErrorKind::value, names.counts, " is given, but ", names.tokens, " is absent");
    }
    return {};
  }
  const Argument entries = outputs.input({names.tokens}, *latents.tokens, kIndexTypes);
  entries.require_rank(2, "[T, k]");
  const int length = entries.count(1, "entries in a list");
  entries.require_shape({tokens, length}, "a list for each token");
  if (length == 0) {
    fail(ErrorKind::value, names.tokens, " has shape ", entries.shape(),
         ", but a list must have at least one entry, which may be -1");
  }
  TokenLists lists{
      .entries = entries.index_vector(), .token_stride = entries.stride(0), .length = length};
  lists.entries.stride = entries.tensor().strides[1];
  if (latents.counts) {
    const Argument counts = outputs.input({names.counts}, *latents.counts, kIndexTypes);
    counts.require_shape({tokens}, "one count for each token");
    lists.counts = counts.index_vector();
  }
  return lists;
}

// With no lengths, the offsets or the rows of a request tell how many requests there are.
PagedBatch batch_without_table(const QueryRows& rows, const Argument& queries,
                               const Outputs& outputs) {
  const int tokens = queries.count(0, "tokens");
  Tensor stand_in = queries.tensor();
  stand_in.rank = 1;
  stand_in.strides[0] = 0;
  stand_in.shape[0] = tokens / std::max<std::int64_t>(rows.request_tokens, 1);
  if (rows.cu_seqlens_q) {
    const Argument offsets({"cu_seqlens_q"}, *rows.cu_seqlens_q, kIndexTypes);
    offsets.require_rank(1, "B + 1 offsets for B requests");
    stand_in = offsets.tensor();
    stand_in.shape[0] = std::max(offsets.count(0, "offsets") - 1, 0);
  }
  const std::array types{stand_in.dtype};
  return batch_of(rows, Argument(queries.name(), stand_in, types), queries, outputs);
}

void check_list(const LatentKeys& keys, const LatentNames& names, int request_idx, int token,
                Span visible, bool skips_bad_entries) {
  const std::int64_t limit = keys.has_table() ? keys.batch.most_keys() : keys.cache.capacity();
  const int count = keys.lists.count(token);
  for (int entry = 0; entry < count; ++entry) {
    const std::int64_t value = keys.lists.value(token, entry);
    if (value >= limit && !skips_bad_entries) {
      fail(ErrorKind::value, names.tokens, "[", token, ", ", entry, "] is ", value,
           ", but must be less than ", limit, ", the number of rows in ",
           keys.has_table() ? "a request's pages" : "the cache", ", or negative for none");
    }
    if (keys.has_table() && value >= visible.begin && value < visible.end) {
      const int row = static_cast<int>(value);
      require_pages(keys.batch, names.block_table, request_idx, {row, row + 1});
    }
  }
}

}  // namespace

LatentCache latent_cache(const Argument& cache, const char* scale_name, const Tensor* scale,
                         Backend backend, const Outputs& outputs) {
  const Tensor& tensor = cache.tensor();
  if (tensor.rank != 3 && (tensor.rank != 4 || tensor.shape[2] != 1)) {
    fail(ErrorKind::value, cache.name(), " has shape ", cache.shape(),
         ", but must be [pages, page_size, 1, last] or [pages, page_size, last]");
  }
  const LatentFormat format = format_of(Argument(cache.name(), tensor, kCacheTypes));
  const PackedLayout layout = layout_of(format);
  cache.require_adjacent_channels();
  const CacheShape shape = cache_shape(cache);
  const int element = size_of(tensor.dtype);
  LatentCache result{
      .data = static_cast<std::byte*>(tensor.data),
      .format = format,
      .dtype = tensor.dtype,
      .channels = is_packed(format) ? layout.channels() : cache.count(-1, "channels"),
      .pages = shape.pages,
      .page_slots = shape.page_slots,
      .page_stride = cache.stride(0) * element,
      .row_stride = cache.stride(1) * element,
      .scales_offset = layout.codes};
  result.scales_stride = result.row_stride;
  if (layout.scales_last) {
    if (tensor.shape[1] > 1 && result.row_stride != layout.bytes) {
      fail(ErrorKind::value, cache.name(), " has strides ", cache.strides(), ", but with rows of ",
           layout.bytes, " bytes each page must be contiguous");
    }
    result.row_stride = layout.bytes - layout.scale_bytes;
    result.scales_offset = result.row_stride * shape.page_slots.value();
    result.scales_stride = layout.scale_bytes;
  }
  require_alignment(cache, result, backend);
  if (scale == nullptr) return result;

  if (format != LatentFormat::e4m3) {
    fail(ErrorKind::value, scale_name, " is given, but only a plain e4m3 cache takes one");
  }
  const Argument number = outputs.input({scale_name}, *scale, kFloat32Only);
  if (!std::ranges::all_of(number.shape().values, [](std::int64_t size) { return size == 1; })) {
    fail(ErrorKind::value, scale_name, " has shape ", number.shape(),
         ", but must be one number for the whole cache");
  }
  result.scale = static_cast<const float*>(scale->data);
  return result;
}

LatentKeys latent_keys(const Latents& latents, const LatentNames& names, const QueryRows& rows,
                       const Argument& queries, Backend backend, const Outputs& outputs) {
  if (rows.prefix_lens) fail(ErrorKind::value, "prefix_lens is given, but Latents take none");
  const Argument cache = outputs.input({names.cache}, latents.cache, kCacheTypes);
  LatentKeys keys{
      .cache = latent_cache(cache, names.scale, pointer_to(latents.scale), backend, outputs),
      .lists = lists_of(latents, names, queries.count(0, "tokens"), outputs)};
  const auto [left, right] = latents.window;
  if (left < -1 || right < -1) {
    fail(ErrorKind::value, names.window, " is (", left, ", ", right,
         "), but each side must be 0 or more, or -1 to leave it open");
  }
  if (latents.ratio < 1 || latents.ratio >= kMaxTokens) {
    fail(ErrorKind::value, names.ratio, " is ", latents.ratio, ", but must be from 1 to ",
         kMaxTokens - 1);
  }
  if (latents.block_table.has_value() != latents.seq_lens.has_value()) {
    fail(ErrorKind::value, latents.seq_lens ? names.block_table : names.seq_lens,
         " is absent, but a block_table and seq_lens go together");
  }
  if (!latents.block_table) {
    if (!latents.tokens) {
      fail(ErrorKind::value, names.block_table, " and ", names.tokens,
           " are both absent, but one of them must say which rows a token sees");
    }
    if (left >= 0 || right >= 0 || latents.ratio != 1) {
      fail(ErrorKind::value, latents.ratio != 1 ? names.ratio : names.window,
           " is given, but without a block_table the rows have no positions");
    }
    keys.batch = batch_without_table(rows, queries, outputs);
    return keys;
  }
  keys.batch = batch_of(rows, *latents.block_table, *latents.seq_lens, queries, cache, outputs);
  keys.ratio = Divisor(static_cast<int>(latents.ratio));
  keys.most_tokens = static_cast<int>(std::min<std::int64_t>(
      (keys.batch.most_keys() + std::int64_t{1}) * latents.ratio - 1, kMaxTokens));
  if (left >= 0) keys.window_left = static_cast<int>(std::min<std::int64_t>(left, kMaxTokens));
  return keys;
}

void check_index_values(const LatentKeys& keys, const Latents& latents, const LatentNames& names,
                        const IndexReader& reader, bool skips_bad_entries) {
  const PagedBatch& batch = keys.batch;
  const HostIndices offsets = reader.vector("cu_seqlens_q", batch.cu_seqlens_q, batch.requests + 1);
  const HostIndices lengths = reader.vector(names.seq_lens, batch.seq_lens, batch.requests);
  const HostIndices counts = reader.vector(names.counts, keys.lists.counts, batch.tokens);
  std::optional<HostTable> table, entries;
  LatentKeys host = keys;
  host.batch.cu_seqlens_q = offsets.view();
  host.batch.seq_lens = lengths.view();
  host.lists.counts = counts.view();
  if (latents.block_table) {
    host.batch.table = table.emplace(reader.table(names.block_table, *latents.block_table))
                           .view(batch.table.stride);
  }
  if (latents.tokens) {
    host.lists.entries = entries.emplace(reader.table(names.tokens, *latents.tokens))
                             .view(keys.lists.entries.stride);
  }
  offsets.require_offsets(batch.tokens);
  for (int index = 0; index < batch.requests; ++index) {
    const TokenRange rows = host.query_rows(index);
    if (rows.count == 0) continue;
    Request request{};
    if (table) {
      lengths.require_within(index, keys.most_tokens, "as block_table has no more columns");
      request = host.request(index);
    }
    if (!entries) {
      require_pages(
          host.batch, names.block_table, index,
          {host.visible_rows(request, 0).begin, host.visible_rows(request, rows.count - 1).end});
      continue;
    }
    for (int row = 0; row < rows.count; ++row) {
      const Span visible = table ? host.visible_rows(request, row) : Span{};
      if (table && visible.size() <= 0) continue;  // a padded request's lists may be stale
      if (keys.lists.counts.present() && !skips_bad_entries) {
        counts.require_within(rows.first + row, keys.lists.length, "the length of a list");
      }
      check_list(host, names, index, rows.first + row, visible, skips_bad_entries);
    }
  }
}

}  // namespace foveal::api
