#pragma once

#include <cstdint>

#include "core/backward_problem.h"
#include "foveal/context.h"
#include "kernels/common/row_terms.h"
#include "kernels/common/target.h"
#include "kernels/masks/tile_marks.h"

namespace foveal::gpu::backward::sm80 {

// Video attention's coarse stage rounds its scores to the inputs' type, before and after the scale.
enum class Scores : std::uint8_t { kExact, kRounded };

// `run_passes` for any problem and any GPU. Its results always repeat bit for bit.
void launch(const BackwardProblem& problem, const RowTerms& terms, const Target& target,
            const Context& context, Scores scores = Scores::kExact);

// Hopper's kernels fail on a row whose LSE is large, or whose dS overflows fp16. This queues
// kernels that look for one, and then find every gradient again. Without one, they end at once.
void launch_after_hopper(const BackwardProblem& problem, const RowTerms& terms,
                         const TileMarks& marks, int num_sms, const Context& context);

}  // namespace foveal::gpu::backward::sm80
