// Which GPU kernels a call launches. Their names and plans may change with any release.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "foveal/export.h"

namespace foveal {

struct Launch {
  std::string route{};  // such as "forward/sm90/dense"; see docs/architecture.md
  std::string kernel{};
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  std::string plan{};  // such as "splits=2 packed_heads=4"
};

// Records the launches of every thread, until `stop_trace` is given the mark that this returns.
FOVEAL_API std::size_t start_trace();
FOVEAL_API std::vector<Launch> stop_trace(std::size_t mark);

// Every kernel of this build, as a launch names it.
FOVEAL_API std::vector<std::string> compiled_kernels();

}  // namespace foveal
