#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "foveal/error.h"

namespace foveal::gpu {

inline int block_count(std::int64_t blocks) {
  if (blocks > std::numeric_limits<int>::max()) {
    throw Error(ErrorKind::not_implemented,
                "batch * tokens * heads needs " + std::to_string(blocks) +
                    " blocks of threads; the GPU takes fewer than 2^31 in one call");
  }
  return static_cast<int>(blocks);
}

}  // namespace foveal::gpu
