// What the host hands to the kernel for short sequences.
#pragma once

#include <array>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "kernels/common/audit/sequences.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::forward::short_keys {

// Both head sizes are padded to the first of these that holds them.
inline constexpr std::array kWidths{32, 48, 64, 80, 96, 128};

inline constexpr int kWidestBiased = 64;

inline constexpr int kTaskRows = 16;   // of one head; a warp takes them
inline constexpr int kPieceKeys = 32;  // keys are padded to a multiple of it
inline constexpr int kLaneKeys = 8;    // neighbours that a thread has of each piece

inline constexpr int kItemBytes = 128;  // of shared memory, before the rows

// The registers decide.
constexpr int most_warps(int width) { return width <= 64 ? 8 : 4; }
constexpr int least_blocks(int width) { return width > 64 && width <= 96 ? 3 : 2; }

// An odd number of 16 bytes, so that eight rows meet all banks.
constexpr int row_bytes(int width) { return 2 * width + 16; }

// An item is some rows of a sequence, and a block takes one for some KV heads.
struct Plan {
  int width = 0;
  int warps = 0;
  int capacity = 0;  // keys in shared memory, of all heads together
  int block_heads = 1;
  Divisor head_blocks{};
  int item_tokens = 0;
  Divisor sequence_items{};  // 1 if packed
  // A packed sequence's later items. There is one for every `item_tokens` of the batch, or none if
  // another kernel serves the sequences that would have any.
  int later_items = 0;
  bool leaves_long = false;

  [[nodiscard]] constexpr int shared_bytes() const {
    return kItemBytes + (2 * capacity + warps * kTaskRows) * row_bytes(width);
  }
};

struct Params {
  // All rows are aligned to 16 bytes. A mask is a bias in fp32 or the inputs' type, whose keys are
  // adjacent and can be read up to a multiple of kLaneKeys.
  AttentionProblem problem{};
  Plan plan{};
  int group = 1;  // query heads to a KV head
  tile::LogitScale scale{};
  audit::Sequences audited{};
};

// Defined in kernel.cuh, and compiled in a file for each width.
template <int Width>
void launch_width(const Params& params, int blocks, void* stream);

}  // namespace foveal::gpu::forward::short_keys
