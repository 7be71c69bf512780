// A call of `extend_cache`, after validation.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal {

// Tables whose tokens are positions.
struct Rotation {
  Rows cos{};
  Rows sin{};
  int positions = 0;  // 0 if there is no rotation
  int pairs = 0;
  bool interleaved = false;

  [[nodiscard]] constexpr bool present() const { return positions > 0; }

  // The channel of a pair's first or second member.
  [[nodiscard]] constexpr int channel(int pair, int member) const {
    return interleaved ? 2 * pair + member : pair + member * pairs;
  }

  static constexpr void turn(float& first, float& second, float cosine, float sine) {
    const float turned = first * cosine - second * sine;
    second = first * sine + second * cosine;
    first = turned;
  }
};

// One row of q, k or v on its way. Offsets count elements.
struct RowMove {
  const Rows* source;
  std::int64_t source_offset;
  const Rows* target;
  std::int64_t target_offset;
  int pairs;  // to turn
  int position;
};

struct ExtendProblem {
  enum class Flaw : std::uint8_t { none, length, row, leftpad, position };

  Device device{};
  int batch = 0;
  int q_tokens = 0;
  int new_tokens = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;

  Rows q{};
  Rows k{};
  Rows v{};
  Rows rotated_q{};
  Rows k_cache{};
  Rows v_cache{};
  int cache_entries = 0;  // its rows or pages
  int capacity = 0;       // the keys that one sequence can have

  IndexVector lengths{};
  int common_length = 0;  // if those are absent
  IndexVector rows{};
  IndexVector leftpad{};

  IndexVector table{};  // along a row
  std::int64_t table_stride = 0;
  Divisor page_slots{};
  std::int64_t window_left = 0;

  Rotation rotation{};
  bool queries_advance = false;
  std::int32_t* new_lengths = nullptr;

  [[nodiscard]] constexpr std::int64_t length(int sequence) const {
    return lengths.present() ? lengths[sequence] : common_length;
  }

  [[nodiscard]] constexpr std::int64_t last_position(int sequence) const {
    return length(sequence) + std::max(new_tokens, queries_advance ? q_tokens : 1) - 1;
  }

  // What is wrong with a sequence's indices, apart from its pages.
  [[nodiscard]] constexpr Flaw flaw_of(int sequence) const {
    const auto is_outside = [](std::int64_t value, int most) { return value < 0 || value > most; };
    if (is_outside(length(sequence), capacity - new_tokens)) return Flaw::length;
    if (rows.present() && is_outside(rows[sequence], cache_entries - 1)) return Flaw::row;
    if (leftpad.present() && is_outside(leftpad[sequence], capacity)) return Flaw::leftpad;
    if (rotation.present() && last_position(sequence) >= rotation.positions) return Flaw::position;
    return Flaw::none;
  }

  // The rest is for a sequence without a flaw.
  [[nodiscard]] constexpr int new_length(int sequence) const {
    return static_cast<int>(length(sequence)) + new_tokens;
  }

  // The columns of the table that get a new key, or that a query sees.
  [[nodiscard]] constexpr TokenRange used_columns(int sequence) const {
    const int end = new_length(sequence);
    const std::int64_t first_key = end - std::max(new_tokens, q_tokens) - window_left;
    const int first = first_key > 0 ? static_cast<int>(first_key) / page_slots : 0;
    return {first, (end > 0 ? (end - 1) / page_slots + 1 : 0) - first};
  }

  [[nodiscard]] constexpr std::int64_t page(int sequence, int column) const {
    return table.element(sequence * table_stride + column * table.stride);
  }

  [[nodiscard]] constexpr bool has_page(int sequence, int column) const {
    const std::int64_t index = page(sequence, column);
    return index >= 0 && index < cache_entries;
  }

  // A sequence moves its keys, its values, and then any rotated queries.
  [[nodiscard]] constexpr int kv_moves() const { return 2 * new_tokens * kv_heads; }

  [[nodiscard]] constexpr int moves() const {
    return kv_moves() + (rotation.present() ? q_tokens * heads : 0);
  }

  [[nodiscard]] constexpr RowMove move(int sequence, int index) const {
    const int first = static_cast<int>(length(sequence));
    if (index >= kv_moves()) {
      const int token = (index - kv_moves()) / heads;
      const int head = (index - kv_moves()) % heads;
      return {.source = &q,
              .source_offset = q.strides.offset(sequence, token, head),
              .target = &rotated_q,
              .target_offset = rotated_q.strides.offset(sequence, token, head),
              .pairs = rotation.pairs,
              .position = queries_advance ? first + token : first};
    }
    const bool is_key = index % 2 == 0;
    const int token = index / 2 / kv_heads;
    const int head = index / 2 % kv_heads;
    const int position = first + token;
    std::int64_t entry = rows.present() ? rows[sequence] : sequence;
    int slot = position;
    if (table.present()) {
      entry = page(sequence, position / page_slots);
      slot = position % page_slots;
    }
    const Rows& source = is_key ? k : v;
    const Rows& cache = is_key ? k_cache : v_cache;
    return {.source = &source,
            .source_offset = source.strides.offset(sequence, token, head),
            .target = &cache,
            .target_offset = cache.strides.offset(entry, slot, head),
            .pairs = is_key ? rotation.pairs : 0,
            .position = position};
  }
};

}  // namespace foveal
