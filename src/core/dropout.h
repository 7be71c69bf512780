// Dropout on the softmax's weights. Each query and each key has an odd word, which depends only on
// the seed and its place. A weight is kept if the product of its two words exceeds a threshold, so
// every back end and the backward pass agree, however they tile. The reference has the same rule,
// in python/foveal/reference/dropout.py.
//
// With K = 1 for a kept weight and 0 for another, out = gain * (P * K) v. The LSE and the row
// statistics know nothing of K. In the backward pass delta is still d_out . out - d_lse, and
//   d_v = gain * (P * K)^T d_out      dS = P * (gain * K * d_out v^T - delta)
//
// The functions are always inlined, since the CPU's code for each instruction set calls them.
#pragma once

#include <cstdint>

namespace foveal {

// The words of consecutive tokens, which count from the start of their sequence. A polynomial in
// the token would show as a pattern in the mask, so an exclusive or breaks it.
struct DropoutWords {
  static constexpr std::uint32_t kStep = 0x9E3779B9;

  std::uint32_t counter;
  std::uint32_t salt;

  // The words from `token` on. It may be negative.
  [[nodiscard, gnu::always_inline]] constexpr DropoutWords from(int token) const {
    return {counter + static_cast<std::uint32_t>(token) * kStep, salt};
  }

  // Three instructions, if `token` is a constant.
  [[nodiscard, gnu::always_inline]] constexpr std::uint32_t operator[](int token) const {
    const std::uint32_t count = from(token).counter;
    return ((count * count + salt) ^ count) | 1;
  }
};

// A call's seed, well mixed.
class DropoutSeed {
 public:
  [[gnu::always_inline]] constexpr explicit DropoutSeed(std::uint64_t seed)
      : mixed_(mix(seed + 0x9E3779B97F4A7C15)) {}

  // All sequences and heads share these, so that a tile's rows may come from several.
  [[nodiscard, gnu::always_inline]] constexpr DropoutWords keys() const { return halves(mixed_); }

  // `sequence` counts packed sequences too, and `head` is a query head.
  [[nodiscard, gnu::always_inline]] constexpr DropoutWords queries(int sequence, int head) const {
    const std::uint64_t place = std::uint64_t{static_cast<std::uint32_t>(sequence)} << 32 |
                                static_cast<std::uint32_t>(head);
    return halves(mix(mixed_ ^ place));
  }

 private:
  [[gnu::always_inline]] static constexpr DropoutWords halves(std::uint64_t bits) {
    return {static_cast<std::uint32_t>(bits), static_cast<std::uint32_t>(bits >> 32)};
  }

  // SplitMix64's finaliser.
  [[gnu::always_inline]] static constexpr std::uint64_t mix(std::uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }

  std::uint64_t mixed_;
};

struct Dropout {
  std::uint32_t threshold = 0;  // the rate times 2^32; 0 means absent
  float gain = 1;               // 1 / (1 - rate), or 1 if nothing is kept
  std::uint64_t given_seed = 0;
  const std::uint32_t* stored_seed = nullptr;  // its low and high words, on the call's device

  [[nodiscard, gnu::always_inline]] constexpr bool present() const { return threshold != 0; }

  // It may read memory that the previous kernel wrote.
  [[nodiscard, gnu::always_inline]] constexpr DropoutSeed seed() const {
    if (stored_seed == nullptr) return DropoutSeed(given_seed);
    return DropoutSeed(given_seed + (std::uint64_t{stored_seed[1]} << 32 | stored_seed[0]));
  }

  // Takes a query's word and a key's, in either order.
  [[nodiscard, gnu::always_inline]] constexpr bool keeps(std::uint32_t word,
                                                         std::uint32_t other) const {
    return word * other > threshold;
  }
};

}  // namespace foveal
