// What the steps of the recurrent backward pass share. core/delta_scans.h has the method.
#pragma once

#include <cstdint>

#include "core/delta_backward_problem.h"
#include "core/delta_scans.h"
#include "core/tile_slots.h"
#include "core/views.h"

namespace foveal::gpu::delta::backward::recurrent {

// The tokens that a scan loads at once, and whose sums over rows a thread holds in registers.
inline constexpr int kPieceTokens = 16;
static_assert(kDeltaChunkTokens % kPieceTokens == 0);

struct Params {
  DeltaBackwardProblem problem{};
  DeltaScans scans{};

  // In fp32. A row of q or k is normalised, and ends with one more number: its norm's factor.
  Rows queries{};
  Rows keys{};
  Rows decays{};  // exp(g)

  // Each piece's terms of a gradient that is wanted: [value head, channel of g, slot of `pieces`].
  TileSlots pieces{};
  float* a_log_terms = nullptr;
  float* dt_bias_terms = nullptr;
};

constexpr float* fp32_row(const Rows& rows, int batch, int token, int head) {
  return static_cast<float*>(rows.data) + rows.strides.offset(batch, token, head);
}

// The steps, in order. All but the scans need a sequence and a token.
void prepare_operands(const Params& params, void* stream);
void scan_both_ways(const Params& params, void* stream);
// It leaves u in place of the residuals, and d_v in place of d_u.
void find_value_gradients(const Params& params, void* stream);
void find_key_gradients(const Params& params, void* stream);

}  // namespace foveal::gpu::delta::backward::recurrent
