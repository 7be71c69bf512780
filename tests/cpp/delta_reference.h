// The delta rule by its definition, in fp64.
#pragma once

#include <vector>

#include "foveal/delta_rule.h"

namespace foveal::test {

// What each output must hold after the call, in row-major order. It is empty for one that is
// absent, and a state that must not be written keeps its present value.
struct ExpectedDelta {
  std::vector<double> out;
  std::vector<double> final_state;
  std::vector<double> chunk_states;
  std::vector<double> step_states;
};

// A slot out of range counts as a negative one, as it does on a GPU.
ExpectedDelta reference_delta_rule(const DeltaRuleArgs& args);

}  // namespace foveal::test
