#pragma once

#include "core/delta_problem.h"
#include "foveal/context.h"
#include "kernels/common/route.h"
#include "kernels/common/target.h"
#include "kernels/delta/chunked/params.h"

namespace foveal::gpu::delta::chunked {

// One architecture's.
struct Kernels {
  void (*launch_pass)(const Params&, void*);
  void (*describe)(const Params&, Work&);  // where they differ from the portable ones; or null
};

namespace sm80 {
extern const Kernels kKernels;
}
namespace sm90 {
extern const Kernels kKernels;
}

// Whether the chunked kernels take these sizes.
bool takes(const DeltaProblem& problem);

// And whether they have enough tokens to gain by it, or must save them for the backward pass.
bool fits(const DeltaProblem& problem, const Target& target);

// With the inputs copied to scratch memory where they are not aligned.
DeltaProblem with_aligned_inputs(DeltaProblem problem, const Context& context);

// Plans and queues a scan. `params` has all that precedes its pass.
void scan(Params params, const Call& call, const Kernels& kernels);

void launch(const DeltaProblem& problem, const Call& call, const Kernels& kernels);

}  // namespace foveal::gpu::delta::chunked
