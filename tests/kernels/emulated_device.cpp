#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>

#include "device.h"

namespace foveal::testing {

std::string reason_to_skip() { return {}; }

std::shared_ptr<void> copy_to_device(const void* data, std::size_t bytes) {
  return {std::memcpy(std::malloc(bytes), data, bytes), std::free};
}

void synchronize() {}

}  // namespace foveal::testing
