// Stands in for Hopper's sources in a build without sm_90a, where `Target::hopper` is never true.
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/paged_problem.h"
#include "core/video_problem.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "kernels/backward/hopper/launch.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/dense/launch.h"
#include "kernels/paged/listed/params.h"
#include "kernels/paged/select/params.h"
#include "kernels/paged/single/launch.h"
#include "kernels/paged/united/launch.h"
#include "kernels/sparse/launch.h"

// NOLINTBEGIN(readability-named-parameter)
namespace foveal::gpu {
namespace {

[[noreturn]] void refuse() {
  throw Error(ErrorKind::runtime, "a kernel for sm_90a was chosen, but this build has none");
}

}  // namespace

void dense::launch(const AttentionProblem&, const Plan&, const Context&, const Pages&) { refuse(); }

bool sparse::suits(const AttentionProblem&, int, int, int) { return false; }
void sparse::launch(const AttentionProblem&, int, const Context&) { refuse(); }
void sparse::launch_video(const VideoProblem&, int, const Context&) { refuse(); }

bool backward::hopper::suits(const BackwardProblem&) { return false; }
void backward::hopper::launch(const BackwardProblem&, const RowTerms&, int, const Context&) {
  refuse();
}

bool paged::single::suits(const PagedProblem&) { return false; }
void paged::single::launch(const PagedProblem&, int, void*) { refuse(); }

paged::united::Outcome paged::united::launch(const PagedProblem&, int, int, const Context&) {
  refuse();
}
void paged::listed::hopper::launch_blocks(const BlockParams&, int, void*) { refuse(); }
void paged::select::hopper::launch_score(const ScoreParams&, int, void*) { refuse(); }
void delta::chunked::hopper::launch_pass(const Params&, void*) { refuse(); }

}  // namespace foveal::gpu
// NOLINTEND(readability-named-parameter)
