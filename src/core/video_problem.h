// A call of `video_sparse_attention`, after validation.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/tiling.h"
#include "core/views.h"

namespace foveal {

// A tile's mean is over its real tokens, and 0 if it has none. A key tile without tokens has the
// score -inf. In padded tiles, padded query rows are computed like real ones.
struct VideoProblem {
  // Sizes, q, k, v, out and the scale, with no other option. `blocks` has its block sizes, rows and
  // columns, but no key sizes; it has lists only if the caller chose the tiles.
  AttentionProblem attention{};
  Tiling queries{};
  Tiling keys{};

  bool selects = false;
  int topk = 0;                      // at most keys.count
  std::int32_t* selected = nullptr;  // if wanted; lists of topk adjacent entries
  Strides selected_strides{};        // `token` steps through query tiles

  Rows gate{};  // of q's type, with adjacent channels; its other strides may be 0
  Rows fine{};  // if kept: the fine stage's output, of q's type. A backward pass reads it.
};

}  // namespace foveal
