#pragma once

#include <optional>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/outputs.h"
#include "core/video_problem.h"
#include "foveal/context.h"
#include "foveal/video.h"

namespace foveal::api {

// As AttentionCall, for `video_sparse_attention`.
class VideoCall {
 public:
  VideoCall(const VideoSparseAttentionArgs& args, VideoProblem& problem);

  [[nodiscard]] Backend finish(const Outputs& outputs, const std::optional<Argument>& selected,
                               const Context& context) const;

  // Checks the shape and the type of the argument `fine`.
  [[nodiscard]] Argument fine(const Tensor& tensor) const;

  Argument q;
  Argument k;
  Argument v;

 private:
  const VideoSparseAttentionArgs* args_;
  VideoProblem* problem_;
};

}  // namespace foveal::api
