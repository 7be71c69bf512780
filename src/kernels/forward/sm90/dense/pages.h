#pragma once

#include "core/paged_problem.h"
#include "kernels/common/unions.h"
#include "kernels/forward/sm90/dense/config.h"

namespace foveal::gpu::dense {

constexpr bool reads_pages(const Config& config) { return !config.fp8; }

// Makes a call's K and V the pages of a 16-bit cache, and its sequences the batch's requests.
struct Pages {
  // A lane of the loader looks up each box of a tile.
  static constexpr int kLeastBoxKeys = 4;

  int box_keys = 0;    // a power of two that divides a page and a tile; 0 without pages
  int short_rows = 0;  // a packed request of at most this many rows gets no work items
  PagedBatch batch{};
  Unions unions{};  // without them, a token sees all its request's keys in its window

  [[nodiscard]] constexpr bool present() const { return box_keys != 0; }
};

}  // namespace foveal::gpu::dense
