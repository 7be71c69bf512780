#include "api/block_mask.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "core/arithmetic.h"
#include "core/fail.h"

namespace foveal::api {
namespace {

constexpr std::array kBooleanOnly{DType::boolean};

// A block that covers the whole sequence acts the same at any size. This one keeps sums of
// positions within an int, and is still a multiple of the kernels' tiles.
int effective_block(std::int64_t block, int tokens) {
  constexpr int kLargestTile = 256;
  return static_cast<int>(
      std::min<std::int64_t>(block, round_up(std::max(tokens, 1), kLargestTile)));
}

void require_one_form(const BlockMask& mask) {
  if (mask.keep.has_value() == mask.indices.has_value()) {
    fail(ErrorKind::value, "the block mask has ", mask.keep ? "both keep and" : "neither keep nor",
         " indices, but must have one of them");
  }
  if (mask.indptr && mask.keep) {
    fail(ErrorKind::value, "indptr is given with keep, but goes only with indices");
  }
  if (mask.counts && (mask.keep || mask.indptr)) {
    fail(ErrorKind::value, "counts is given with ", mask.keep ? "keep" : "indptr",
         ", but goes only with lists of indices");
  }
  if (mask.inner && !mask.indptr && !mask.inner_indices) {
    fail(
        ErrorKind::value,
        "inner is given without indptr or inner_indices, but needs one of them to find its blocks");
  }
  if (mask.inner_indices && (!mask.inner || mask.keep || mask.indptr)) {
    fail(ErrorKind::value, "inner_indices is given, but goes only with inner and lists of indices");
  }
}

BlockPattern empty_pattern(const BlockMask& mask, const AttentionProblem& problem) {
  if (mask.block_rows < 1 || mask.block_keys < 1) {
    fail(ErrorKind::value, "block is (", mask.block_rows, ", ", mask.block_keys,
         "), but each side must be 1 or more");
  }
  const std::array<std::int64_t, 2> lengths{problem.q_tokens, problem.kv_tokens};
  if (mask.shape && *mask.shape != lengths) {
    fail(ErrorKind::value, "the block mask's shape is ", Axes{*mask.shape},
         ", but must be the call's [Lq, Lk] = ", Axes{lengths});
  }
  BlockPattern pattern{.block_rows = effective_block(mask.block_rows, problem.q_tokens),
                       .block_keys = effective_block(mask.block_keys, problem.kv_tokens)};
  pattern.rows = ceil_div(problem.q_tokens, pattern.block_rows);
  pattern.columns = ceil_div(problem.kv_tokens, pattern.block_keys);
  if (mask.kv_blocks && *mask.kv_blocks != pattern.columns) {
    fail(ErrorKind::value, "kv_blocks is ", *mask.kv_blocks, ", but must be ", pattern.columns,
         ": k has ", problem.kv_tokens, " tokens, in blocks of ", mask.block_keys);
  }
  return pattern;
}

// Of a tensor that starts with [B or 1, H or 1, rows].
Strides row_strides(const Argument& argument, int rows, const AttentionProblem& problem) {
  const Tensor& tensor = argument.tensor();
  const auto broadcasts = [&](int axis, int full) {
    return tensor.shape[axis] == 1 || tensor.shape[axis] == full;
  };
  if (!broadcasts(0, problem.batch) || !broadcasts(1, problem.heads) || tensor.shape[2] != rows) {
    fail(ErrorKind::value, argument.name(), " has shape ", argument.shape(),
         ", but must start with [", problem.batch, " or 1, ", problem.heads, " or 1, ", rows,
         "]: batch entries, query heads, and rows of blocks over ", problem.q_tokens, " queries");
  }
  return {.batch = argument.stride(0), .token = argument.stride(2), .head = argument.stride(1)};
}

const std::uint8_t* booleans(const Argument& argument) {
  return argument.empty() ? nullptr : static_cast<const std::uint8_t*>(argument.tensor().data);
}

void set_map(BlockPattern& pattern, const Argument& keep, const AttentionProblem& problem) {
  keep.require_rank(4, "[B or 1, H or 1, rows, columns]");
  pattern.strides = row_strides(keep, pattern.rows, problem);
  if (keep.tensor().shape[3] != pattern.columns) {
    fail(ErrorKind::value, "keep has shape ", keep.shape(), ", but must end with ", pattern.columns,
         ": the columns of blocks over ", problem.kv_tokens, " keys");
  }
  pattern.keep = booleans(keep);
  pattern.keep_stride = keep.tensor().strides[3];
  pattern.list_length = pattern.columns;
}

void set_counts(BlockPattern& pattern, const Argument& counts, const AttentionProblem& problem) {
  counts.require_rank(3, "[B or 1, H or 1, rows]");
  pattern.count_strides = row_strides(counts, pattern.rows, problem);
  pattern.counts = counts.index_vector();
  pattern.counts.stride = 1;
}

void set_bsr(BlockPattern& pattern, const Argument& indptr, const Argument& indices) {
  indptr.require_shape({pattern.rows + 1}, "an offset for each row of blocks, and one more");
  indices.require_rank(1, "[blocks], since indptr is given");
  pattern.indptr = indptr.index_vector();
  pattern.indices = indices.index_vector();
  pattern.list_length = indices.count(0, "blocks");
}

void set_inner_indices(BlockPattern& pattern, const Argument& indices,
                       const AttentionProblem& problem) {
  indices.require_rank(4, "[B or 1, H or 1, rows of blocks, as indices]");
  pattern.inner_index_strides = row_strides(indices, pattern.rows, problem);
  if (indices.tensor().shape[3] != pattern.list_length) {
    fail(ErrorKind::value, "inner_indices has shape ", indices.shape(), ", but must end with ",
         pattern.list_length, ", as indices does");
  }
  pattern.inner_indices = indices.index_vector();
  pattern.inner_indices.stride = indices.tensor().strides[3];
}

void set_inner(BlockPattern& pattern, const BlockMask& mask, const Argument& inner) {
  if (mask.indptr) {
    pattern.inner_count = pattern.list_length;
  } else {
    inner.require_rank(3, "[masks, rows, keys]");
    pattern.inner_count = inner.count(0, "masks");
  }
  inner.require_shape({pattern.inner_count, mask.block_rows, mask.block_keys},
                      mask.indptr ? "a mask of the block's size for each entry of indices"
                                  : "masks of the block's size");
  const auto& strides = inner.tensor().strides;
  pattern.inner = booleans(inner);
  pattern.inner_strides = {.batch = strides[0], .token = strides[1], .head = strides[2]};
}

void check_bsr_values(const BlockPattern& pattern, const IndexReader& reader) {
  const HostIndices offsets = reader.vector("indptr", pattern.indptr, pattern.rows + 1);
  offsets.require_offsets(pattern.list_length, "the length of indices");
  const HostIndices indices = reader.vector("indices", pattern.indices, pattern.list_length);
  for (auto entry = static_cast<int>(offsets[0]); entry < offsets[pattern.rows]; ++entry) {
    if (indices[entry] < pattern.columns) continue;
    fail(ErrorKind::value, "indices[", entry, "] is ", indices[entry], ", but must be below ",
         pattern.columns, ", the number of key blocks");
  }
}

struct Limit {
  int count;
  const char* meaning;
};

// Every entry that `counts` leaves in a row must be below the limit.
void check_lists(const char* name, const Tensor& indices, const Strides& strides, Limit limit,
                 const Tensor* counts, const BlockPattern& pattern, const IndexReader& reader) {
  const HostTable lists = reader.table(name, indices);
  std::optional<HostTable> lengths;
  if (counts != nullptr) lengths.emplace(reader.table("counts", *counts));

  const auto check_row = [&](std::int64_t batch, std::int64_t head, std::int64_t row) {
    const std::int64_t length =
        lengths ? (*lengths)[pattern.count_strides.offset(batch, row, head)] : pattern.list_length;
    if (length < 0 || length > pattern.list_length) {
      fail(ErrorKind::value, "counts", Axes{std::array{batch, head, row}}, " is ", length,
           ", but must be from 0 to ", pattern.list_length, ", the length of a row of ", name);
    }
    const std::int64_t first = strides.offset(batch, row, head);
    for (std::int64_t entry = 0; entry < length; ++entry) {
      const std::int64_t index = lists[first + entry * indices.strides[3]];
      if (index < limit.count) continue;
      fail(ErrorKind::value, name, Axes{std::array{batch, head, row, entry}}, " is ", index,
           ", but must be below ", limit.count, ", ", limit.meaning);
    }
  };
  const auto extent = [&](int axis) {
    const bool counts_decide = counts != nullptr && indices.shape[axis] == 1;
    return counts_decide ? counts->shape[axis] : indices.shape[axis];
  };
  for (std::int64_t batch = 0; batch < extent(0); ++batch) {
    for (std::int64_t head = 0; head < extent(1); ++head) {
      for (std::int64_t row = 0; row < pattern.rows; ++row) check_row(batch, head, row);
    }
  }
}

}  // namespace

void set_lists(BlockPattern& pattern, const Argument& indices, const AttentionProblem& problem) {
  indices.require_rank(4, "[B or 1, H or 1, rows of blocks, any]");
  pattern.strides = row_strides(indices, pattern.rows, problem);
  pattern.indices = indices.index_vector();
  pattern.indices.stride = indices.tensor().strides[3];
  pattern.list_length = indices.count(3, "entries in a row");
}

BlockPattern pattern_of(const BlockMask& mask, const AttentionProblem& problem,
                        const Outputs& outputs) {
  require_one_form(mask);
  BlockPattern pattern = empty_pattern(mask, problem);
  if (mask.keep) set_map(pattern, outputs.input({"keep"}, *mask.keep, kBooleanOnly), problem);
  if (mask.indices) {
    const Argument indices = outputs.input({"indices"}, *mask.indices, kIndexTypes);
    if (mask.indptr) {
      set_bsr(pattern, outputs.input({"indptr"}, *mask.indptr, kIndexTypes), indices);
    } else {
      set_lists(pattern, indices, problem);
    }
  }
  if (mask.counts) {
    set_counts(pattern, outputs.input({"counts"}, *mask.counts, kIndexTypes), problem);
  }
  if (mask.inner_indices) {
    set_inner_indices(pattern, outputs.input({"inner_indices"}, *mask.inner_indices, kIndexTypes),
                      problem);
  }
  if (mask.inner) set_inner(pattern, mask, outputs.input({"inner"}, *mask.inner, kBooleanOnly));
  if (mask.kv_block_sizes) {
    const Argument sizes = outputs.input({"kv_block_sizes"}, *mask.kv_block_sizes, kIndexTypes);
    sizes.require_shape({pattern.columns}, "one size for each column of blocks");
    pattern.key_sizes = sizes.index_vector();
    pattern.most_key_size = mask.block_keys;
  }
  return pattern;
}

void check_list_values(const char* name, const Tensor& indices, const Tensor* counts,
                       const BlockPattern& pattern, const IndexReader& reader) {
  check_lists(name, indices, pattern.strides, {pattern.columns, "the number of key blocks"}, counts,
              pattern, reader);
}

void check_block_values(const BlockMask& mask, const BlockPattern& pattern,
                        const IndexReader& reader) {
  if (mask.indptr) {
    check_bsr_values(pattern, reader);
  } else if (mask.indices) {
    check_list_values("indices", *mask.indices, pointer_to(mask.counts), pattern, reader);
  }
  if (mask.inner_indices) {
    check_lists("inner_indices", *mask.inner_indices, pattern.inner_index_strides,
                {pattern.inner_count, "the number of inner masks"}, pointer_to(mask.counts),
                pattern, reader);
  }
  reader.vector("kv_block_sizes", pattern.key_sizes, pattern.columns)
      .require_sizes(pattern.most_key_size, "the keys in a block");
}

}  // namespace foveal::api
