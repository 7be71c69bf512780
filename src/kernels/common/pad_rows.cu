// A warp copies one row, in the widest words that every row's ends allow.
#include "kernels/common/pad_rows.h"

#include <bit>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/common/alignment.h"
#include "kernels/common/row_grid.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

struct CopyParams {
  Rows source;
  Rows target;
  RowsShape shape;
  int target_width;
  int word_bytes;
};

template <class Word>
FOVEAL_DEVICE void copy_words(const CopyParams& params, const GridRow& row) {
  constexpr int kWordBytes = sizeof(Word);
  const int bytes = size_of(params.source.dtype);
  const auto words_of = [&](const Rows& rows) {
    return reinterpret_cast<Word*>(static_cast<char*>(rows.data) +
                                   row.offset(rows.strides) * bytes);
  };
  const Word* const source = words_of(params.source);
  Word* const target = words_of(params.target);
  const int source_words = params.shape.width * bytes / kWordBytes;
  const int target_words = params.target_width * bytes / kWordBytes;
  for (int word = tile::lane_index(); word < target_words; word += tile::kWarpThreads) {
    target[word] = word < source_words ? source[word] : Word{0};
  }
}

FOVEAL_KERNEL(kRowGridThreads, 1) void copy_rows_kernel(const CopyParams params) {
  const GridRow row(params.shape);
  if (row.batch >= params.shape.batch) return;
  if (params.word_bytes == 8) return copy_words<std::uint64_t>(params, row);
  if (params.word_bytes == 4) return copy_words<std::uint32_t>(params, row);
  if (params.word_bytes == 2) return copy_words<std::uint16_t>(params, row);
  copy_words<std::uint8_t>(params, row);
}

// Its lowest bit is the alignment that the start and the end of every row have.
std::uintptr_t address_bits(const Rows& rows, const RowsShape& shape, int width) {
  const Strides strides = used_strides(rows.strides, shape);
  const std::int64_t elements = strides.batch | strides.token | strides.head | width;
  return reinterpret_cast<std::uintptr_t>(rows.data) |
         static_cast<std::uintptr_t>(elements * size_of(rows.dtype));
}

}  // namespace

void pad_rows(const Rows& source, const Rows& target, const RowsShape& shape, int target_width,
              const Context& context) {
  const std::uintptr_t bits = address_bits(source, shape, shape.width) |
                              address_bits(target, shape, target_width) | sizeof(std::uint64_t);
  const CopyParams params{source, target, shape, target_width, 1 << std::countr_zero(bits)};
  arch::launch<copy_rows_kernel>(row_grid(shape), context.stream, params);
}

}  // namespace foveal::gpu
