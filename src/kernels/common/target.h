#pragma once

#include <algorithm>

namespace foveal::gpu {

// What plans need to know of the GPU that a call runs on.
struct Target {
  int num_sms = 0;
  int sm_shared_bytes = 0;
  bool hopper = false;  // whether to use the sm_90a kernels; otherwise only the portable ones run

  // How many blocks an SM runs at once, if its registers allow `most`.
  [[nodiscard]] constexpr int resident_blocks(int shared_bytes, int most) const {
    constexpr int kReservedBytes = 1024;  // for each block
    return std::clamp(sm_shared_bytes / (shared_bytes + kReservedBytes), 1, most);
  }
};

}  // namespace foveal::gpu
