// A block lists the meetings of one tile of queries under a block pattern. It gathers the tiles of
// keys that its entries touch, takes room for them, and paints the bits of those that no single
// entry covers.
#include <algorithm>
#include <bit>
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
#include "kernels/masks/sm90/meeting_kernels.h"
#include "kernels/masks/sm90/tile_bits.cuh"
#include "kernels/masks/sm90/tile_set.cuh"
#include "kernels/masks/tile_meetings.h"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

using tile::kWarpThreads;

constexpr int kMostWarps = 16;
constexpr int kWordKeys = 32;
// A warp's lanes share an inner mask with at least so many elements.
constexpr int kSharedElements = 256;

struct RowParams {
  AttentionProblem problem;
  TileMeetings meetings;
  ListRoom room;
  Divisor query_tiles;
  Divisor heads;
  Divisor block_rows;
  int warps;
  int row_warps;  // so many rows of blocks are read at once
};

// The words of two sets follow it.
struct RowHeader {
  TokenRange meetings;
  TokenRange bits;
};

struct Entry {
  Span queries;  // of its block
  Span keys;     // the real ones, if any
  const std::uint8_t* inner;
};

FOVEAL_DEVICE std::uint32_t nonzero_bytes(const arch::Bytes16& bytes) {
  std::uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) bits |= (bytes_to_ones(bytes.words[i]) * 0x01020408U) >> 24 << 4 * i;
  return bits;
}

class RowLister {
 public:
  FOVEAL_DEVICE explicit RowLister(const RowParams& params)
      : params_(params),
        pattern_(params.problem.blocks),
        header_(arch::shared_storage<RowHeader>()),
        touched_{reinterpret_cast<TileSet::Word*>(&header_ + 1),
                 TileSet::words_for(params.meetings.key_tiles)},
        partial_{touched_.words + touched_.word_count, touched_.word_count},
        unit_(arch::block_index() / params.query_tiles),
        query_tile_(arch::block_index() % params.query_tiles),
        open_(OpenPairs::of(params.problem, unit_ / params.heads)),
        queries_(span_of_tile(query_tile_).within({0, open_.queries})),
        reach_(open_.keys_of(queries_)) {}

  FOVEAL_DEVICE void run() const {
    touched_.clear(threads());
    partial_.clear(threads());
    arch::sync_block();
    for_each_entry([&](const Entry& entry) { gather(entry); });
    arch::wait_for_previous_kernel();
    arch::sync_block();
    if (tile::warp_index() == 0) take_room();
    arch::sync_block();
    if (header_.meetings.count == 0) return;
    write_list();
    if (header_.bits.count > 0) {
      clear_bits();
      arch::sync_block();
      for_each_entry([&](const Entry& entry) { paint(entry); });
      arch::sync_block();
      settle();
    }
    arch::sync_block();
    count_columns();
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE int threads() const { return params_.warps * kWarpThreads; }

  [[nodiscard]] FOVEAL_DEVICE Meeting* list() const {
    return params_.meetings.by_query + header_.meetings.first;
  }

  // Whole warps call `body`, each lane with an entry of its own. Neighbours go to different warps.
  template <class Body>
  FOVEAL_DEVICE void for_each_entry(const Body& body) const {
    if (reach_.size() == 0) return;
    const int warp = tile::warp_index();
    const int sharers = params_.warps / params_.row_warps;
    for (int row_idx = queries_.begin / params_.block_rows + warp / sharers;
         row_idx <= (queries_.end - 1) / params_.block_rows; row_idx += params_.row_warps) {
      const BlockRow row = pattern_.row(unit_ / params_.heads, row_idx, unit_ % params_.heads);
      const int first_query = row_idx * pattern_.block_rows;
      for (std::int64_t first = warp % sharers; first < row.entries;
           first += sharers * kWarpThreads) {
        const std::int64_t index = first + tile::lane_index() * sharers;
        const int column = index < row.entries ? pattern_.column(row, static_cast<int>(index)) : -1;
        Entry entry{{first_query, first_query + pattern_.block_rows}, {}, nullptr};
        if (column >= 0) {
          const TokenRange keys = pattern_.keys_of(column, open_.keys);
          entry.keys = {keys.first, keys.first + keys.count};
          if (pattern_.inner != nullptr)
            entry.inner = pattern_.inner_of(row, static_cast<int>(index));
        }
        body(entry);
      }
    }
  }

  // Until `take_room`, `partial_` holds the tiles that are not.
  FOVEAL_DEVICE void gather(const Entry& entry) const {
    const Span keys = entry.keys.within(reach_);
    if (keys.size() == 0) return;
    const bool all_rows = entry.inner == nullptr && entry.queries.begin <= queries_.begin &&
                          entry.queries.end >= queries_.end;
    for (int i = keys.begin / kMeetingTokens; i <= (keys.end - 1) / kMeetingTokens; ++i) {
      touched_.add(i);
      const Span wanted = span_of_tile(i).within(reach_);
      if (all_rows && (pattern_.block_keys % kMeetingTokens == 0 ||
                       keys.within(wanted).size() == wanted.size())) {
        partial_.add(i);
      }
    }
  }

  // Only rows of a BSR pattern that overlap can ask for more than there is.
  FOVEAL_DEVICE void take_room() const {
    for (int i = tile::lane_index(); i < touched_.word_count; i += kWarpThreads) {
      partial_.words[i].bits ^= touched_.words[i].bits;
    }
    int meetings = touched_.count();
    const int partial = partial_.count();
    if (tile::lane_index() != 0) return;
    const ListRoom& room = params_.room;
    const std::uint32_t first = arch::atomic_add(&room.taken->by_query, meetings);
    if (std::int64_t{first} + meetings > room.meetings) meetings = 0;
    const std::uint32_t first_bits =
        meetings > 0 && partial > 0 ? arch::atomic_add(&room.taken->bits, partial) : 0;
    header_ = {{meetings > 0 ? static_cast<int>(first) : 0, meetings},
               {static_cast<int>(first_bits), partial}};
    params_.meetings.rows[arch::block_index()] = header_.meetings;
  }

  [[nodiscard]] FOVEAL_DEVICE int bits_index(int key_tile) const {
    return header_.bits.first + partial_.rank(key_tile);
  }

  FOVEAL_DEVICE void write_list() const {
    for (int i = arch::thread_index(); i < touched_.word_count; i += threads()) {
      Meeting* next = list() + touched_.words[i].before;
      for (std::uint32_t rest = touched_.words[i].bits; rest != 0; rest &= rest - 1) {
        const int key_tile = 32 * i + arch::lowest_bit(rest);
        *next++ = {partial_.has(key_tile) ? bits_index(key_tile) : Meeting::kWhole, key_tile};
      }
    }
  }

  FOVEAL_DEVICE void clear_bits() const {
    MeetingBits* const bits = params_.meetings.bits + header_.bits.first;
    for (int i = arch::thread_index(); i < header_.bits.count * kMeetingTokens; i += threads()) {
      bits[i / kMeetingTokens].of_query[i % kMeetingTokens] = 0;
    }
  }

  // What an entry shows to a query among the 32 keys from `first`.
  [[nodiscard]] FOVEAL_DEVICE std::uint32_t shown(const Entry& entry, int query, int first) const {
    const std::uint32_t real = bits_between(entry.keys.begin - first, entry.keys.end - first);
    if (entry.inner == nullptr) return real;
    const Strides& strides = pattern_.inner_strides;
    const std::uint8_t* const bytes = entry.inner + (query - entry.queries.begin) * strides.token +
                                      (first - entry.keys.begin) * strides.head;
    if (real == ~0U && strides.head == 1 && reinterpret_cast<std::uintptr_t>(bytes) % 16 == 0) {
      const auto* const chunks = reinterpret_cast<const arch::Bytes16*>(bytes);
      return nonzero_bytes(chunks[0]) | nonzero_bytes(chunks[1]) << 16;
    }
    std::uint32_t bits = 0;
#pragma unroll 8
    for (int i = 0; i < kWordKeys; ++i) {
      if ((real >> i & 1) != 0 && bytes[i * strides.head] != 0) bits |= 1U << i;
    }
    return bits;
  }

  // Takes every `stride`-th of an entry's words, from `start`.
  FOVEAL_DEVICE void paint_words(const Entry& entry, int start, int stride) const {
    const Span keys = entry.keys.within(reach_);
    const Span queries = entry.queries.within(queries_);
    if (keys.size() == 0) return;
    for (int first = keys.begin & -kWordKeys; first < keys.end; first += kWordKeys) {
      if (!partial_.has(first / kMeetingTokens)) continue;
      MeetingBits& target = params_.meetings.bits[bits_index(first / kMeetingTokens)];
      auto* const words = reinterpret_cast<std::uint32_t*>(target.of_query) + first / kWordKeys % 2;
#pragma unroll 2
      for (int query = queries.begin + start; query < queries.end; query += stride) {
        const std::uint32_t bits = shown(entry, query, first);
        if (bits != 0) arch::atomic_or(words + query % kMeetingTokens * 2, bits);
      }
    }
  }

  FOVEAL_DEVICE void paint(const Entry& own) const {
    const bool shares = own.inner != nullptr &&
                        std::int64_t{pattern_.block_rows} * pattern_.block_keys >= kSharedElements;
    if (!shares) paint_words(own, 0, 1);
    for (std::uint32_t rest = arch::ballot(shares); rest != 0; rest &= rest - 1) {
      const int holder = arch::lowest_bit(rest);
      const Span keys{arch::shuffle(own.keys.begin, holder), arch::shuffle(own.keys.end, holder)};
      const std::int64_t offset = arch::shuffle(shares ? own.inner - pattern_.inner : 0, holder);
      paint_words({own.queries, keys, pattern_.inner + offset}, tile::lane_index(), kWarpThreads);
    }
  }

  FOVEAL_DEVICE void settle() const {
    const int lane = tile::lane_index();
    MeetingBits* const pool = params_.meetings.bits;
    for (int first = tile::warp_index(); first < header_.meetings.count; first += threads()) {
      const int index = first + lane * params_.warps;
      const Meeting own = index < header_.meetings.count ? list()[index] : Meeting{};
      for (std::uint32_t rest = arch::ballot(own.bits >= 0); rest != 0; rest &= rest - 1) {
        const int holder = arch::lowest_bit(rest);
        const int place = arch::shuffle(own.bits, holder);
        TileBits bits{{pool[place].of_query[lane], pool[place].of_query[32 + lane]}};
        const int settled =
            bits.settle(open_, query_tile_, arch::shuffle(own.tile, holder), pool, place);
        if (lane == holder) list()[index].bits = settled;
      }
    }
  }

  FOVEAL_DEVICE void count_columns() const {
    for (int i = arch::thread_index(); i < header_.meetings.count; i += threads()) {
      const Meeting meeting = list()[i];
      if (meeting.bits != Meeting::kHidden) add_to_column(params_.meetings, unit_, meeting.tile);
    }
  }

  const RowParams& params_;
  const BlockPattern& pattern_;
  RowHeader& header_;
  TileSet touched_;
  TileSet partial_;
  int unit_;
  int query_tile_;
  OpenPairs open_;
  Span queries_;
  Span reach_;
};

FOVEAL_KERNEL(kMostWarps* kWarpThreads, 2)
void list_rows_kernel(const FOVEAL_GRID_CONSTANT RowParams params) {
  arch::allow_next_kernel();
  RowLister(params).run();
}

}  // namespace

void list_rows(const AttentionProblem& problem, const TileMeetings& meetings, const ListRoom& room,
               void* stream) {
  const int block_rows = problem.blocks.block_rows;
  const int warps = meetings.bits != nullptr ? kMostWarps : 2;
  const auto rows = static_cast<unsigned>(ceil_div(kMeetingTokens, block_rows));
  const int words = 2 * TileSet::words_for(meetings.key_tiles);
  arch::launch<list_rows_kernel>(
      {.blocks = meetings.batches * meetings.heads * meetings.query_tiles,
       .threads = warps * kWarpThreads,
       .shared_bytes = static_cast<int>(sizeof(RowHeader) + words * sizeof(TileSet::Word)),
       .overlap_previous = true},
      stream,
      RowParams{problem, meetings, room, Divisor(meetings.query_tiles), Divisor(meetings.heads),
                Divisor(block_rows), warps,
                std::min(static_cast<int>(std::bit_floor(rows)), warps)});
}

}  // namespace foveal::gpu
