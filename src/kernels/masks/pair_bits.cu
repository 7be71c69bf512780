#include "kernels/masks/pair_bits.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/row_grid.cuh"
#include "kernels/common/scratch.h"
#include "kernels/common/sums.h"
#include "kernels/masks/bit_range.cuh"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

constexpr int kWordBits = 32;
constexpr int kWarpTasks = 128;  // of a typical row of blocks

struct DigestParams {
  AttentionProblem problem;
  bool owns_keys;
  PairBits bits;
  int end_cell;
  int parts;       // warps for each of the grid's rows
  RowsShape grid;  // its heads are (head, part)
  int entry_lanes;
};

FOVEAL_DEVICE bool is_shown(const std::uint8_t* element) { return *element != 0; }

template <class T>
FOVEAL_DEVICE bool is_shown(const T* bias) {
  return arch::to_float(*bias) != -kInfinity;
}

// A warp takes 32 cells, which are tokens, and one word. Its lanes read neighbouring keys.
FOVEAL_KERNEL(kRowGridThreads, 1)
void digest_mask_kernel(const FOVEAL_GRID_CONSTANT DigestParams params) {
  const AttentionProblem& problem = params.problem;
  const ElementMask& mask = problem.mask;
  const GridRow place(params.grid);
  if (place.batch >= params.grid.batch) return;
  const int lane = tile::lane_index();
  const int head = place.head / params.parts;
  const int word_idx = place.head % params.parts;
  const int first_cell = params.bits.first_cell + place.token * kWordBits;
  const int first_query = params.owns_keys ? word_idx * kWordBits : first_cell;
  const int key = (params.owns_keys ? first_cell : word_idx * kWordBits) + lane;

  // Tokens past the end repeat the last; nothing reads their bits.
  const auto read_queries = [&](const auto* elements) {
    elements += mask.strides.offset(place.batch, 0, head) +
                std::min(key, problem.kv_tokens - 1) * mask.key_stride;
    std::uint32_t shown = 0;
#pragma unroll 16
    for (int i = 0; i < kWordBits; ++i) {
      const int query = std::min(first_query + i, problem.q_tokens - 1);
      if (is_shown(elements + query * mask.strides.token)) shown |= 1U << i;
    }
    return shown;
  };
  const std::uint32_t queries = mask.dtype == DType::boolean
                                    ? read_queries(static_cast<const std::uint8_t*>(mask.data))
                                    : tile::with_elements(mask.data, mask.dtype, read_queries);
  std::uint32_t word = queries;
  for (int i = 0; i < (params.owns_keys ? 0 : kWordBits); ++i) {
    const std::uint32_t keys = arch::ballot((queries >> i & 1) != 0);
    if (i == lane) word = keys;
  }
  if (first_cell + lane < params.end_cell) {
    params.bits.of_cell(place.batch, first_cell + lane, head)[word_idx] = word;
  }
}

// Shows a cell the `tokens` among those for which `bits_of(first token of a word)` has bits.
template <class Bits>
FOVEAL_DEVICE void show(std::uint32_t* words, TokenRange tokens, const Bits& bits_of) {
  const int end = tokens.first + tokens.count;
#pragma unroll 1
  for (int first = tokens.first & -kWordBits; first < end; first += kWordBits) {
    const std::uint32_t bits = bits_between(tokens.first - first, end - first) & bits_of(first);
    if (bits != 0) arch::atomic_or(words + first / kWordBits, bits);
  }
}

struct Block {
  int batch;
  int head;
  TokenRange owned;
  TokenRange streamed;
};

// Cells are tokens, which the entry's lanes share out. A null `mask` shows the whole block.
FOVEAL_DEVICE void show_inner(const DigestParams& params, const Block& block,
                              const std::uint8_t* mask, int entry_lane) {
  const Strides& strides = params.problem.blocks.inner_strides;
  const std::int64_t owned_stride = params.owns_keys ? strides.head : strides.token;
  const std::int64_t streamed_stride = params.owns_keys ? strides.token : strides.head;
  const int end = std::min(block.owned.first + block.owned.count, params.end_cell);
  for (int cell = std::max(block.owned.first, params.bits.first_cell) + entry_lane; cell < end;
       cell += params.entry_lanes) {
    show(params.bits.of_cell(block.batch, cell, block.head), block.streamed, [&](int first) {
      if (mask == nullptr) return ~0U;
      const std::uint8_t* const inner = mask + (cell - block.owned.first) * owned_stride;
      const int shift = first - block.streamed.first;
      std::uint32_t bits = 0;
      for (int i = std::max(-shift, 0); i < kWordBits && shift + i < block.streamed.count; ++i) {
        if (inner[(shift + i) * streamed_stride] != 0) bits |= 1U << i;
      }
      return bits;
    });
  }
}

// `parts` warps take a row of blocks. Repeated entries set the same bits again.
FOVEAL_KERNEL(kRowGridThreads, 1)
void digest_pattern_kernel(const FOVEAL_GRID_CONSTANT DigestParams params) {
  const AttentionProblem& problem = params.problem;
  const BlockPattern& pattern = problem.blocks;
  const GridRow place(params.grid);
  if (place.batch >= params.grid.batch) return;
  const int head = place.head / params.parts;
  const int thread = place.head % params.parts * tile::kWarpThreads + tile::lane_index();
  const int stride = params.parts * tile::kWarpThreads / params.entry_lanes;
  const int first_token = params.bits.first_cell * params.bits.cell_tokens.value();
  const int row = place.token + (params.owns_keys ? 0 : first_token / pattern.block_rows);
  const int first_query = row * pattern.block_rows;
  const TokenRange queries{first_query,
                           std::min(pattern.block_rows, problem.q_tokens - first_query)};
  const BlockRow list = pattern.row(place.batch, row, head);

  for (std::int64_t entry = thread / params.entry_lanes; entry < list.entries; entry += stride) {
    const int column = pattern.column(list, static_cast<int>(entry));
    if (column < 0) continue;
    const TokenRange keys = pattern.keys_of(column, problem.kv_tokens);
    const Block block{place.batch, head, params.owns_keys ? keys : queries,
                      params.owns_keys ? queries : keys};
    const int cell = params.owns_keys ? column : row;
    if (pattern.inner != nullptr) {
      show_inner(params, block, pattern.inner_of(list, static_cast<int>(entry)),
                 thread % params.entry_lanes);
    } else if (keys.count > 0 && cell >= params.bits.first_cell && cell < params.end_cell) {
      show(params.bits.of_cell(place.batch, cell, head), block.streamed,
           [](int /*first*/) { return ~0U; });
    }
  }
}

// Completes `params`.
void digest_pattern(DigestParams params, TokenRange tokens, void* stream) {
  const BlockPattern& pattern = params.problem.blocks;
  const int rows = params.owns_keys ? pattern.rows
                                    : (tokens.first + tokens.count - 1) / pattern.block_rows + 1 -
                                          tokens.first / pattern.block_rows;
  if (pattern.inner != nullptr) {
    const int cells = params.owns_keys ? pattern.block_keys : pattern.block_rows;
    params.entry_lanes = static_cast<int>(std::bit_floor<unsigned>(std::min(cells, kWordBits)));
  }
  const std::int64_t entries = pattern.list_length / (pattern.indptr.present() ? pattern.rows : 1);
  params.parts = static_cast<int>(entries * params.entry_lanes / kWarpTasks + 1);
  params.grid = {params.grid.batch, rows, params.grid.heads * params.parts};
  arch::launch<digest_pattern_kernel>(row_grid(params.grid), stream, params);
}

int cell_tokens_of(const AttentionProblem& problem, bool owns_keys) {
  const BlockPattern& pattern = problem.blocks;
  if (pattern.inner != nullptr) return 1;
  if (pattern.present()) return owns_keys ? pattern.block_keys : pattern.block_rows;
  return (owns_keys ? problem.mask.key_stride : problem.mask.strides.token) == 0 ? kMaxTokens : 1;
}

}  // namespace

PairDigest::PairDigest(const AttentionProblem& problem, bool owns_keys, const Context& context)
    : problem_(problem), owns_keys_(owns_keys) {
  const int tokens = owns_keys ? problem.kv_tokens : problem.q_tokens;
  const int cell_tokens = cell_tokens_of(problem, owns_keys);
  const int cells = ceil_div(tokens, cell_tokens);
  const bool by_batch = problem.blocks.varies_by_batch() || problem.mask.strides.batch != 0;
  const bool by_head = problem.blocks.varies_by_head() || problem.mask.strides.head != 0;
  shape_ = {by_batch ? problem.batch : 1, cells, by_head ? problem.heads : 1,
            ceil_div(owns_keys ? problem.q_tokens : problem.kv_tokens, kWordBits)};

  const int tiles = ceil_div(tokens, kTileTokens);
  const std::int64_t bands = ceil_div(4 * shape_.rows() * shape_.width, spare_bytes(problem));
  band_tiles_ = static_cast<int>(ceil_div<std::int64_t>(tiles, bands));
  // A band may start inside a cell.
  shape_.tokens = std::min((band_tiles_ * kTileTokens - 1) / cell_tokens + 2, cells);
  bits_ = {scratch<std::uint32_t>(context, round_up<std::int64_t>(shape_.rows() * shape_.width, 4)),
           used_strides(shape_.contiguous_strides(), shape_), Divisor(cell_tokens)};
}

PairBits PairDigest::find_bits(TokenRange tiles, void* stream) const {
  const int first = tiles.first * kTileTokens;
  const int end = std::min(first + tiles.count * kTileTokens,
                           owns_keys_ ? problem_.kv_tokens : problem_.q_tokens);
  DigestParams params{.problem = problem_,
                      .owns_keys = owns_keys_,
                      .bits = bits_,
                      .end_cell = (end - 1) / bits_.cell_tokens + 1,
                      .parts = shape_.width,
                      .grid = shape_,
                      .entry_lanes = 1};
  params.bits.first_cell = first / bits_.cell_tokens;
  if (problem_.blocks.present()) {
    clear(bits_.words, ceil_div<std::int64_t>(shape_.rows() * shape_.width, 4), stream);
    digest_pattern(params, {first, end - first}, stream);
  } else {
    params.grid = {shape_.batch, ceil_div(params.end_cell - params.bits.first_cell, kWordBits),
                   shape_.heads * shape_.width};
    arch::launch<digest_mask_kernel>(row_grid(params.grid), stream, params);
  }
  return params.bits;
}

}  // namespace foveal::gpu
