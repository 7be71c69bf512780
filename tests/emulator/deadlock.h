#pragma once

#include <string>

#include "machine.h"

namespace foveal::emulator {

// Says what each warp of a cluster that cannot go on is waiting for.
std::string describe_deadlock(const Cluster& cluster);

}  // namespace foveal::emulator
