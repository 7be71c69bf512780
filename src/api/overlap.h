// Whether strided views share memory. "No" is always right; "yes" may be wrong for layouts so
// tangled that telling would be slow. Slices, transposes and flips of one buffer are told exactly.
#pragma once

#include "api/argument.h"

namespace foveal::api {

bool may_overlap_itself(const Argument& view);
bool may_overlap(const Argument& first, const Argument& second);

// Whether the two name the same elements in the same order.
bool same_view(const Argument& first, const Argument& second);

}  // namespace foveal::api
