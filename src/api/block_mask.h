#pragma once

#include "api/argument.h"
#include "api/index_values.h"
#include "api/outputs.h"
#include "core/attention_problem.h"
#include "core/block_pattern.h"
#include "foveal/block_mask.h"

namespace foveal::api {

// For a problem whose sizes and sequences are set.
BlockPattern pattern_of(const BlockMask& mask, const AttentionProblem& problem,
                        const Outputs& outputs);

// Gives a pattern that has its rows the lists in `indices`: [B or 1, H or 1, rows, any].
void set_lists(BlockPattern& pattern, const Argument& indices, const AttentionProblem& problem);

// Checks what the index tensors of a mask hold, once `pattern_of` has accepted it.
void check_block_values(const BlockMask& mask, const BlockPattern& pattern,
                        const IndexReader& reader);

// The same for lists that `set_lists` has accepted, under their argument's name.
void check_list_values(const char* name, const Tensor& indices, const Tensor* counts,
                       const BlockPattern& pattern, const IndexReader& reader);

}  // namespace foveal::api
