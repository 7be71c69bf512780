#pragma once

namespace foveal::gpu {

// What launchers need to know of the GPU that a call runs on.
struct Target {
  int num_sms = 0;
  bool hopper = false;  // whether to use the sm_90a kernels; otherwise only the portable ones run
};

}  // namespace foveal::gpu
