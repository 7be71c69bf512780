// An entry of an index tensor, as it is stored. A warp stalls where it first uses what it has
// loaded, and even widening an entry is a use; in this form it can do other work first.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/views.h"

namespace foveal::gpu {

FOVEAL_DEVICE const std::int32_t* index_address(const IndexVector& indices, std::int64_t offset) {
  const bool wide = indices.wide != nullptr;
  return (wide ? reinterpret_cast<const std::int32_t*>(indices.wide) : indices.narrow) +
         (wide ? 2 * offset : offset);
}

struct StoredIndex {
  std::int32_t low = -1;
  std::int32_t high = 0;  // 0 for int32

  // Unless `wanted`, it reads nothing and gives -1.
  FOVEAL_DEVICE static StoredIndex load(const IndexVector& indices, std::int64_t offset,
                                        bool wanted) {
    const std::int32_t* const words = index_address(indices, offset);
    return {wanted ? words[0] : -1, wanted && indices.wide != nullptr ? words[1] : 0};
  }

  // -1 unless it is from 0 to before `end`.
  [[nodiscard]] FOVEAL_DEVICE int below(int end) const {
    return high == 0 && static_cast<unsigned>(low) < static_cast<unsigned>(end) ? low : -1;
  }

  // Whether it is at least `limit`, which is positive.
  [[nodiscard]] FOVEAL_DEVICE bool reaches(bool wide, int limit) const {
    return clamped(wide, limit) == limit;
  }

  [[nodiscard]] FOVEAL_DEVICE int clamped(bool wide, int most) const {
    if ((wide ? high : low) < 0) return 0;
    return high != 0 ? most : std::min<unsigned>(low, most);
  }
};

}  // namespace foveal::gpu
