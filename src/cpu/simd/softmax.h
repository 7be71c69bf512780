// The arithmetic of scores and weights, lane by lane. NaN passes through all of it.
#pragma once

#include "core/arithmetic.h"
#include "core/score_options.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {

// e^x = power * (1 + excess), where power is a power of two.
struct Exponential {
  Floats power;
  Floats excess;

  [[nodiscard]] FOVEAL_INLINE Floats value() const { return power * excess + power; }
};

// For x <= 0. The power is exactly 0 from -88 down, and the excess exactly 0 at 0.
// One vector's steps each wait for the last, so several vectors take them side by side.
template <int kCount>
FOVEAL_INLINE void exponentials(const Floats (&x)[kCount], Exponential (&result)[kCount]) {
  // Adding this rounds to an integer, and leaves that plus fp32's bias in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  // A fit of (2^f - 1) / f for |f| <= 1/2, with a relative error below 2e-8. Highest power first.
  constexpr float kFit[] = {0.000153952526F, 0.00133907003F, 0.00961826276F,
                            0.055503577F,    0.240226492F,   0.693147182F};

  Floats fraction[kCount];
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) fraction[i] = larger(splat(-88), x[i]);
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const Floats rounded = fraction[i] * kLog2E + kRounder;
    fraction[i] = fraction[i] * kLog2E - (rounded - kRounder);
    result[i] = {bits_as<Floats>(bits_as<Words>(rounded) << 23), splat(kFit[0])};
  }
  FOVEAL_UNROLL
  for (int term = 1; term < 6; ++term) {
    FOVEAL_UNROLL
    for (int i = 0; i < kCount; ++i) result[i].excess = result[i].excess * fraction[i] + kFit[term];
  }
  FOVEAL_UNROLL
  for (int i = 0; i < kCount; ++i) result[i].excess *= fraction[i];
}

FOVEAL_INLINE Exponential exponential(Floats x) {
  Exponential result[1];
  exponentials({x}, result);
  return result[0];
}

FOVEAL_INLINE Floats exp_of(Floats x) { return exponential(x).value(); }

// Unless it does, scaled scores are logits already, and the next two functions do not apply.
FOVEAL_INLINE bool changes_scores(const ScoreOptions& options) { return options.softcap > 0; }

// cap * tanh(score / cap). It goes through e^x - 1, so that small scores keep their precision.
FOVEAL_INLINE Floats to_logit(Floats score, const ScoreOptions& options) {
  const Words sign = bits_as<Words>(score) & 0x80000000U;
  const auto size = bits_as<Floats>(bits_as<Words>(score) ^ sign);
  const Exponential parts = exponential(size / options.softcap * -2);
  const Floats shortfall = (1 - parts.power) - parts.power * parts.excess;
  return bits_as<Floats>(bits_as<Words>(shortfall / (2 - shortfall) * options.softcap) | sign);
}

// By the score, from the result of `to_logit`.
FOVEAL_INLINE Floats logit_derivative(Floats logit, const ScoreOptions& options) {
  const Floats tanh = logit / options.softcap;
  return 1 - tanh * tanh;
}

// A bias of -inf hides the key even if its logit is NaN.
FOVEAL_INLINE Floats biased(Floats logit, Floats bias) {
  return bias == -kInfinity ? bias : logit + bias;
}

FOVEAL_INLINE Floats hidden_outside(Floats score, Ints key, Ints first_key, Ints end_key) {
  return ((key >= first_key) & (key < end_key)) ? score : splat(-kInfinity);
}

// What to subtract from a row's scores. While all are -inf, that is 0, to give weights of 0.
FOVEAL_INLINE Floats shift_for(Floats row_max) {
  return row_max == -kInfinity ? Floats{} : row_max;
}

// weight * value. If guarded, a value of no weight counts as 0 even if it is NaN or infinite.
template <bool kGuarded>
FOVEAL_INLINE Floats weighted(Floats weight, Floats value) {
  if constexpr (kGuarded) value = weight == 0 ? Floats{} : value;
  return weight * value;
}

}  // namespace foveal::cpu::FOVEAL_ISA
