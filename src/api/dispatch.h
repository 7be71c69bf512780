#pragma once

#include <cstdint>

#include "api/argument.h"

namespace foveal::api {

enum class Backend : std::uint8_t { cpu, gpu };

// The back end that serves this tensor's device. Throws if the build has none.
Backend backend_for(const Argument& argument);

// For an input of a kernel that runs on tensor cores.
void require_half_precision_on_gpu(const Argument& argument);

}  // namespace foveal::api
