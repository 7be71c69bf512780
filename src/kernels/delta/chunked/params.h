// What the host hands to the chunked delta-rule kernel.
#pragma once

#include <cstdint>

#include "arch/sm90/tensor_map.h"
#include "core/delta_problem.h"

namespace foveal::gpu::delta::chunked {

inline constexpr int kChunkTokens = 16;
inline constexpr int kBlockValues = 128;  // rows of the state; a wider head takes several blocks
inline constexpr int kMaxKeyDim = 128;

// With few heads, a sequence is cut into segments. A segment maps a state S to S F + Z, so:
//   opening  runs the first segment, and finds F and Z of each one in the middle, side by side;
//   (compose.cu then chains them, giving each segment its true initial state)
//   closing  runs the later segments.
enum class Pass : std::uint8_t { whole, opening, closing };

struct Params {
  // See clipping_map.h.
  arch::TensorMap q_map{};
  arch::TensorMap k_map{};
  arch::TensorMap v_map{};
  arch::TensorMap gate_map{};  // only for a decay per channel
  arch::TensorMap out_map{};

  DeltaProblem problem{};
  Pass pass = Pass::whole;
  int segments = 1;
  int head_blocks = 1;  // in this pass, for each (sequence, value head)
  // Slot sequence * (segments - 1) + segment of these has the segment's Z and F.
  StatePool ends{};
  StatePool transitions{};
};

// Defined in kernel.cuh, and compiled in kda.cu and gdn.cu.
template <bool PerChannel>
void launch_pass(const Params& params, void* stream);

// Turns each middle segment's Z into the true state at its end.
void launch_compose(const Params& params, void* stream);

}  // namespace foveal::gpu::delta::chunked
