// What the host hands to the chunked delta-rule kernels.
#pragma once

#include <cstdint>

#include "arch/runtime.h"
#include "core/delta_problem.h"
#include "core/merge_problem.h"
#include "core/views.h"

namespace foveal::gpu::delta::chunked {

inline constexpr int kChunkTokens = 16;
inline constexpr int kBlockValues = 128;  // rows of the state; a wider head takes several blocks
inline constexpr int kMaxKeyDim = 128;

// With few heads, a sequence is cut into equal slices, and a run of them is a segment. Any run of
// tokens maps a state S to S F + Z, so three launches replace one long walk:
//   opening  A block computes the first segment. Two more for each middle segment find its F and
//            Z, from its start to the end of each slice.
//   compose  chains those, which gives the true state before every later slice.
//   closing  A block computes each later slice; one of them lies past the last segment.
enum class Pass : std::uint8_t { whole, opening, closing };

struct Cut {
  int middle_segments = 0;
  int segment_slices = 1;

  [[nodiscard]] constexpr int later_slices() const { return middle_segments * segment_slices + 1; }
  [[nodiscard]] constexpr int slices() const {
    return middle_segments == 0 ? 1 : segment_slices + later_slices();
  }
};

constexpr RowsShape shape_of(const DeltaProblem& problem, int heads, int width) {
  return {problem.packed() ? 1 : problem.sequences, problem.tokens, heads, width};
}

struct Params {
  DeltaProblem problem{};  // its rows are aligned to 16 bytes
  Pass pass = Pass::whole;
  Cut cut{};
  int head_blocks = 1;  // in this pass, for each (sequence, value head)
  // Slot sequence * later_slices + i of these has Z and F up to the start of later slice i.
  StatePool starts{};
  StatePool transitions{};
};

constexpr arch::LaunchShape launch_shape(const Params& params, int threads, int shared_bytes) {
  return {.blocks = params.problem.sequences * params.problem.value_heads * params.head_blocks,
          .threads = threads,
          .shared_bytes = shared_bytes,
          .overlap_previous = params.pass == Pass::closing};
}

namespace sm80 {
// Defined in kernel.cuh, and compiled in kda.cu and gdn.cu.
template <bool PerChannel>
void launch_pass(const Params& params, void* stream);
}  // namespace sm80

// Turns each Z in `starts` into the true state.
void launch_compose(const Params& params, void* stream);

}  // namespace foveal::gpu::delta::chunked
