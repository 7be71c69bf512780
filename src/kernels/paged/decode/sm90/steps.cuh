// Which steps a warp takes. Each lane looks after one entry of the list.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/match.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/geometry.h"
#include "core/paged_problem.h"
#include "kernels/common/audit/log.h"
#include "kernels/paged/decode/sm90/params.h"
#include "kernels/paged/decode/sm90/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm90 {

struct Steps {
  std::uint32_t lanes;  // whose entries the warp takes
  int page;
  Span keys;        // those of the step that the token sees
  bool lacks_page;  // the warp would take this lane's entry, but the cache has no such page
};

// Takes the lowest lane out of a set.
FOVEAL_DEVICE int take_lane(std::uint32_t& lanes) {
  const int lane = arch::lowest_bit(lanes);
  lanes &= lanes - 1;
  return lane;
}

class StepFinder {
 public:
  // Starts the loads, which make one trip to DRAM together. The table's entries depend on the
  // list's, so each thread loads one from a sector of the table, and that brings them all to L1.
  FOVEAL_DEVICE StepFinder(const Lookup& lookup, const Role& role)
      : lookup_(lookup), role_(role), guessed_column_(arch::thread_index() * kSectorColumns) {
    const int lane = tile::lane_index();
    const bool works = arch::thread_index() < kWarps * tile::kWarpThreads;
    const unsigned entry = role.token * lookup.list_token_stride +
                           role.kv_head * lookup.list_head_stride + lane * lookup.entry_stride;
    length_ = works ? lookup.lengths[role.token * lookup.length_stride] : 0;
    entry_ = works && lane < lookup.entries ? lookup.lists[entry] : -1;
    guessed_page_ = works && guessed_column_ < lookup.columns ? page_at(guessed_column_) : -1;
  }

  [[nodiscard]] FOVEAL_DEVICE Steps find() const {
    const int lane = tile::lane_index();
    // `Request::visible_keys` in 32 bits, since the first copy waits for this.
    const int end = std::min(std::max(length_, 0), lookup_.columns * kListBlockKeys);
    const int begin = std::max(end - 1 - lookup_.window_left, 0);
    const auto blocks = ceil_div<unsigned>(end, kListBlockKeys);
    const bool live = std::max<unsigned>(entry_, lookup_.stops_at_live_count ? lane : 0) < blocks;
    const int block = live ? entry_ : -1;
    const bool own = live && (lane & (role_.cluster_blocks - 1)) == role_.rank;
    // A load whose result is never used would be dropped.
    const int page = own && block != guessed_column_ ? page_at(block) : guessed_page_;
    const bool first = (arch::matching_lanes(block) & ((1U << lane) - 1)) == 0;

    // The scout's block is -1, so its range is empty but ends within the step.
    const int first_key = block * kListBlockKeys + (role_.warp & (kWarps - 1)) * kStepKeys;
    const Span keys{std::max(begin - first_key, 0), std::min(end - first_key, int{kStepKeys})};
    const bool in_cache = static_cast<unsigned>(page) < static_cast<unsigned>(lookup_.pages);
    const bool wanted = own && first && keys.begin < keys.end;
    return {arch::ballot(wanted && in_cache), page, keys, wanted && !in_cache};
  }

  // It loads nothing.
  FOVEAL_DEVICE void audit(const Steps& steps, const audit::Log& log) const {
    using enum audit::Fault;
    const bool bad_length =
        static_cast<unsigned>(length_) > static_cast<unsigned>(lookup_.columns * kListBlockKeys);
    const int least_keys = lookup_.stops_at_live_count ? tile::lane_index() * kListBlockKeys : 0;
    const bool bad_entry = entry_ >= lookup_.columns && length_ > least_keys;
    log.record_if(bad_length || bad_entry || steps.lacks_page, bad_length  ? seq_lens
                                                               : bad_entry ? paged_blocks
                                                                           : block_table);
  }

 private:
  static constexpr int kSectorColumns = 8;

  [[nodiscard]] FOVEAL_DEVICE int page_at(int column) const {
    return lookup_.table[role_.token * lookup_.table_stride + column * lookup_.column_stride];
  }

  const Lookup& lookup_;
  const Role& role_;
  int guessed_column_;
  int guessed_page_;
  int entry_;
  int length_;
};

}  // namespace foveal::gpu::paged::decode::sm90
