// A unit is some neighbouring tokens of one request. Laid end to end, the units' steps are cut into
// equal shares, and a block takes one share for one set of heads. Its part of a unit is a piece.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/latent_problem.h"
#include "kernels/common/audit/log.h"

namespace foveal::gpu::latent {

inline constexpr int kWarps = 4;  // that plan and load
inline constexpr int kThreads = kWarps * 32;
inline constexpr int kNarrowBlocksPerSm = 2;
inline constexpr int kStepKeys = 32;
inline constexpr int kRowStep = 8;  // a narrow tile's rows are 1, 2 or 4 times this
inline constexpr int kWideRows = 64;

// Starting and finishing a unit take about as long as this many steps.
inline constexpr int kUnitCost = 1;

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
  int least_steps_shift;  // a share of fewer steps than 2^shift does not pay
  int regular_cost;       // of every unit, if the host knows it; or else 0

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

namespace sm80 {

// One for each kind of cache in sm80/formats.h.
template <class Format>
void launch_pieces(const Params& params, void* stream);

}  // namespace sm80

void launch_merge(const Params& params, int num_sms, void* stream);

}  // namespace foveal::gpu::latent
