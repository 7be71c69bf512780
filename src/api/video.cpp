#include "foveal/video.h"

#include <array>
#include <optional>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/outputs.h"
#include "api/video_call.h"
#include "core/video_problem.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

constexpr std::array kInt32Only{DType::int32};

void run(const VideoSparseAttentionArgs& args, const Context& context) {
  VideoProblem problem;
  const VideoCall call(args, problem);
  Outputs outputs(call.q);
  problem.attention.outputs =
      outputs.add_softmax(call.q.shape().values, &args.out, pointer_to(args.lse), nullptr);
  std::optional<Argument> selected;
  if (args.selected) selected = outputs.add(Argument({"selected"}, *args.selected, kInt32Only));
  if (args.fine) problem.fine = outputs.add(call.fine(*args.fine)).rows(true);
  const Backend backend = call.finish(outputs, selected, context);

  if (call.q.empty()) return;
  if (backend == Backend::gpu) {
    gpu::video_sparse_attention(problem, context);
  } else {
    cpu::video_sparse_attention(problem);
  }
}

}  // namespace
}  // namespace api

void video_sparse_attention(const VideoSparseAttentionArgs& args, const Context& context) {
  api::run(args, context);
}

}  // namespace foveal
