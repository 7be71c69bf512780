// The loader warp: streams each work item's tiles of K, of the bias and of V into the ring.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/tma.cuh"
#include "core/geometry.h"
#include "kernels/forward/sm90/dense/holes.cuh"
#include "kernels/forward/sm90/dense/storage.cuh"
#include "kernels/forward/sm90/medium/key_tiles.cuh"
#include "kernels/forward/sm90/medium/params.h"
#include "kernels/forward/sm90/medium/storage.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::medium {

template <class Shared>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const Params& params, Shared& shared) : params_(params), shared_(shared) {}

  FOVEAL_DEVICE void run() {
    if (Shared::kBiased || params_.mask_summary.seen.words != nullptr) {
      arch::wait_for_previous_kernel();  // which may be writing the summary
      dense::for_each_work(shared_, [&](const Work& work) { load_item<true>(work); });
    } else {
      dense::for_each_work(shared_, [&](const Work& work) { load_item<false>(work); });
    }
    if (!Shared::kValuesApart && arch::elect_one())
      arch::arrive_expecting(shared_.kv_ring.full[at_.slot], value_bytes_);
  }

 private:
  using Tile = typename Shared::KeyTile;
  // Long enough for the planner to draw a ticket and read a sequence's lengths.
  static constexpr int kNoticeTiles = 3;

  template <bool Masked>
  FOVEAL_DEVICE void load_item(const Work& work) {
    KeyTiles<Masked> tiles(params_, work);
    const Span own = keys_of_flag(work);
    bool asks = params_.tickets_drawn != nullptr && ticket_item_ == 0;
    if (++ticket_item_ == params_.ticket_items) ticket_item_ = 0;
    Note upcoming = tiles.next();
    do {
      const Note note = upcoming;
      upcoming = tiles.next();
      if (asks && upcoming.first_key < work.key_begin + kNoticeTiles * kTileKeys) {
        if (arch::elect_one()) arch::arrive(shared_.work_wanted);
        asks = false;
      }
      const std::uint32_t flags =
          note.flags | (upcoming.first_key < work.key_begin ? Note::kLast : 0);
      const int key = own_flag() == Note::kSeesNext ? upcoming.first_key : note.first_key;
      const bool hides = own_flag() == Note::kPlain && (flags & Shared::kHides) != 0;
      const std::uint32_t all_flags =
          arch::ballot((key >= own.begin && key < own.end && !hides) || (flags & own_flag()) != 0);
      load_keys_and_values<Masked>(work, {note.first_key, all_flags});
    } while (upcoming.first_key >= work.key_begin);
  }

  template <bool Masked>
  FOVEAL_DEVICE void load_keys_and_values(const Work& work, Note note) {
    int bytes = note.first_key < work.key_begin ? 0 : static_cast<int>(sizeof(Tile));
    arch::BoxOrigin origin = origin_of(work, note.first_key);
    if constexpr (Shared::kValuesApart) shared_.kv_ring.wait_empty(at_);
    if (arch::elect_one()) {
      arch::Barrier& full = shared_.kv_ring.full[at_.slot];
      shared_.notes[at_.slot] = note;
      if (bytes > 0) load_tile(shared_.keys[at_.slot], params_.k_map, origin, full);
      arch::arrive_expecting(full, value_bytes_ + bytes + load_bias(work, note, full));
    }

    const auto keys_at = at_.take();
    const auto values_at = Shared::kValuesApart ? keys_at : at_;
    auto& ring = Shared::kValuesApart ? shared_.value_ring : shared_.kv_ring;
    Tile& values = shared_.values[values_at.slot];
    ring.wait_empty(values_at);
    if (Masked && (note.flags & Note::kHoles) != 0) [[unlikely]] {
      load_holed_values(values, work, note.first_key, origin);
      bytes = 0;
    }
    if (arch::elect_one()) {
      if (bytes > 0) load_tile(values, params_.v_map, origin, ring.full[values_at.slot]);
      if (Shared::kValuesApart) arch::arrive_expecting(ring.full[values_at.slot], bytes);
    }
    if (!Shared::kValuesApart) value_bytes_ = bytes;
  }

  // Lane i works out bit i of a note's flags.
  FOVEAL_DEVICE static std::uint32_t own_flag() { return 1U << tile::lane_index() % 8; }

  // Where a tile must start to get this lane's flag.
  [[nodiscard]] FOVEAL_DEVICE Span keys_of_flag(const Work& work) const {
    const int first = tile::lane_index() / 8 * params_.plan.warpgroup_tokens;
    const int end = std::min(first + params_.plan.warpgroup_tokens, work.tokens);
    const int live_end = std::min(end, work.live_tokens);
    if (live_end <= first || own_flag() > Note::kPlain) return {};
    if (own_flag() <= Note::kSeesNext) {
      return {std::max(work.key_begin, work.window_begin + first - kTileKeys + 1),
              std::min(work.key_end, work.window_end + live_end - 1)};
    }
    if (live_end < end || (own_flag() == Note::kPlain && params_.transforms_scores)) return {};
    return {work.window_begin + end - 1,
            std::min(work.key_end, work.window_end + first) - kTileKeys + 1};
  }

  // Keys past the item's last arrive as zeros.
  FOVEAL_DEVICE static arch::BoxOrigin origin_of(const Work& work, int first_key) {
    const int keys = std::min(work.key_end - first_key, int{kTileKeys});
    const int end = work.kv_origin + first_key - work.key_begin + keys;
    return {{0, work.kv_head, kTileKeys - keys, end, work.kv_batch}};
  }

  FOVEAL_DEVICE void load_holed_values(Tile& values, const Work& work, int first_key,
                                       arch::BoxOrigin origin) {
    if (arch::elect_one()) {
      arch::arrive_expecting(shared_.holed_tile_landed, sizeof(Tile));
      load_tile(values, params_.v_map, origin, shared_.holed_tile_landed);
    }
    const std::uint32_t real = tile::every_eighth_bit(
        summary_row(params_, work, params_.mask_summary.seen), first_key + tile::lane_index() % 8);
    arch::wait(shared_.holed_tile_landed, holed_tiles_.take().lap_parity);
    dense::clear_holes(values, [&](int /*key*/) { return real; });
  }

  // Returns the bytes that it asked for.
  FOVEAL_DEVICE int load_bias(const Work& work, Note note, arch::Barrier& landed) {
    if constexpr (Shared::kBiased) {
      if ((note.flags & Note::kMasked) == 0) return 0;
      arch::BoxOrigin origin{{note.first_key, work.first_token, work.first_head, work.q_batch, 0}};
      const int row_tiles = shared_.seats[&work - shared_.work].row_tiles;
#pragma unroll
      for (int row_tile = 0; row_tile < Shared::kWarpgroups; ++row_tile) {
        if (row_tile < row_tiles)
          arch::load_box(&shared_.bias[at_.slot][row_tile], params_.bias_map, origin, landed);
        origin.at[1] += tile::kWarpgroupRows;
      }
      return row_tiles * static_cast<int>(sizeof(typename Shared::BiasTile));
    }
    return 0;
  }

  const Params& params_;
  Shared& shared_;
  tile::RingCursor<Shared::kStages> at_;  // it is free, and may have its V already
  int value_bytes_ = 0;                   // that are on their way there
  int ticket_item_ = 0;
  tile::RingCursor<1> holed_tiles_;
};

}  // namespace foveal::gpu::medium
