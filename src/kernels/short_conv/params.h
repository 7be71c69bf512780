// What the convolution's kernels get. A thread has a chunk of 16 bytes of each row, and a warp has
// a strip of 32 chunks. So the kernels need rows of whole, aligned chunks; states may be anywhere.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/short_conv_problem.h"
#include "kernels/common/audit/log.h"
#include "kernels/short_conv/tuning.h"

namespace foveal::gpu::conv {

inline constexpr int kChunkBytes = 16;
inline constexpr int kStripChunks = 32;
inline constexpr int kThreads = kWarps * kStripChunks;

// The audit's blocks come first. Then each group of kWarps runs has a block for each strip.
struct Grid {
  int audit_blocks = 0;
  int groups = 0;
  Divisor strips{};
  std::int64_t run_units = 0;
  float sequences_per_unit = 0;
  audit::Log log{};

  [[nodiscard]] constexpr int blocks() const { return audit_blocks + groups * strips.value(); }
};

enum class StateOrder : std::uint8_t {
  by_column,   // each column is a row of whole, aligned chunks
  by_channel,  // each channel's columns are adjacent, with no gap, in aligned chunks
  scattered,
};

struct StateOrders {
  StateOrder initial;
  StateOrder final;
};

struct ForwardParams {
  ShortConvProblem problem;
  StateOrders orders;
  Grid grid;
};

struct BackwardParams {
  ShortConvBackwardProblem problem;
  StateOrder order;  // of the initial state
  StateOrders gradient_orders;
  Grid grid;
  float* sums;  // [group, term, padded_channels]
  int padded_channels;
};

void launch_forward(const ForwardParams& params, void* stream);
void launch_backward(const BackwardParams& params, void* stream);

// Copies x's shape between any two layouts of one type.
void copy_tokens(const ShortConvProblem& problem, const ChannelRows& source,
                 const ChannelRows& target, void* stream);

}  // namespace foveal::gpu::conv
