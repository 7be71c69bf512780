// The tiles of queries that one of the one-pass kernel's items may meet.
#pragma once

#include "arch/sm80/thread.cuh"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/one_pass_storage.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/masks/tile_meetings.h"

namespace foveal::gpu::backward::sm90 {

// A group's heads share one walk, unless the mask tells them apart.
template <bool General>
class ItemWalk {
 public:
  FOVEAL_DEVICE static bool has_mask(const OnePassParams& params) {
    return General && params.meetings.present();
  }

  FOVEAL_DEVICE static int count(const OnePassParams& params) {
    return General && params.meetings.heads > 1 ? params.group_heads : 1;
  }

  FOVEAL_DEVICE ItemWalk(const OnePassParams& params, const KeyItem& item, int walk_idx)
      : indices_(item.reach) {
    const TileMeetings& meetings = params.meetings;
    if (has_mask(params)) {
      const int head = item.place.head * params.group_heads + walk_idx;
      run_ = meetings.of_keys(meetings.unit(item.query_batch, head), item.first_tile);
      if (run_.is_list()) indices_ = {0, run_.count};
    }
    if (params.parts.value() == 1) return;
    const int share = (indices_.size() + params.parts.value() - 1) / params.parts;
    const int first = indices_.begin + item.part * share;
    indices_ = Span{first, first + share}.within(indices_);
  }

  [[nodiscard]] FOVEAL_DEVICE Span indices() const { return indices_; }

  [[nodiscard]] FOVEAL_DEVICE int tile_at(int index) const {
    return run_.is_list() ? run_.at(index)->tile : index;
  }

  // Its `tile` is the bias's.
  [[nodiscard]] FOVEAL_DEVICE Meeting meeting_at(int index, int key_tile) const {
    if (run_.first == nullptr) return {Meeting::kWhole};
    const Meeting meeting = run_.at(index)[key_tile];
    return {meeting.bits, run_.is_list() ? -1 : meeting.tile};
  }

  // A chain's last item rounds every tile of d_q, so it skips none.
  [[nodiscard]] FOVEAL_DEVICE bool stops_at(int index, const KeyItem& item) const {
    return item.link == KeyItem::Link::kLast || meeting_at(index, 0).bits != Meeting::kHidden ||
           meeting_at(index, 1).bits != Meeting::kHidden;
  }

 private:
  MeetingRun run_;
  Span indices_;
};

}  // namespace foveal::gpu::backward::sm90
