// Stands in for Hopper's sources in a build without sm_90a, where `Target::sm90` is never true.
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/paged_problem.h"
#include "core/video_problem.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "kernels/backward/sm90/launch.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/forward/sm90/block_sparse/launch.h"
#include "kernels/forward/sm90/dense/launch.h"
#include "kernels/indexer/params.h"
#include "kernels/paged/decode/sm90/launch.h"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/sm90/unions/launch.h"

// NOLINTBEGIN(readability-named-parameter)
namespace foveal::gpu {
namespace {

[[noreturn]] void refuse() {
  throw Error(ErrorKind::runtime, "a kernel for sm_90a was chosen, but this build has none");
}

}  // namespace

void dense::launch(const AttentionProblem&, const Plan&, const Context&, const Pages&) { refuse(); }

bool block_sparse::suits(const AttentionProblem&, int, int, int) { return false; }
void block_sparse::launch(const AttentionProblem&, int, const Context&) { refuse(); }
void block_sparse::launch_video(const VideoProblem&, int, const Context&) { refuse(); }

bool backward::sm90::suits(const BackwardProblem&) { return false; }
void backward::sm90::launch(const BackwardProblem&, const RowTerms&, int, const Context&) {
  refuse();
}

bool paged::decode::sm90::suits(const PagedProblem&) { return false; }
void paged::decode::sm90::launch(const PagedProblem&, int, void*) { refuse(); }

paged::unions::Outcome paged::unions::launch(const PagedProblem&, int, int, const Context&) {
  refuse();
}
void paged::topk_prefill::sm90::launch_blocks(const BlockParams&, int, void*) { refuse(); }
void indexer::sm90::launch_score(const ScoreParams&, int, void*) { refuse(); }
void delta::chunked::sm90::launch_pass(const Params&, void*) { refuse(); }

}  // namespace foveal::gpu
// NOLINTEND(readability-named-parameter)
