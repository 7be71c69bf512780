// What one block does: a run of one sequence's tokens, for one value head.
#pragma once

#include <algorithm>

#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/views.h"
#include "foveal/delta_rule.h"
#include "kernels/delta/chunked/params.h"

namespace foveal::gpu::delta::chunked {

struct Item {
  int sequence = 0;
  int head = 0;
  int first_slice = 0;
  int slices = 1;
  int slice_chunks = 0;
  int first_value = 0;
  int values = 0;         // rows of the state
  int tokens_before = 0;  // in the sequence
  TokenRange tokens{};
  bool has_output = true;         // whether it starts from the true state
  bool finds_transition = false;  // it starts from the identity, and takes v as zero

  FOVEAL_DEVICE explicit Item(const Params& params) {
    const DeltaProblem& problem = params.problem;
    // Heads go fastest: they read neighbouring memory.
    const auto block = static_cast<unsigned>(arch::block_index());
    head = static_cast<int>(block % problem.value_heads);
    const int role = static_cast<int>(block / problem.value_heads % params.head_blocks);
    sequence = static_cast<int>(block / problem.value_heads / params.head_blocks);
    if (params.pass == Pass::whole) first_value = role * kBlockValues;
    if (params.pass == Pass::closing) first_slice = params.cut.segment_slices + role;
    if (params.pass == Pass::opening) {
      slices = params.cut.segment_slices;
      first_slice = (role + 1) / 2 * slices;
      has_output = role == 0;
      finds_transition = role > 0 && role % 2 == 0;
    }
    values = finds_transition ? problem.key_dim
                              : std::min(problem.value_dim - first_value, int{kBlockValues});

    const TokenRange all = problem.tokens_of(sequence);
    const int multiple = problem.chunk_states.present() ? kDeltaChunkTokens : kChunkTokens;
    const int slice_tokens = (ceil_div(all.count, params.cut.slices()) + multiple - 1) & -multiple;
    slice_chunks = slice_tokens / kChunkTokens;
    tokens_before = std::min(first_slice * slice_tokens, all.count);
    tokens = {all.first + tokens_before,
              std::min(slices * slice_tokens, all.count - tokens_before)};
  }

  [[nodiscard]] FOVEAL_DEVICE int chunks() const { return ceil_div(tokens.count, kChunkTokens); }

  [[nodiscard]] FOVEAL_DEVICE TokenRange chunk(int index) const {
    return {tokens.first + index * kChunkTokens,
            std::min(tokens.count - index * kChunkTokens, int{kChunkTokens})};
  }

  [[nodiscard]] FOVEAL_DEVICE int state_warpgroups() const { return ceil_div(values, 64); }
};

}  // namespace foveal::gpu::delta::chunked
