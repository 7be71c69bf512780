// Prefill with lists, for the tiles of tokens that choose alike: Hopper's dense kernel walks the
// union of their lists, and each token ignores what it did not choose.
#pragma once

#include "core/paged_problem.h"
#include "foveal/context.h"
#include "kernels/paged/topk_prefill/launch.h"
#include "kernels/paged/topk_prefill/sm90/unions/params.h"

namespace foveal::gpu::paged::unions {

// What the listed kernels must know.
struct Outcome {
  Items items{};  // absent if nothing was launched
  topk_prefill::Limits limits{};
};

// Writes some rows of the requests that have more than `short_rows`; the device decides which. The
// problem suits the listed kernels, which must write the rest.
Outcome launch(const PagedProblem& problem, int short_rows, int num_sms, const Context& context);

}  // namespace foveal::gpu::paged::unions
