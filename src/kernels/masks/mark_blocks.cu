// A block takes a stretch of keys in one row of `visible`. It goes through the row's entries, in
// any order, and sets their keys' bits in shared memory.
#include "kernels/masks/mark_blocks.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "arch/launch.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/block_pattern.h"
#include "kernels/masks/tile_findings.cuh"
#include "tile/key_bits.h"
#include "tile/masks.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

using tile::kSpanKeys;
using tile::kSpanWords;

constexpr int kMostStretchWords = 8192;
constexpr int kFewestThreads = 64;
constexpr int kMostThreads = 256;
constexpr int kLoadsInFlight = 8;

struct MarkParams {
  BlockDigest::Params digest;
  Divisor stretches;
  Divisor rows;
  int stretch_words;
  int threads;
  int entry_lanes_log2;  // so many neighbouring lanes share an entry
};

// Keys from `begin`, a multiple of kSpanKeys, up to `end`.
struct Stretch {
  std::uint32_t* words;
  int begin;
  int end;

  // The key is in the stretch.
  FOVEAL_DEVICE void mark(int key) const {
    const auto place = static_cast<unsigned>(key - begin);
    arch::atomic_or(words + (place / kSpanKeys * kSpanWords + place % kSpanWords),
                    1U << place / kSpanWords % 32);
  }

  // Marks those of `keys` that equal keys.first + phase, modulo 8.
  FOVEAL_DEVICE void mark_every_eighth(TokenRange keys, int phase) const {
    const int first = std::max(keys.first, begin) - begin;
    const int last = std::min(keys.first + keys.count, end) - begin - 1;
    const int word = (keys.first + phase) & (kSpanWords - 1);
#pragma unroll 1
    for (int span = first / kSpanKeys; span * kSpanKeys <= last; ++span) {
      const int word_key = span * kSpanKeys + word;
      arch::atomic_or(
          words + (span * kSpanWords + word),
          tile::every_eighth_from(word_key, first) & ~tile::every_eighth_from(word_key, last + 1));
    }
  }
};

// Calls `mark(entry, column)` for every `stride`-th entry from `first` that names one of `columns`.
// `list` is a map's row, or a list of indices.
template <class Element, class Mark>
FOVEAL_DEVICE void for_each_entry(const Element* list, std::int64_t list_stride, int entries,
                                  TokenRange columns, int first, int stride, const Mark& mark) {
  constexpr bool kIsMap = sizeof(Element) == 1;
  using Unsigned = std::conditional_t<sizeof(Element) == 8, std::uint64_t, std::uint32_t>;
  const Element* next = list + first * list_stride;
#pragma unroll 1
  for (int left = entries - first; left > 0; left -= kLoadsInFlight * stride) {
    Element loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, next += stride * list_stride)
      loaded[i] = i * stride < left ? *next : static_cast<Element>(kIsMap ? 0 : -1);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int entry = entries - left + i * stride;
      const auto column = static_cast<Unsigned>(kIsMap ? (loaded[i] != 0 ? entry : -1) : loaded[i]);
      if (column - static_cast<Unsigned>(columns.first) < static_cast<Unsigned>(columns.count))
        mark(entry, static_cast<int>(column));
    }
  }
}

// What an entry stands for.
enum class Entry : std::uint8_t { kOneKey, kRunOfKeys, kInnerMask };

// `row` is a token if there is an inner mask, and otherwise a row of blocks.
template <Entry Kind>
FOVEAL_DEVICE void mark_row(const MarkParams& params, const Stretch& stretch, int batch, int row,
                            int head) {
  const BlockPattern& pattern = params.digest.problem.blocks;
  const int block_row_idx = Kind == Entry::kInnerMask ? row / pattern.block_rows : row;
  const BlockRow block_row = pattern.row(batch, block_row_idx, head);
  const int entry_lanes = 1 << params.entry_lanes_log2;
  const int entry_lane = arch::thread_index() & (entry_lanes - 1);
  const int first_key = std::max(stretch.begin, 0);
  const TokenRange columns = Kind == Entry::kOneKey ? TokenRange{first_key, stretch.end - first_key}
                                                    : TokenRange{0, pattern.columns};

  const auto mark = [&](int entry, int column) {
    if constexpr (Kind == Entry::kOneKey) {
      stretch.mark(column);
    } else if constexpr (Kind == Entry::kRunOfKeys) {
      stretch.mark_every_eighth(pattern.keys_of(column, stretch.end), entry_lane);
    } else {
      const TokenRange keys = pattern.keys_of(column, stretch.end);
      const std::uint8_t* inner = pattern.inner_of(block_row, entry);
      if (inner == nullptr) {
        if (entry_lane < kSpanWords) stretch.mark_every_eighth(keys, entry_lane);
        return;
      }
      inner += (row - block_row_idx * pattern.block_rows) * pattern.inner_strides.token;
#pragma unroll 1
      for (int key = std::max(first_key - keys.first, 0) + entry_lane; key < keys.count;
           key += entry_lanes) {
        if (inner[key * pattern.inner_strides.head] != 0) stretch.mark(keys.first + key);
      }
    }
  };
  const auto scan = [&](const auto* list, std::int64_t stride) {
    // A BSR row's offset counts entries.
    list += pattern.indptr.present() ? block_row.offset * stride : block_row.offset;
    for_each_entry(list, stride, block_row.entries, columns,
                   arch::thread_index() >> params.entry_lanes_log2,
                   params.threads >> params.entry_lanes_log2, mark);
  };
  if (pattern.keep != nullptr) {
    scan(pattern.keep, pattern.keep_stride);
  } else if (pattern.indices.narrow != nullptr) {
    scan(pattern.indices.narrow, pattern.indices.stride);
  } else if (pattern.indices.wide != nullptr) {
    scan(pattern.indices.wide, pattern.indices.stride);
  }
}

template <Entry Kind>
FOVEAL_KERNEL(kMostThreads, Kind == Entry::kOneKey ? 8 : 4)
void mark_blocks_kernel(const FOVEAL_GRID_CONSTANT MarkParams params) {
  const BlockDigest::Params& digest = params.digest;
  const AttentionProblem& problem = digest.problem;
  arch::allow_next_kernel();
  const int row_idx = arch::block_index() / params.stretches;
  const int head = row_idx % digest.heads;
  const int row = digest.rows.first + row_idx / digest.heads % params.rows;
  const int batch = row_idx / digest.heads / params.rows;
  const int first_word = arch::block_index() % params.stretches * params.stretch_words;
  const int chunks = std::min(params.stretch_words, digest.row_words - first_word) / 4;
  const auto for_each_chunk = [&](const auto& action) {
#pragma unroll 1
    for (int chunk = arch::thread_index(); chunk < chunks; chunk += params.threads) action(chunk);
  };

  arch::Bytes16* const bits = &arch::shared_storage<arch::Bytes16>();
  for_each_chunk([&](int chunk) { bits[chunk] = {}; });
  const int keys = problem.kv_lens.present() ? problem.kv_lens.clamped(batch, 0, problem.kv_tokens)
                                             : problem.kv_tokens;
  const int begin = (first_word / kSpanWords - 1) * kSpanKeys;
  const Stretch stretch{reinterpret_cast<std::uint32_t*>(bits), begin,
                        std::clamp(keys, begin, begin + 4 * 32 * chunks)};
  arch::sync_block();
  mark_row<Kind>(params, stretch, batch, row, head);
  arch::sync_block();

  std::uint32_t* const visible = digest.summary.visible.row(batch, row, head) + first_word;
  for_each_chunk([&](int chunk) { arch::store_global(visible + 4 * chunk, bits[chunk]); });
  if (row == 0 && digest.tiles.first == 0 && head < digest.head_tiles.value()) {
    std::uint32_t* const real = digest.summary.real.row(batch, 0, head) + first_word;
    for_each_chunk([&](int chunk) {
      arch::store_global(real + 4 * chunk, keys_past_end(problem, first_word + 4 * chunk));
    });
  }
  if (arch::block_index() == 0 && arch::thread_index() == 0) *digest.counter = 0;
}

}  // namespace

void mark_blocks(const BlockDigest::Params& digest, void* stream) {
  const BlockPattern& pattern = digest.problem.blocks;
  const int stretches = ceil_div(digest.row_words, kMostStretchWords);
  const int stretch_words = std::min(digest.row_words, kMostStretchWords);
  const int most_lanes = pattern.inner != nullptr ? tile::kWarpThreads : kSpanWords;
  const auto entry_lanes = std::bit_ceil<unsigned>(std::min(pattern.block_keys, most_lanes));

  // A typical row then takes two rounds of loads.
  const std::int64_t entries = pattern.list_length / (pattern.indptr.present() ? pattern.rows : 1);
  const std::int64_t tasks = std::max<std::int64_t>(entries * entry_lanes, stretch_words);
  const auto threads = static_cast<int>(std::bit_floor<std::uint64_t>(std::clamp<std::int64_t>(
      tasks / (2 * std::int64_t{kLoadsInFlight}), kFewestThreads, kMostThreads)));

  const MarkParams params{
      digest,  Divisor(stretches),           Divisor(digest.rows.count), stretch_words,
      threads, std::countr_zero(entry_lanes)};
  const arch::LaunchShape shape{
      .blocks = digest.batches * digest.rows.count * digest.heads.value() * stretches,
      .threads = threads,
      .shared_bytes = 4 * stretch_words};
  if (pattern.inner != nullptr) {
    arch::launch<mark_blocks_kernel<Entry::kInnerMask>>(shape, stream, params);
  } else if (pattern.block_keys > 1 || pattern.key_sizes.present()) {
    arch::launch<mark_blocks_kernel<Entry::kRunOfKeys>>(shape, stream, params);
  } else {
    arch::launch<mark_blocks_kernel<Entry::kOneKey>>(shape, stream, params);
  }
}

}  // namespace foveal::gpu
