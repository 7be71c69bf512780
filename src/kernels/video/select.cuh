// Finds a row's k highest scores, bit by bit.
//
// A lane transposes each 32 of its scores into 16 words, one for each bit of their ranks. A round
// of the search for the k-th rank then costs one logical operation and one count for 32 keys. The
// set of keys that a round finds overwrites the word that it used, so rows of any length need no
// other memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "kernels/video/score_rows.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::video {

// All lanes of a warp run it, each kSelectLanes of them on one row, whose scores it destroys.
template <class T>
class RowSelector {
 public:
  FOVEAL_DEVICE RowSelector(std::uint32_t* scores, int keys)
      : scores_(scores), keys_(keys), spans_(ceil_div(keys, kSpanKeys)) {}

  // Writes the keys in ascending order, unless `list` is null. Of equal scores the earlier wins.
  // `topk` is from 1 to the number of keys.
  FOVEAL_DEVICE void select(int topk, std::int32_t* list) {
#pragma unroll 1
    for (int span = 0; span < spans_; ++span) rank_span(span);
    int higher = 0;
#pragma unroll 1
    for (int bit = kBits - 1; bit >= 0; --bit) {
      const int count = try_bit(bit);
      if (count >= topk) {
        at_least_ = {bit, 0};
      } else {
        above_ = {bit, 0};
        higher = count;
      }
    }
    write_list(topk - higher, list);
  }

 private:
  static constexpr int kBits = 16;
  using Planes = std::uint32_t[kBits];  // bit i of plane b is bit b of key i

  // The keys that the round of `bit` found. Until there is such a round, `unset` is all ones.
  struct Found {
    int bit = 0;
    std::uint32_t unset = ~0U;
  };

  FOVEAL_DEVICE static int lane() { return tile::lane_index() % kSelectLanes; }

  FOVEAL_DEVICE static int first_key(int span) { return span * kSpanKeys + lane() * kLaneKeys; }

  [[nodiscard]] FOVEAL_DEVICE std::uint32_t& plane(int span, int bit) const {
    return (scores_ + (lane() + bit * kSelectLanes))[span * kSpanWords];
  }

  [[nodiscard]] FOVEAL_DEVICE std::uint32_t keys_above(int span) const {
    return plane(span, above_.bit) & ~above_.unset;
  }

  [[nodiscard]] FOVEAL_DEVICE std::uint32_t keys_at_least(int span) const {
    return plane(span, at_least_.bit) | at_least_.unset;
  }

  // Exchanges the high `Width` bits of every 2 * Width in one word with the low ones in another.
  template <int Width>
  FOVEAL_DEVICE static void exchange_bits(Planes& planes, std::uint32_t low_bits) {
#pragma unroll
    for (int i = 0; i < kBits; ++i) {
      if ((i & Width) != 0) continue;
      const std::uint32_t first = planes[i];
      const std::uint32_t second = planes[i + Width];
      planes[i] = arch::choose_bits(low_bits, first, second << Width);
      planes[i + Width] = arch::choose_bits(low_bits, first >> Width, second);
    }
  }

  FOVEAL_DEVICE void load_transposed(Planes& planes, int span) const {
    arch::Bytes16 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      chunks[i] = *reinterpret_cast<const arch::Bytes16*>(scores_ + span * kSpanWords +
                                                          ScoreRows::chunk_offset(4 * lane() + i));
    }
    // Word i gets the low bytes of keys i, i + 8, i + 16 and i + 24, and word i + 8 the high ones.
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto bytes_of_step = [&](int step) {
        const std::uint32_t* const words = chunks[2 * step + i / 4].words + i % 4 / 2 * 2;
        return arch::permute_bytes(words[0], words[1], i % 2 == 0 ? 0x5140 : 0x7362);
      };
      planes[i] = arch::permute_bytes(bytes_of_step(0), bytes_of_step(1), 0x5410);
      planes[i + 8] = arch::permute_bytes(bytes_of_step(0), bytes_of_step(1), 0x7632);
    }
    exchange_bits<4>(planes, 0x0F0F0F0F);
    exchange_bits<2>(planes, 0x33333333);
    exchange_bits<1>(planes, 0x55555555);
  }

  // Ranks order as unsigned numbers. Both zeros have the same, and NaN and padding have rank 0.
  FOVEAL_DEVICE void rank_span(int span) const {
    constexpr int kFractionBits = std::is_same_v<T, Half> ? 10 : 7;
    constexpr int kSign = kBits - 1;
    Planes planes;
    load_transposed(planes, span);
    arch::sync_warp();

    std::uint32_t nonzero = 0;
#pragma unroll
    for (int bit = 0; bit < kFractionBits; ++bit) nonzero |= planes[bit];
    std::uint32_t not_numbers = nonzero;
#pragma unroll
    for (int bit = kFractionBits; bit < kSign; ++bit) {
      nonzero |= planes[bit];
      not_numbers &= planes[bit];
    }
    const int real_keys = keys_ - first_key(span);
    const std::uint32_t ranked =
        real_keys > 0 ? ~(not_numbers | arch::shift_left(~0U, real_keys)) : 0;
    const std::uint32_t negative = planes[kSign] & nonzero;
#pragma unroll
    for (int bit = 0; bit < kSign; ++bit) plane(span, bit) = (planes[bit] ^ negative) & ranked;
    plane(span, kSign) = ~negative & ranked;
  }

  // Finds and counts the keys that would reach the k-th rank if it had this bit.
  [[nodiscard]] FOVEAL_DEVICE int try_bit(int bit) const {
    const auto reaching = [&](int span) {
      return keys_above(span) | (keys_at_least(span) & plane(span, bit));
    };
    int count = 0;
    // In pairs, since a load cannot pass an earlier store.
#pragma unroll 1
    for (int span = 0; span < spans_; span += 2) {
      const int next = std::min(span + 1, spans_ - 1);
      const std::uint32_t first = reaching(span);
      const std::uint32_t second = reaching(next);
      plane(span, bit) = first;
      plane(next, bit) = second;
      count += arch::count_bits(first) + arch::count_bits(next > span ? second : 0);
    }
#pragma unroll
    for (int distance = 1; distance < kSelectLanes; distance *= 2)
      count += arch::shuffle_xor(count, distance);
    return count;
  }

  // The list has the keys above the k-th rank, and the first `ties` of those that have it.
  FOVEAL_DEVICE void write_list(int ties, std::int32_t* list) const {
    const int last_lane = tile::lane_index() | (kSelectLanes - 1);
    int written = 0;
#pragma unroll 1
    for (int span = 0; span < spans_; ++span) {
      std::uint32_t chosen = keys_above(span);
      std::uint32_t tied = keys_at_least(span) & ~chosen;
      // Two counts share each word.
      const int own = arch::count_bits(chosen) | arch::count_bits(tied) << 16;
      const int through = tile::running_sum<kSelectLanes>(own);
      const auto taken = [&](int counts) {
        return (counts & 0xFFFF) + std::min(counts >> 16, ties);
      };

      for (int left = ties - ((through - own) >> 16); left > 0 && tied != 0; --left) {
        chosen |= tied & (0 - tied);
        tied &= tied - 1;
      }
      if (list != nullptr) {
        std::int32_t* next = list + (written + taken(through - own));
#pragma unroll 1
        for (; chosen != 0; chosen &= chosen - 1)
          *next++ = first_key(span) + arch::lowest_bit(chosen);
      }
      const int all = arch::shuffle(through, last_lane);
      written += taken(all);
      ties = std::max(ties - (all >> 16), 0);
    }
  }

  std::uint32_t* scores_;
  int keys_;
  int spans_;
  // The keys whose ranks, in the bits tried so far, pass the k-th; and those that reach it.
  Found above_;
  Found at_least_;
};

}  // namespace foveal::gpu::video
