// A unit is some neighbouring tokens of one request. Laid end to end, the units' steps are cut into
// equal shares, and a block takes one share for one set of heads. Its part of a unit is a piece.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/latent_problem.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu::latent::sm80 {

inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * 32;
inline constexpr int kBlocksPerSm = 2;
inline constexpr int kStepKeys = 32;
inline constexpr int kRowStep = 8;  // a tile's rows are 1, 2 or 4 times this

// Of a row's keys so far. Logits are in base 2, and the weights are 2^(logit - reference).
struct alignas(16) RowState {
  float reference;
  float sum;
  float largest;
};

// A unit whose pieces must be joined. Piece i is in share first_share + i.
struct alignas(16) SplitUnit {
  int first_token;
  int tokens;  // 0 in an entry that stands for no unit
  int first_share;
  int pieces;
};

struct Params {
  LatentProblem problem;
  int tile_rows;
  Divisor tile_heads;   // row r is the unit's token r / tile_heads
  Divisor unit_tokens;  // at most
  Divisor head_sets;
  int most_shares;
  int busy_shares;        // they reach every SM
  int least_share_steps;  // below which a split does not pay

  // These are null if no unit may be split. A unit's entry is that of its first token, or else of
  // its first share.
  SplitUnit* split_units;
  bool entries_are_tokens;
  RowState* partial_states;
  float* partial_values;
  audit::Log log;

  // A share may end one unit, and then begin another.
  [[nodiscard]] constexpr int partial_slot(int share, bool begins_unit) const {
    return begins_unit ? most_shares + share : share;
  }

  [[nodiscard]] constexpr std::int64_t partial_row(int slot, int head_set, int row) const {
    return (std::int64_t{slot} * head_sets.value() + head_set) * tile_rows + row;
  }
};

// One for each kind of cache. See formats.h.
template <class Format>
void launch_pieces(const Params& params, void* stream);

void launch_merge(const Params& params, int num_sms, void* stream);

}  // namespace foveal::gpu::latent::sm80
