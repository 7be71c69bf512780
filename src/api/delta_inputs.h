// The checks that the delta rule's forward and backward passes share.
#pragma once

#include <array>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/outputs.h"
#include "core/delta_problem.h"
#include "foveal/delta_rule.h"

namespace foveal::api {

inline constexpr std::array kSavedTypes{DType::bfloat16};

// Fills a problem in two steps, between which the caller adds its outputs.
class DeltaInputs {
 public:
  // Sets q, k, v and the sizes.
  DeltaInputs(const DeltaRuleArgs& args, DeltaProblem& problem);

  // Sets the gates, the sequences and the options. Every input must be apart from `outputs`.
  void finish(const Outputs& outputs) const;

  Argument q;
  Argument k;
  Argument v;

 private:
  const DeltaRuleArgs* args_;
  DeltaProblem* problem_;
};

StatePool pool_of(const Argument& states, const DeltaProblem& problem);

// `remedy` finishes the error's sentence.
void require_state_for_each(const char* name, const StatePool& states, const DeltaProblem& problem,
                            const char* remedy = "");

// Refuses a call with a pool or with drafts. `reason` finishes the error's sentence.
void require_no_slots(const DeltaRuleArgs& args, const char* reason);

// The problem must have its inputs.
void set_saved(DeltaProblem& problem, const Argument& saved, Backend backend);

}  // namespace foveal::api
