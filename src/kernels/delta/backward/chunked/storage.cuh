#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/memory.cuh"
#include "core/half.h"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/place.cuh"
#include "kernels/delta/chunked/records.h"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/elements.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::backward::chunked {

// A token reads the state twice: by its query for the output, and by its key for the update.
enum Reader : std::uint8_t { kByQuery, kByKey };

inline constexpr int kBlocks = kHalfTokens / kSquareSide;  // of 16 tokens, in a half
inline constexpr int kGroups = kHalfTokens / 8;

// A reader's pairs of tokens: three squares within each half, and four across the two.
inline constexpr int kWithinSquares = 3;
inline constexpr int kFirstAcross = kHalves * kWithinSquares;
inline constexpr int kPairSquares = kFirstAcross + kBlocks * kBlocks;

constexpr int square_within(int half, int later_block, int earlier_block) {
  return kWithinSquares * half + later_block + earlier_block;
}

constexpr int square_across(int later_block, int earlier_block) {
  return kFirstAcross + kBlocks * later_block + earlier_block;
}

using Two = tile::Vector<float, 2>;

// A number for each token.
struct alignas(Two) PerToken {
  float numbers[kTokens];

  FOVEAL_DEVICE float& at(int token) { return numbers[token]; }

  // Of an even token and the next.
  [[nodiscard]] FOVEAL_DEVICE Two pair(int token) const {
    return tile::load_vector<2>(numbers + token);
  }
};

// A half's dO and Z are neighbours, so that one product takes both.
constexpr int gradient_row(int reader, int half, int block = 0) {
  return kHalfTokens * (2 * half + reader) + kSquareSide * block;
}

// All that the sums over values need.
template <int Values>
struct ValuePanel {
  static constexpr int kSteps = Values / kSquareSide;

  tile::SharedTile<BFloat16, 2 * kTokens, Values> gradients;  // dO and Z; see `gradient_row`
  Square updates[kSteps][kRecordChunks];
  Square states[2][kSteps][kHalfWarps];  // S, and E
};

using KeyTile = tile::SharedTile<BFloat16, kTokens, kPartKeys>;

// Each input's gradient takes its place.
template <bool PerChannel>
struct KeyPanel {
  KeyTile inputs[2];  // q, and k, by reader
};

template <>
struct KeyPanel<true> {
  KeyTile inputs[2];
  union {
    KeyTile narrow_gates;
    tile::SharedTile<float, kTokens, kPartKeys> wide_gates;
  };
};

// With room for both panels, each loads while the other is in use. Otherwise they take turns.
template <bool PerChannel, bool Roomy>
struct Panels {
  ValuePanel<128> values;
  KeyPanel<PerChannel> keys;
  GateWords activated_gates[kBlockGateWords];
};

template <bool PerChannel>
struct Panels<PerChannel, false> {
  union {
    ValuePanel<64> values;
    KeyPanel<PerChannel> keys;
  };
};

// What both kinds of decay need.
struct PairStorage {
  TokenSquare pairs[2][kPairSquares];  // dP, and dB, by reader
  TokenFactors token_factors[kTokens];
  PerToken scales[2];  // m, and -n
  PerToken squared_norms[2];
  PerToken alignments[2][kHalfWarps];  // each warp's q . d_q, and k . d_k, over the squared length
  Itinerary itinerary;
};

struct HeadStorage : PairStorage {
  PerToken exponents;             // G, in base 2
  PerToken start_scales[2];       // the reader's scale, times e^G
  PerToken end_scales;            // e^(G_end - G)
  PerToken own_scores;            // dP's diagonal
  PerToken paths[2][kHalfWarps];  // each warp's net and final ones; see head_terms.cuh
};

struct ChannelStorage : PairStorage {
  arch::Bytes16 levels[4][tile::kWarpThreads];  // each lane's constants; see levels.cuh
  float gate_biases[kPartKeys];
  float rate;  // exp(A_log)
  // Each half's sums of the paths that cross all of the other's gates.
  float crossing_paths[kHalves][kPartKeys];
};

// With `Fine`, d_g is rounded less often, which makes up for the rounding of fp16 inputs to bf16.
template <bool PerChannel, bool Roomy, bool Fine = false>
struct Storage : std::conditional_t<PerChannel, ChannelStorage, HeadStorage> {
  Panels<PerChannel, Roomy> panels;

  static constexpr bool kPerChannel = PerChannel;
  static constexpr bool kRoomy = Roomy;
  static constexpr bool kFine = Fine;
  static constexpr int kPanelSteps = decltype(panels.values)::kSteps;
};

}  // namespace foveal::gpu::delta::backward::chunked
