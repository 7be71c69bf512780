// Turns a block pattern into the summary that the dense kernel reads for a boolean mask.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "tile/key_bits.h"

namespace foveal::gpu {

// A summary has a bit for each key in each row of blocks, however few blocks are present. So a long
// pattern is digested one band of token tiles at a time, into the same memory.
class BlockDigest {
 public:
  // What its kernels read.
  struct Params {
    AttentionProblem problem{};
    tile::MaskSummary summary{};
    std::uint32_t* counter = nullptr;
    int batches = 1;  // these are 1 along an axis that broadcasts
    Divisor heads{};
    Divisor head_tiles{};
    int tile_heads = 1;
    Divisor group_head_tiles{};  // that share a KV head
    int tile_tokens = 1;
    int tile_keys = 1;
    int row_words = 0;
    TokenRange rows{};   // the band's, in `summary.visible`
    TokenRange tiles{};  // the band's
  };

  // The summary is for tiles of `tile_tokens` tokens by `tile_heads` heads, whose keys come
  // `tile_keys` at a time from key 0. It takes no more memory than q, k and v, unless a band would
  // then have fewer than `least_tiles` tiles.
  BlockDigest(const AttentionProblem& problem, int tile_tokens, int tile_heads, int tile_keys,
              int least_tiles, const Context& context);

  // Each band's summary sets it to 0, which saves its reader a launch.
  [[nodiscard]] std::uint32_t* counter() const { return params_.counter; }

  // Calls `launch(band, summary)` for each band of all the `tiles`; usually there is one.
  template <class Launch>
  void for_each_band(int tiles, void* stream, const Launch& launch) const {
    for (int first = 0; first < tiles; first += band_tiles_) {
      const TokenRange band{first, std::min(band_tiles_, tiles - first)};
      launch(band, summarize(band, stream));
    }
  }

 private:
  // Queues two kernels, which the next may overlap. Bands go in order, from tile 0.
  [[nodiscard]] tile::MaskSummary summarize(TokenRange band, void* stream) const;

  Params params_;
  int band_tiles_ = 0;
};

}  // namespace foveal::gpu
