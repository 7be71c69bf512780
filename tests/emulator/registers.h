#pragma once

#include "machine.h"

namespace foveal::emulator {

// Fails if the budgets that the block's warps chose would leave one waiting for ever on a GPU.
void check_register_budget(const Block& block);

}  // namespace foveal::emulator
