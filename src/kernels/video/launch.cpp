#include "kernels/video/launch.h"

#include <string>

#include "core/attention_problem.h"
#include "core/fine_stage.h"
#include "core/tiling.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "kernels/common/aligned_gradients.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/launch.h"
#include "kernels/common/mappable_inputs.h"
#include "kernels/common/route.h"
#include "kernels/video/coarse.h"

namespace foveal::gpu::video {
namespace {

void launch(const VideoProblem& problem, const Call& call) {
  const Context& context = call.context;
  const FineStage sizes{problem.attention};
  const Route<FineStage>& route = choose(call.routes.fine_stage, sizes, call.target);
  constexpr int kLargestHead = 128;
  const int head_dim = problem.attention.head_dim;
  if (!route.fits(sizes, call.target) || head_dim > kLargestHead) {
    throw Error(ErrorKind::not_implemented,
                "k has " + std::to_string(problem.attention.kv_tokens) + " tokens with heads of " +
                    std::to_string(head_dim) +
                    "; on the GPU, video_sparse_attention takes 1 to 2^24 - 1 tokens with heads "
                    "of up to 128");
  }
  VideoProblem video = problem;
  AttentionProblem& fine = video.attention;
  fine = with_mappable_inputs(fine, context);
  const Rows gate =
      video.gate.data != nullptr ? mappable(video.gate, fine.out_shape(), context) : Rows{};

  const CoarseResults coarse = run_coarse(video, context);
  fine.k = coarse.k;
  fine.v = coarse.v;
  fine.blocks = coarse.blocks;
  fine.blocks.key_sizes = video.keys.sizes;
  const ResultRows kept(problem.fine, fine.out_shape(), context);
  route.run(
      {fine, video.keys.is_raster() ? video.keys : Tiling{}, {coarse.output, gate, kept.rows()}},
      call.unaudited());
  kept.deliver(context);
  audit::launch(problem, {call.log, audit::Start::early, call.target.num_sms, context.stream});
}

}  // namespace

const Route<VideoProblem> kForward{"video", Needs::blocks | Needs::lse, nullptr, launch};

}  // namespace foveal::gpu::video
