// The arithmetic of scores and weights, lane by lane. NaN passes through all of it.
#pragma once

#include "core/arithmetic.h"
#include "cpu/simd/vector.h"

namespace foveal::cpu::FOVEAL_ISA {

// e^x = power * (1 + excess), where power is a power of two.
struct Exponential {
  Floats power;
  Floats excess;
};

// For x <= 0. The power is exactly 0 from about -88 down, and the excess exactly 0 at 0.
FOVEAL_INLINE Exponential exponential(Floats x) {
  // Adding this rounds to an integer, and leaves that plus fp32's bias in the lowest bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Floats exponent = larger(splat(-127), x * kLog2E);
  const Floats rounded = exponent + kRounder;
  const Floats fraction = exponent - (rounded - kRounder);

  // A fit of (2^f - 1) / f for |f| <= 1/2, with a relative error below 2e-8.
  Floats ratio = fraction * 0.000153952526F + 0.00133907003F;
  ratio = ratio * fraction + 0.00961826276F;
  ratio = ratio * fraction + 0.055503577F;
  ratio = ratio * fraction + 0.240226492F;
  ratio = ratio * fraction + 0.693147182F;
  return {bits_as<Floats>(bits_as<Words>(rounded) << 23), ratio * fraction};
}

FOVEAL_INLINE Floats exp_of(Floats x) {
  const Exponential parts = exponential(x);
  return parts.power * parts.excess + parts.power;
}

// cap * tanh(score / cap). It goes through e^x - 1, so that small scores keep their precision.
FOVEAL_INLINE Floats capped(Floats score, float cap) {
  const Words sign = bits_as<Words>(score) & 0x80000000U;
  const auto size = bits_as<Floats>(bits_as<Words>(score) ^ sign);
  const Exponential parts = exponential(size / cap * -2);
  const Floats shortfall = (1 - parts.power) - parts.power * parts.excess;
  return bits_as<Floats>(bits_as<Words>(shortfall / (2 - shortfall) * cap) | sign);
}

// A bias of -inf hides the key even if its score is NaN.
FOVEAL_INLINE Floats biased(Floats score, Floats bias) {
  return bias == -kInfinity ? bias : score + bias;
}

FOVEAL_INLINE Floats hidden_outside(Floats score, Ints key, Ints first_key, Ints end_key) {
  return (key >= first_key) & (key < end_key) ? score : splat(-kInfinity);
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
