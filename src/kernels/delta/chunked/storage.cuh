// What both chunked kernels keep in shared memory.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "core/views.h"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/records.h"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

inline constexpr int kStateWarps = kBlockValues / tile::kWarpRows;

using Four = tile::Vector<float, 4>;

// 16 numbers, arranged so that a thread reads those of its fragment's four columns at once.
struct ColumnFactors {
  Four by_lane[tile::kRowLanes];

  FOVEAL_DEVICE float& at(int column) {
    return by_lane[column % 8 / 2].elements[column / 8 * 2 + column % 2];
  }
};

// The rows of `readers`.
inline constexpr int kQueryRow = 0;
inline constexpr int kKeyRow = kChunkTokens;

// A chunk arrives raw, and is prepared in place. preparation.cuh defines the symbols.
template <int KeyDim, bool PerChannel>
struct ChunkTiles {
  static constexpr int kEndKeyRow = 0;

  tile::SharedTile<BFloat16, 2 * kChunkTokens, KeyDim> readers;  // Q e^G over K e^G
  union {
    // 16-bit gates land in the first. Then they hold K e^(G_end - G), and its rounding errors: when
    // a key repeats, those would pile up in the state, in directions that no later token corrects.
    tile::SharedTile<BFloat16, kChunkTokens, KeyDim> end_keys[2];
    tile::SharedTile<float, kChunkTokens, KeyDim> wide_gates;
  };

  FOVEAL_DEVICE auto& end_key_tile() { return end_keys[0]; }
};

// With a decay per head the tiles stay as they came, and the tokens' factors carry the decay.
template <int KeyDim>
struct ChunkTiles<KeyDim, false> {
  static constexpr int kEndKeyRow = kKeyRow;

  tile::SharedTile<BFloat16, 2 * kChunkTokens, KeyDim> readers;

  FOVEAL_DEVICE auto& end_key_tile() { return readers; }
};

template <int KeyDim, bool PerChannel>
struct alignas(128) ChunkFactors {
  union {
    ColumnFactors anchor_to_end[KeyDim / 16];     // see channel_decay.cuh
    Four system[kChunkTokens][kChunkTokens / 4];  // A, with the right-hand side on its diagonal
    TokenSquare transform[2];                     // T transposed, and its rounding errors
  };
  TokenSquare scores;                                 // P
  ColumnFactors decay[PerChannel ? KeyDim / 16 : 1];  // e^G_end; per head, only the first number
  ColumnFactors query_scale;
  ColumnFactors key_scale;      // negated
  ColumnFactors end_key_scale;  // only for a decay per head
};

// One head's rows of an input.
struct InputRows {
  const char* data;
  std::int64_t token_bytes;
  int row_bytes;  // 0 if the block reads none
};

// What preparers need of the block's item. In registers it would be spilled, and with so little L1
// left, every use would wait for L2.
struct alignas(16) RunFacts {
  TokenRange tokens;
  int batch;
  int head;
  int key_head;
  int first_row;
  int values;
  float rate;                   // exp(A_log)
  float head_bias;              // only for a decay per head
  TokenFactors* token_factors;  // of the first token, or null if the block stores none
};

template <int KeyDim, bool PerChannel, class SlotTiles, int Slots>
struct ChunkStorage {
  using Tiles = SlotTiles;
  using Factors = ChunkFactors<KeyDim, PerChannel>;
  static constexpr int kKeyDim = KeyDim;
  static constexpr bool kPerChannel = PerChannel;
  static constexpr int kSlots = Slots;

  Tiles tiles[Slots];
  Factors factors[Slots];
  Four gate_bias[KeyDim / 32][8];  // channel c is at [c / 32][c % 8], element c / 8 % 4
  InputRows inputs[5];             // see inputs.cuh
  RunFacts run;
};

// Calls `body` with a null pointer to the instance of Storage that serves the problem.
template <template <int, bool> class Storage, bool PerChannel, class Body>
void with_storage(const DeltaProblem& problem, const Body& body) {
  if (problem.key_dim <= 64) return body(static_cast<Storage<64, PerChannel>*>(nullptr));
  if (problem.key_dim <= 128) return body(static_cast<Storage<128, PerChannel>*>(nullptr));
  body(static_cast<Storage<kMaxDeltaHeadSize, PerChannel>*>(nullptr));
}

}  // namespace foveal::gpu::delta::chunked
