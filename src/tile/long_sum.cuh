// FP8 products are summed with about 14 bits, and what falls below is cut off. So that the error
// does not grow with the keys, a warpgroup moves its accumulator into a true fp32 sum every few
// tiles.
#pragma once

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

template <int Columns>
class LongSum {
 public:
  // In shared memory. No thread reads another's part.
  struct Storage {
    Vector<float, 4> parts[Columns / 8][kWarpgroupThreads];
  };

  FOVEAL_DEVICE void reset() { started_ = false; }

  FOVEAL_DEVICE void scale_rows(const float (&factors)[kThreadRows]) {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) pending_[row] *= factors[row];
  }

  FOVEAL_DEVICE void add_to(Accumulator<Columns>& recent, const Storage& storage) const {
    if (!started_) return;
    const int thread = own_thread();
#pragma unroll
    for (int group = 0; group < Columns / 8; ++group) {
      const Vector<float, 4> part = storage.parts[group][thread];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& value = recent.at(i / 2, group, i % 2);
        value = arch::fma(part.elements[i], pending_[i / 2], value);
      }
    }
  }

  // The accumulator must then start again from zero.
  FOVEAL_DEVICE void absorb(Accumulator<Columns>& recent, Storage& storage) {
    add_to(recent, storage);
    const int thread = own_thread();
#pragma unroll
    for (int group = 0; group < Columns / 8; ++group) {
      storage.parts[group][thread] = {{recent.at(0, group, 0), recent.at(0, group, 1),
                                       recent.at(1, group, 0), recent.at(1, group, 1)}};
    }
    pending_[0] = pending_[1] = 1;
    started_ = true;
  }

 private:
  FOVEAL_DEVICE static int own_thread() { return arch::thread_index() % kWarpgroupThreads; }

  float pending_[kThreadRows] = {1, 1};  // factors that the stored rows have yet to get
  bool started_ = false;
};

}  // namespace foveal::tile
