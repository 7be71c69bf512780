// Video Sparse Attention by its definition: in fp64, but for the roundings of means and scores.
#pragma once

#include <vector>

#include "foveal/video.h"

namespace foveal::test {

// Each is in the row-major order of its output.
struct ExpectedVideo {
  std::vector<double> out;
  std::vector<double> selected;
};

ExpectedVideo reference_video(const VideoSparseAttentionArgs& args);

}  // namespace foveal::test
