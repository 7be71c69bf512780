// Every compiled instance of the dense kernel; each exists in bf16 and fp16. A call takes the first
// that fits its heads. The build makes one source file for each line that starts with `Config{`.
#pragma once

#include <array>

#include "kernels/dense/config.h"

namespace foveal::gpu::dense {

// clang-format off
inline constexpr std::array kConfigs{
    //     D    Dv   warpgroups  keys  slots  Q in registers  polynomial
    Config{64,  64,  3,          128,  8,     true,           0},
    Config{96,  96,  2,          128,  5,     true,           0},
    Config{128, 128, 2,          128,  5,     true,           0},
    Config{192, 128, 2,          128,  3,     false,          0},
    Config{192, 192, 2,          96,   4,     false,          0},
    Config{256, 256, 2,          96,   3,     false,          0},
};
// clang-format on

}  // namespace foveal::gpu::dense
