// The scales of a block's keys or values, in shared memory.
#pragma once

#include "arch/sm80/thread.cuh"
#include "core/paged_problem.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::paged::topk_prefill {

// Stored numbers stand for `common` times themselves, and with `varies`, times `keys` too.
struct alignas(16) BlockScales {
  float keys[kListBlockKeys];  // in the order of `place_of`
  float common;
  bool varies;

  // A lane's four columns of each step of 16 are adjacent.
  static constexpr int place_of(int key) {
    return key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
  }

  [[nodiscard]] FOVEAL_DEVICE tile::Vector<float, 4> of_step(int step) const {
    return tile::load_vector<4>(keys + 16 * step + 2 * tile::fragment_column());
  }
};

}  // namespace foveal::gpu::paged::topk_prefill
