#pragma once

#include "arch/sm80/thread.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

// Warpgroups use the tensor cores in rotation, so that one's softmax runs under another's products.
// Uses named barriers 1 to Warpgroups. Every warpgroup takes the same number of turns.
template <int Warpgroups>
class Turns {
 public:
  FOVEAL_DEVICE Turns(int warpgroup, bool enabled) : own_(1 + warpgroup), enabled_(enabled) {
    if (own_ == Warpgroups) pass();
  }

  FOVEAL_DEVICE void await() const {
    if (enabled_) arch::named_barrier_sync(own_, kThreads);
  }

  FOVEAL_DEVICE void pass() const {
    if (enabled_) {
      arch::named_barrier_arrive(own_ == Warpgroups ? 1 : own_ + 1, kThreads);
    }
  }

 private:
  static constexpr int kThreads =
      2 * kWarpgroupThreads;  // the one who passes and the one who waits
  int own_;
  bool enabled_;
};

}  // namespace foveal::tile
