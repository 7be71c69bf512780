#pragma once

#include <cstdint>

#include "failure.h"
#include "scheduler.h"
#include "shared_memory.h"

namespace foveal::emulator {

inline void require_global(const char* function, const void* address) {
  if (address == nullptr || reinterpret_cast<std::uintptr_t>(address) % kChunkBytes != 0 ||
      this_block().shared.contains(address)) {
    fail(function, " got ", address, "; it needs a global address that is a multiple of 16");
  }
}

}  // namespace foveal::emulator
