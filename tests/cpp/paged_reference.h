// The calls on a paged cache by their definitions, in fp64. The rows have offsets.
#pragma once

#include <cstdint>
#include <vector>

#include "foveal/paged.h"
#include "reference.h"

namespace foveal::test {

// Fills `out` and `lse`.
Expected reference_paged_attention(const PagedAttentionArgs& args);

// The unforced scores of the blocks that a token can see.
std::vector<double> reference_scores(const SelectBlocksArgs& args, std::int64_t token,
                                     std::int64_t head);

std::vector<double> with_forcing(std::vector<double> scores, const Selection& selection);
std::vector<double> reference_list(std::vector<double> scores, const Selection& selection);

}  // namespace foveal::test
