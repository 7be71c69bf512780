// What the host hands to the chunked delta-rule kernel.
#pragma once

#include <cstdint>

#include "arch/sm90/tensor_map.h"
#include "core/delta_problem.h"

namespace foveal::gpu::delta::chunked {

inline constexpr int kChunkTokens = 16;
inline constexpr int kBlockValues = 128;  // rows of the state; a wider head takes several blocks
inline constexpr int kMaxKeyDim = 128;

// With few heads, a sequence is cut into equal pieces, and a run of them is a segment. Any run of
// tokens maps a state S to S F + Z, so three launches replace one long walk:
//   opening  A block computes the first segment. Two more for each middle segment find its F and
//            Z, from its start to the end of each piece.
//   compose  chains those, which gives the true state before every later piece.
//   closing  A block computes each later piece; one of them lies past the last segment.
enum class Pass : std::uint8_t { whole, opening, closing };

struct Cut {
  int middle_segments = 0;
  int segment_pieces = 1;

  [[nodiscard]] constexpr int later_pieces() const { return middle_segments * segment_pieces + 1; }
  [[nodiscard]] constexpr int pieces() const {
    return middle_segments == 0 ? 1 : segment_pieces + later_pieces();
  }
};

struct Params {
  // See clipping_map.h.
  arch::TensorMap q_map{};
  arch::TensorMap k_map{};
  arch::TensorMap v_map{};
  arch::TensorMap gate_map{};  // only for a decay per channel
  arch::TensorMap out_map{};

  DeltaProblem problem{};
  Pass pass = Pass::whole;
  Cut cut{};
  int head_blocks = 1;  // in this pass, for each (sequence, value head)
  // Slot sequence * later_pieces + i of these has Z and F up to the start of later piece i.
  StatePool starts{};
  StatePool transitions{};
};

// Defined in kernel.cuh, and compiled in kda.cu and gdn.cu.
template <bool PerChannel>
void launch_pass(const Params& params, void* stream);

// Turns each Z in `starts` into the true state.
void launch_compose(const Params& params, void* stream);

}  // namespace foveal::gpu::delta::chunked
