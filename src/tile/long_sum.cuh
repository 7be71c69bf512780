// FP8 products are summed with about 14 bits, and what falls below is cut off: values of one sign
// lose 0.2% for each 128 keys. So a warpgroup moves its accumulator to shared memory every 1024
// keys.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

inline constexpr int kFp8RunKeys = 1024;

template <int Columns>
class LongSum {
 public:
  // A wide sum has room only for bf16. What that rounds away stays in the accumulator.
  static constexpr bool kKeepsRemainder = Columns > 128;
  using Word = std::conditional_t<kKeepsRemainder, std::uint32_t, float>;
  static constexpr int kPartValues = kKeepsRemainder ? 8 : 4;
  static constexpr int kParts = Accumulator<Columns>::kValues / kPartValues;

  // No thread reads another's parts.
  struct Storage {
    Vector<Word, 4> parts[kParts][kWarpgroupThreads];
  };

  FOVEAL_DEVICE void reset() { started_ = false; }

  [[nodiscard]] FOVEAL_DEVICE bool has_started() const { return started_; }

  FOVEAL_DEVICE void scale_rows(const float (&factors)[kThreadRows]) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) pending_[row] *= factors[row];
  }

  FOVEAL_DEVICE void add_to(Accumulator<Columns>& recent, const Storage& storage) const {
    if (!started_) return;
    const int thread = own_thread();
#pragma unroll
    for (int index = 0; index < kParts; ++index) {
      const Vector<Word, 4> part = storage.parts[index][thread];
#pragma unroll
      for (int i = 0; i < kPartValues; ++i) {
        float& value = recent.values[index * kPartValues + i];
        value = arch::fma(value_of(part, i), pending_[i / 2 % 2], value);
      }
    }
  }

  // Unless kKeepsRemainder, the accumulator must then start again from zero.
  FOVEAL_DEVICE void absorb(Accumulator<Columns>& recent, Storage& storage) {
    add_to(recent, storage);
    const int thread = own_thread();
#pragma unroll
    for (int index = 0; index < kParts; ++index) {
      float* const values = recent.values + index * kPartValues;
      Vector<Word, 4> part;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kKeepsRemainder) {
          part.elements[i] = arch::pack<BFloat16>(values[2 * i], values[2 * i + 1]);
          values[2 * i] -= value_of(part, 2 * i);
          values[2 * i + 1] -= value_of(part, 2 * i + 1);
        } else {
          part.elements[i] = values[i];
        }
      }
      storage.parts[index][thread] = part;
    }
    pending_[0] = pending_[1] = 1;
    started_ = true;
  }

 private:
  FOVEAL_DEVICE static int own_thread() { return arch::thread_index() % kWarpgroupThreads; }

  FOVEAL_DEVICE static float value_of(const Vector<Word, 4>& part, int index) {
    if constexpr (kKeepsRemainder) {
      return unpack<BFloat16>(part.elements[index / 2], index % 2);
    } else {
      return part.elements[index];
    }
  }

  float pending_[kThreadRows] = {1, 1};  // factors that the stored rows have yet to get
  bool started_ = false;
};

}  // namespace foveal::tile
