// One kernel clears the summary. In the other, a few blocks share the spans of one tile's rows, in
// rotation. Each finds those of its spans that some entry comes near, and takes them one at a time,
// with a thread for each row.
#include "kernels/masks/listed_spans.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "core/geometry.h"
#include "core/views.h"
#include "kernels/masks/bit_range.cuh"
#include "kernels/masks/tile_findings.cuh"
#include "tile/key_bits.h"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

using tile::kSpanKeys;
using tile::kSpanWords;
using tile::kWarpThreads;

constexpr int kMostThreads = 256;
constexpr int kSpanChunks = kSpanWords / kChunkWords;
constexpr int kMostOwnSpans = 1024;
constexpr int kBlocksWanted = 512;  // about one wave
// The keys that give one byte to each of a span's words.
constexpr int kQuarterKeys = kSpanKeys / 4;

struct Params {
  BlockDigest::Params digest;
  Divisor sharers;  // blocks for each tile
  Divisor tiles;
  Divisor block_rows;
  Divisor token_warps;  // for one head's rows in a tile
  int warps;
  int margin;  // how far a tile of keys can reach into the next span
  bool wide;   // the inner masks can be read 16 bytes at a time, in whole quarters
};

struct Shared {
  Findings found[kMostThreads / kWarpThreads][kSpanChunks];
  std::uint32_t wanted[kMostOwnSpans / 32];
};

// One row's bits in a span.
struct SpanBits {
  arch::Bytes16 chunks[kSpanChunks];

  FOVEAL_DEVICE std::uint32_t& word(int index) {
    return chunks[index / kChunkWords].words[index % kChunkWords];
  }
};

// In these two, `row` is of an inner mask, whose `keys` count from the span's first.
FOVEAL_DEVICE SpanBits read_quarters(const std::uint8_t* row, Span keys) {
  arch::Bytes16 loaded[kSpanKeys / 16];
#pragma unroll
  for (int i = 0; i < kSpanKeys / 16; ++i) {
    const int quarter = 16 * i / kQuarterKeys * kQuarterKeys;
    loaded[i] = {};
    if (quarter >= keys.begin && quarter < keys.end)
      loaded[i] = *reinterpret_cast<const arch::Bytes16*>(row + (16 * i - keys.begin));
  }
  SpanBits bits{};
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
    for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
      std::uint32_t bytes = 0;  // one for each of the chunk's words
#pragma unroll
      for (int bit = 0; bit < 8; ++bit)
        bytes |= bytes_to_ones(loaded[4 * quarter + bit / 2].words[bit % 2 * 2 + chunk]) << bit;
#pragma unroll
      for (int j = 0; j < kChunkWords; ++j)
        bits.chunks[chunk].words[j] |= (bytes >> 8 * j & 0xFFU) << 8 * quarter;
    }
  }
  return bits;
}

FOVEAL_DEVICE SpanBits read_bytes(const std::uint8_t* row, std::int64_t stride, Span keys) {
  SpanBits bits{};
  const Span own = keys.within({0, kSpanKeys});
#pragma unroll 1
  for (int bit = own.begin / kSpanWords; bit * kSpanWords < own.end; ++bit) {
#pragma unroll
    for (int word = 0; word < kSpanWords; ++word) {
      const int key = bit * kSpanWords + word;
      if (key >= own.begin && key < own.end && row[(key - keys.begin) * stride] != 0)
        bits.word(word) |= 1U << bit;
    }
  }
  return bits;
}

FOVEAL_DEVICE TileRows find_tile(const Params& params, int index) {
  const int line = index / params.digest.head_tiles;
  return {.batch = line / params.tiles,
          .token_tile = params.digest.tiles.first + line % params.tiles,
          .head_tile = index % params.digest.head_tiles,
          .word = 0};
}

class TileDigester {
 public:
  FOVEAL_DEVICE explicit TileDigester(const Params& params)
      : params_(params),
        digest_(params.digest),
        pattern_(digest_.problem.blocks),
        shared_(arch::shared_storage<Shared>()),
        sharer_(arch::block_index() % params.sharers),
        at_(find_tile(params, arch::block_index() / params.sharers)),
        sequence_(digest_.problem.sequence(at_.batch)),
        tokens_{at_.token_tile * digest_.tile_tokens,
                std::min((at_.token_tile + 1) * digest_.tile_tokens, digest_.problem.q_tokens)} {}

  FOVEAL_DEVICE void run() {
    if (arch::thread_index() < kMostOwnSpans / 32) shared_.wanted[arch::thread_index()] = 0;
    arch::sync_block();
    find_wanted_spans();
    arch::sync_block();
    const int sharers = params_.sharers.value();
#pragma unroll 1
    for (int first = 0; first * sharers < digest_.row_words / kSpanWords; first += 32) {
      for (std::uint32_t rest = shared_.wanted[first / 32]; rest != 0; rest &= rest - 1)
        digest_span((first + arch::lowest_bit(rest)) * sharers + sharer_);
    }
    arch::wait_for_previous_kernel();  // since the next kernel waits for this one alone
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE Span keys_of(const BlockRow& row, int entry) const {
    const int column = entry < row.entries ? pattern_.column(row, entry) : -1;
    if (column < 0) return {};
    const TokenRange keys = pattern_.keys_of(column, sequence_.keys.count);
    return {keys.first, keys.first + keys.count};
  }

  FOVEAL_DEVICE void find_wanted_spans() const {
    const int last_row = (tokens_.end - 1) / params_.block_rows;
    const int sharers = params_.sharers.value();
    const int last_span = digest_.row_words / kSpanWords - 1;
    for (int head = 0; head < digest_.tile_heads; ++head) {
      for (int row_idx = tokens_.begin / params_.block_rows; row_idx <= last_row; ++row_idx) {
        const BlockRow row =
            pattern_.row(at_.batch, row_idx, at_.head_tile * digest_.tile_heads + head);
        for (int entry = arch::thread_index(); entry < row.entries;
             entry += params_.warps * kWarpThreads) {
          const Span keys = keys_of(row, entry);
          if (keys.size() == 0) continue;
          const int first = (keys.begin - params_.margin + kSpanKeys) / kSpanKeys;
          const int last = std::min((keys.end - 1 + params_.margin) / kSpanKeys + 1, last_span);
          for (int own = (first - sharer_ + sharers - 1) / params_.sharers;
               own * sharers + sharer_ <= last; ++own) {
            arch::atomic_or(shared_.wanted + own / 32, 1U << own % 32);
          }
        }
      }
    }
  }

  // Adds what an entry shows to the row that is `within` its block.
  FOVEAL_DEVICE void add_entry(SpanBits& bits, const std::uint8_t* inner, int within,
                               Span keys) const {
    SpanBits shown{{{{~0U, ~0U, ~0U, ~0U}}, {{~0U, ~0U, ~0U, ~0U}}}};
    if (inner != nullptr) {
      const std::uint8_t* const row = inner + within * pattern_.inner_strides.token;
      shown = params_.wide ? read_quarters(row, keys)
                           : read_bytes(row, pattern_.inner_strides.head, keys);
    }
#pragma unroll
    for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
      const int first = chunk * kChunkWords;
      keep_keys(shown.chunks[chunk], {keys.begin - first, keys.end - first});
#pragma unroll
      for (int j = first; j < first + kChunkWords; ++j) bits.word(j) |= shown.word(j);
    }
  }

  // Of this lane's token among `tokens`. The lanes search each row of blocks together.
  [[nodiscard]] FOVEAL_DEVICE SpanBits read_row(Span tokens, int head, int first_key) const {
    const int lane = tile::lane_index();
    SpanBits bits{};
#pragma unroll 1
    for (int row_idx = tokens.begin / params_.block_rows;
         row_idx <= (tokens.end - 1) / params_.block_rows; ++row_idx) {
      const BlockRow row = pattern_.row(at_.batch, row_idx, head);
      const int within = tokens.begin + lane - row_idx * pattern_.block_rows;
      const bool inside = lane < tokens.size() && within >= 0 && within < pattern_.block_rows;
#pragma unroll 1
      for (int first = 0; first < row.entries; first += kWarpThreads) {
        const Span own = keys_of(row, first + lane);
        const bool meets =
            own.size() > 0 && own.end > first_key && own.begin < first_key + kSpanKeys;
#pragma unroll 1
        for (std::uint32_t rest = arch::ballot(meets); rest != 0; rest &= rest - 1) {
          const int holder = arch::lowest_bit(rest);
          const Span keys{arch::shuffle(own.begin, holder) - first_key,
                          arch::shuffle(own.end, holder) - first_key};
          if (inside) add_entry(bits, pattern_.inner_of(row, first + holder), within, keys);
        }
      }
    }
    return bits;
  }

  FOVEAL_DEVICE void digest_span(int span) const {
    const int warp = tile::warp_index();
    const int first_key = (span - 1) * kSpanKeys;
    Findings found[kSpanChunks];
#pragma unroll 1
    for (int part = warp; part < params_.token_warps.value() * digest_.tile_heads;
         part += params_.warps) {
      const int first = tokens_.begin + part % params_.token_warps * kWarpThreads;
      if (first >= tokens_.end) continue;
      const int head = at_.head_tile * digest_.tile_heads + part / params_.token_warps;
      const SpanBits bits =
          read_row({first, std::min(first + kWarpThreads, tokens_.end)}, head, first_key);
      const int token = first + tile::lane_index();
      if (token >= tokens_.end) continue;
      std::uint32_t* const visible = digest_.summary.visible.row(at_.batch, token, head);
#pragma unroll
      for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
        const int word = chunk * kChunkWords;
        arch::store_global(visible + (span * kSpanWords + word), bits.chunks[chunk]);
        // Rows past the live ones do not count: the dense kernel hides their keys itself.
        if (token >= sequence_.live_queries) continue;
        Findings own{.seen = bits.chunks[chunk], .unchanged = bits.chunks[chunk]};
        keep_windows(own.seen, digest_.problem, sequence_, token, token + 1, first_key + word);
        found[chunk].join(own);
      }
    }
#pragma unroll
    for (int chunk = 0; chunk < kSpanChunks; ++chunk) {
      found[chunk].join_lanes(1);
      if (tile::lane_index() == 0) shared_.found[warp][chunk] = found[chunk];
    }
    arch::sync_block();
    if (const int chunk = arch::thread_index(); chunk < kSpanChunks) {
      Findings all;
      for (int other = 0; other < params_.warps; ++other) all.join(shared_.found[other][chunk]);
      TileRows at = at_;
      at.word = span * kSpanWords + chunk * kChunkWords;
      arch::wait_for_previous_kernel();
      all.store(digest_, at);
    }
    arch::sync_block();
  }

  const Params& params_;
  const BlockDigest::Params& digest_;
  const BlockPattern& pattern_;
  Shared& shared_;
  int sharer_;
  TileRows at_;
  Sequence sequence_;
  Span tokens_;
};

FOVEAL_KERNEL(kMostThreads, 2)
void digest_spans_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  arch::allow_next_kernel();
  TileDigester(params).run();
}

// A block for each tile.
FOVEAL_KERNEL(kMostThreads, 1)
void clear_summary_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  arch::allow_next_kernel();
  const BlockDigest::Params& digest = params.digest;
  const tile::MaskSummary& summary = digest.summary;
  const TileRows at = find_tile(params, arch::block_index());
  for (int word = arch::thread_index() * kChunkWords; word < digest.row_words;
       word += kMostThreads * kChunkWords) {
    arch::store_global(summary.seen.row(at.batch, at.token_tile, at.head_tile) + word, {});
    arch::store_global(summary.unchanged.row(at.batch, at.token_tile, at.head_tile) + word, {});
    if (at.token_tile == 0) {
      arch::store_global(summary.real.row(at.batch, 0, at.head_tile) + word,
                         keys_past_end(digest.problem, word));
    }
  }
  if (arch::block_index() == 0 && arch::thread_index() == 0) *digest.counter = 0;
}

bool reads_wide(const BlockPattern& pattern) {
  const Strides& strides = pattern.inner_strides;
  return pattern.block_keys % kQuarterKeys == 0 && strides.head == 1 && strides.token % 16 == 0 &&
         strides.batch % 16 == 0 && reinterpret_cast<std::uintptr_t>(pattern.inner) % 16 == 0;
}

}  // namespace

bool has_large_inner_masks(const BlockPattern& pattern) {
  return pattern.inner != nullptr &&
         std::min(pattern.block_rows, pattern.block_keys) >= kWarpThreads;
}

void digest_listed_spans(const BlockDigest::Params& digest, void* stream) {
  const BlockPattern& pattern = digest.problem.blocks;
  const int tiles = digest.batches * digest.tiles.count * digest.head_tiles.value();
  const int spans = digest.row_words / kSpanWords;
  const int sharers = std::clamp(kBlocksWanted / tiles, ceil_div(spans, kMostOwnSpans), spans);
  const int token_warps = ceil_div(digest.tile_tokens, kWarpThreads);
  const Params params{
      .digest = digest,
      .sharers = Divisor(sharers),
      .tiles = Divisor(digest.tiles.count),
      .block_rows = Divisor(pattern.block_rows),
      .token_warps = Divisor(token_warps),
      .warps = std::min(token_warps * digest.tile_heads, kMostThreads / kWarpThreads),
      .margin = kSpanKeys % digest.tile_keys == 0 ? 0 : digest.tile_keys,
      .wide = reads_wide(pattern)};
  arch::launch<clear_summary_kernel>({.blocks = tiles, .threads = kMostThreads}, stream, params);
  arch::launch<digest_spans_kernel>({.blocks = tiles * sharers,
                                     .threads = params.warps * kWarpThreads,
                                     .shared_bytes = sizeof(Shared),
                                     .overlap_previous = true},
                                    stream, params);
}

}  // namespace foveal::gpu
