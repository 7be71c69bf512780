#pragma once

#include <string>

#include "machine.h"

namespace foveal::emulator {

// Says what each warp of a block that cannot go on is waiting for.
std::string describe_deadlock(const Block& block);

}  // namespace foveal::emulator
