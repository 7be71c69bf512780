// Every compiled instance of the kernel for medium lengths; each exists in fp16 and bf16. The build
// makes one source file for each line that starts with `Config{`.
#pragma once

#include <array>

namespace foveal::gpu::medium {

inline constexpr int kTileKeys = 64;
inline constexpr int kWidestMasked = 192;  // wider heads leave no shared memory for a mask

struct Config {
  int width = 0;         // smaller heads are padded with zeros by TMA
  int warpgroups = 0;    // consumers
  int stages = 0;        // each has a tile of K and one of V
  int query_slots = 0;   // tiles of 64 queries, which then hold the output
  bool biased = false;   // it serves only calls with an additive mask, and no other does
  bool dropout = false;  // the same for dropout
};

// A call takes the first that can serve it.
// clang-format off
inline constexpr std::array kConfigs{
    Config{.width = 32, .warpgroups = 4, .stages = 8, .query_slots = 11},
    Config{.width = 48, .warpgroups = 4, .stages = 8, .query_slots = 11},
    Config{.width = 64, .warpgroups = 4, .stages = 9, .query_slots = 9},
    Config{.width = 80, .warpgroups = 3, .stages = 4, .query_slots = 5},
    Config{.width = 96, .warpgroups = 3, .stages = 4, .query_slots = 5},
    Config{.width = 128, .warpgroups = 3, .stages = 4, .query_slots = 5},
    Config{.width = 192, .warpgroups = 2, .stages = 3, .query_slots = 3},
    Config{.width = 256, .warpgroups = 2, .stages = 2, .query_slots = 3},
    Config{.width = 32, .warpgroups = 4, .stages = 3, .query_slots = 8, .biased = true},
    Config{.width = 64, .warpgroups = 4, .stages = 3, .query_slots = 8, .biased = true},
    Config{.width = 128, .warpgroups = 2, .stages = 3, .query_slots = 4, .biased = true},
    Config{.width = 64, .warpgroups = 4, .stages = 9, .query_slots = 9, .dropout = true},
    Config{.width = 128, .warpgroups = 3, .stages = 4, .query_slots = 5, .dropout = true},
    Config{.width = 256, .warpgroups = 2, .stages = 2, .query_slots = 3, .dropout = true},
    Config{.width = 64, .warpgroups = 4, .stages = 3, .query_slots = 8, .biased = true, .dropout = true},
};
// clang-format on

}  // namespace foveal::gpu::medium
