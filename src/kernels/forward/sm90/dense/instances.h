// Every compiled instance of the dense kernel; each exists in both types of its size. A call takes
// the first that can serve it. The build makes one source file for each line that starts with
// `Config{`.
#pragma once

#include <array>

#include "kernels/forward/sm90/dense/config.h"

namespace foveal::gpu::dense {

// Each shape was the fastest of several on the benchmark case of its head size; the second ones for
// 128, on softcap-causal and bsr-fp8-128x128.
// clang-format off
inline constexpr std::array kConfigs{
    //     D    Dv   warpgroups  keys  slots  Q in registers  early steps  staging  FP8    unions
    Config{64,  64,  3,          128,  8,     false,          8,           64},
    Config{96,  96,  3,          96,   5,     false,          6,           96},
    Config{128, 128, 2,          128,  5,     true,           4,           128},
    Config{128, 128, 2,          128,  5,     false,          5,           128},
    Config{192, 128, 2,          96,   4,     true,           3,           128},
    Config{192, 192, 2,          96,   4,     false,          6,           128},
    Config{256, 256, 2,          64,   5,     false,          4,           0},
    Config{64,  64,  3,          128,  8,     false,          4,           64,      true},
    Config{128, 128, 3,          96,   8,     false,          3,           128,     true},
    Config{128, 128, 2,          128,  8,     false,          2,           128,     true},
    Config{256, 256, 2,          96,   5,     false,          2,           256,     true},
    Config{128, 128, 2,          128,  5,     true,           4,           128,     false, true},
};
// clang-format on

}  // namespace foveal::gpu::dense
