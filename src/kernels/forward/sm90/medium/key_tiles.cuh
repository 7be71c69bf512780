// The tiles of keys that a work item visits, from its last back to its first. They are aligned to
// its first key. With a mask, those that no row sees are left out.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "kernels/forward/sm90/medium/params.h"
#include "kernels/forward/sm90/medium/storage.cuh"
#include "tile/key_bits.h"
#include "tile/masks.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::medium {

// A whole warp runs it. After the last tile comes one that lies before the item's keys.
template <bool Masked>
class KeyTiles {
 public:
  FOVEAL_DEVICE KeyTiles(const Params& params, const Work& work)
      : begin_(work.key_begin), end_(work.key_end), index_(ceil_div(end_ - begin_, +kTileKeys)) {
    if constexpr (Masked) {
      const tile::MaskSummary& summary = params.mask_summary;
      row_ = summary_row(params, work,
                         tile::lane_index() < kSpanWords ? summary.seen : summary.unchanged);
      upcoming_bits_ = load_span((index_ - 1) >> kSpanShift);
    }
  }

  FOVEAL_DEVICE Note next() {
    if constexpr (Masked) {
      while (index_ > 0) {
        if (--index_ >> kSpanShift != span_) {
          span_ = index_ >> kSpanShift;
          bits_ = upcoming_bits_;
          upcoming_bits_ = load_span(span_ - 1);
        }
        const int first_key = begin_ + index_ * kTileKeys;
        const std::uint32_t keys = ~tile::every_eighth_from(first_key + word(), end_) & 0xFF;
        const std::uint32_t own = bits_ >> index_ % (1 << kSpanShift) * 8;
        if ((arch::ballot((own & keys) != 0) & kSeenLanes) == 0) continue;
        const std::uint32_t lacking = arch::ballot((~own & keys) != 0);
        return {first_key, ((lacking & kSeenLanes) != 0 ? Note::kHoles : 0) |
                               (lacking != 0 ? Note::kMasked : 0)};
      }
      index_ = 0;
    }
    return {begin_ + --index_ * kTileKeys, 0};
  }

 private:
  static constexpr int kSpanWords = tile::kSpanWords;
  static constexpr int kSpanShift = 2;  // one load brings the summary of four tiles
  static_assert(kTileKeys << kSpanShift == tile::kSpanKeys);
  // They read which keys are seen, and the others which are unchanged.
  static constexpr std::uint32_t kSeenLanes = (1U << kSpanWords) - 1;

  FOVEAL_DEVICE static int word() { return tile::lane_index() % kSpanWords; }

  [[nodiscard]] FOVEAL_DEVICE std::uint32_t load_span(int span) const {
    const int key = std::min(begin_ + span * tile::kSpanKeys + word(), end_ - 1);
    return span < 0 ? 0 : tile::every_eighth_bit(row_, key);
  }

  int begin_;
  int end_;
  int index_;  // of the latest tile
  const std::uint32_t* row_ = nullptr;
  int span_ = -1;
  std::uint32_t bits_ = 0;
  std::uint32_t upcoming_bits_ = 0;
};

}  // namespace foveal::gpu::medium
