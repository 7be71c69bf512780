#pragma once

#include <cstdint>

#include "core/latent_problem.h"
#include "kernels/latent/params.h"
#include "kernels/latent/pieces.cuh"
#include "kernels/latent/rows.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"

namespace foveal::gpu::latent::sm90 {

inline constexpr int kStages = 5;
inline constexpr int kQueryStages =
    kWideRows / kStepKeys;              // a piece's queries come ahead of its keys
inline constexpr int kValueGroups = 2;  // warpgroups
inline constexpr int kValueWarps = kValueGroups * tile::kWarpgroupWarps;
inline constexpr int kGroupChannels = kLatentChannels / kValueGroups;
inline constexpr int kHeldChannels = 384;  // of the queries, in registers; the rest do not fit
inline constexpr int kLoaderBarrier = 1;
inline constexpr int kScorerBarrier = 2;

struct PieceNote {
  Piece piece;
  RowNotes<kWideRows> rows;
};

// Half and BFloat16 lie alike.
struct Storage {
  using Stage = tile::SharedTile<Half, kStepKeys, kLatentChannels + kRopeChannels>;

  Stage stages[kStages];
  tile::SharedTile<Half, kWideRows, kLatentChannels + kRopeChannels - kHeldChannels> q_rest;
  tile::SharedTile<Half, kWideRows, 2 * kStepKeys> weights;  // of both slots

  // For the values so far. After a piece's last weights, one more slot has only these.
  float factors[2][kWideRows];
  std::uint32_t seen_keys[kStages];  // a bit for each
  PieceNote notes[2];
  Share share;
  tile::Ring<kStages> stage_ring;
  tile::Ring<2> weight_ring;
  tile::Ring<2> note_ring;
};

}  // namespace foveal::gpu::latent::sm90
