// Every compiled instance of the dense kernel; each exists in both types of its size. A call takes
// the first that can serve it. The build makes one source file for each line that starts with
// `Config{`.
#pragma once

#include <array>

#include "kernels/forward/sm90/dense/config.h"

namespace foveal::gpu::dense {

// Each shape was the fastest of several on the benchmark case of its head size; the second ones for
// 128, on softcap-causal and bsr-fp8-128x128. Those for ALiBi repeat the shapes without it.
// clang-format off
inline constexpr std::array kConfigs{
    Config{.head_dim = 64, .value_dim = 64, .warpgroups = 3, .tile_keys = 128, .slots = 8,
           .early_steps = 8, .staging_columns = 64},
    Config{.head_dim = 96, .value_dim = 96, .warpgroups = 3, .tile_keys = 96, .slots = 5,
           .early_steps = 6, .staging_columns = 96},
    Config{.head_dim = 128, .value_dim = 128, .warpgroups = 2, .tile_keys = 128, .slots = 5,
           .early_steps = 4, .staging_columns = 128, .q_in_registers = true, .plain_scores = true},
    Config{.head_dim = 128, .value_dim = 128, .warpgroups = 2, .tile_keys = 128, .slots = 5,
           .early_steps = 5, .staging_columns = 128},
    Config{.head_dim = 192, .value_dim = 128, .warpgroups = 2, .tile_keys = 96, .slots = 4,
           .early_steps = 3, .staging_columns = 128, .q_in_registers = true, .plain_scores = true},
    Config{.head_dim = 192, .value_dim = 192, .warpgroups = 2, .tile_keys = 96, .slots = 4,
           .early_steps = 6, .staging_columns = 128},
    Config{.head_dim = 256, .value_dim = 256, .warpgroups = 2, .tile_keys = 64, .slots = 5,
           .early_steps = 4, .staging_columns = 0},
    Config{.head_dim = 64, .value_dim = 64, .warpgroups = 3, .tile_keys = 128, .slots = 8,
           .early_steps = 4, .staging_columns = 64, .fp8 = true},
    Config{.head_dim = 128, .value_dim = 128, .warpgroups = 3, .tile_keys = 96, .slots = 8,
           .early_steps = 3, .staging_columns = 128, .fp8 = true},
    Config{.head_dim = 128, .value_dim = 128, .warpgroups = 2, .tile_keys = 128, .slots = 8,
           .early_steps = 2, .staging_columns = 128, .fp8 = true},
    Config{.head_dim = 256, .value_dim = 256, .warpgroups = 2, .tile_keys = 96, .slots = 5,
           .early_steps = 2, .staging_columns = 256, .fp8 = true},
    Config{.head_dim = 128, .value_dim = 128, .warpgroups = 2, .tile_keys = 128, .slots = 5,
           .early_steps = 4, .staging_columns = 128, .q_in_registers = true, .plain_scores = true,
           .unions = true},
    Config{.head_dim = 64, .value_dim = 64, .warpgroups = 3, .tile_keys = 128, .slots = 8,
           .early_steps = 8, .staging_columns = 64, .alibi = true},
    Config{.head_dim = 128, .value_dim = 128, .warpgroups = 2, .tile_keys = 128, .slots = 5,
           .early_steps = 4, .staging_columns = 128, .q_in_registers = true, .plain_scores = true,
           .alibi = true},
    Config{.head_dim = 256, .value_dim = 256, .warpgroups = 2, .tile_keys = 64, .slots = 5,
           .early_steps = 4, .staging_columns = 0, .alibi = true},
};
// clang-format on

}  // namespace foveal::gpu::dense
