// Cuts a convolution's work into runs of equal cost, however long or short its sequences are.
//
// The work lies on a line, on which a token takes one unit, and each sequence takes a few more
// before its first token. A run is a stretch of that line, and has a piece of each sequence that it
// meets. Whatever the offsets and slots hold, pieces lie inside the tensors.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/short_conv_problem.h"
#include "core/views.h"

namespace foveal {

// About what it costs to start a sequence and to move its states, in tokens.
inline constexpr int kSequenceUnits = 4;

struct ConvRun {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

// The piece that `leads` a sequence alone reads and writes its states, so an update in place has no
// race. It has the first kMaxConvWidth tokens at least, so no other piece looks back into a state.
struct ConvPiece {
  int sequence = 0;
  int entry = 0;
  TokenRange tokens{};  // the whole sequence's
  int begin = 0;        // these two count from its first token
  int end = 0;
  bool leads = false;
  bool is_followed = false;  // by a piece of the next sequence, in the same run
  int slot = -1;             // of its states; negative for none
};

// Where a sequence starts on the line. `sequence` may be the number of sequences.
constexpr std::int64_t first_unit_of(const ShortConvProblem& problem, int sequence) {
  const std::int64_t tokens_before = problem.packed()
                                         ? problem.cu_seqlens.clamped(sequence, 0, problem.tokens)
                                         : std::int64_t{sequence} * problem.tokens;
  return tokens_before + std::int64_t{sequence} * kSequenceUnits;
}

constexpr std::int64_t units_of(const ShortConvProblem& problem) {
  return std::int64_t{problem.entries()} * problem.tokens +
         std::int64_t{problem.sequences} * kSequenceUnits;
}

// Negative for padding, and for a slot that the states do not have.
constexpr int slot_of(const ShortConvProblem& problem, int sequence) {
  const std::int64_t slot =
      problem.state_slots.present() ? problem.state_slots[sequence] : sequence;
  return slot >= 0 && slot < problem.state_count ? static_cast<int>(slot) : -1;
}

// `start` is the sequence's first unit, which is before the run's end. Bad offsets give no piece.
constexpr ConvPiece piece_of(const ShortConvProblem& problem, int sequence, std::int64_t start,
                             ConvRun run) {
  const std::int64_t first = problem.packed() ? problem.cu_seqlens[sequence] : 0;
  const std::int64_t end = problem.packed() ? problem.cu_seqlens[sequence + 1] : problem.tokens;
  if (first < 0 || end < first || end > problem.tokens) return {};
  const TokenRange tokens{static_cast<int>(first), static_cast<int>(end - first)};
  const auto cut_at = [&](std::int64_t unit) {
    const auto token = std::max(unit - start - kSequenceUnits, std::int64_t{kMaxConvWidth});
    return static_cast<int>(std::min(token, std::int64_t{tokens.count}));
  };
  const bool leads = start >= run.begin;
  return {.sequence = sequence,
          .entry = problem.packed() ? 0 : sequence,
          .tokens = tokens,
          .begin = leads ? 0 : cut_at(run.begin),
          .end = cut_at(run.end),
          .leads = leads,
          .is_followed =
              start + kSequenceUnits + tokens.count < run.end && sequence + 1 < problem.sequences,
          .slot = leads ? slot_of(problem, sequence) : -1};
}

// Calls `take(piece)` for each piece of a run, and `clear(token)` for each of its packed rows that
// no sequence owns. `sequence` is the last that starts at or before the run does, or else 0.
template <class Take, class Clear>
constexpr void walk_run(const ShortConvProblem& problem, ConvRun run, int sequence,
                        const Take& take, const Clear& clear) {
  std::int64_t start = first_unit_of(problem, sequence);
  const auto clear_units = [&](std::int64_t begin, std::int64_t end, int sequences_before) {
    const std::int64_t shift = std::int64_t{sequences_before} * kSequenceUnits;
    for (std::int64_t token = begin - shift;
         token < std::min(end - shift, std::int64_t{problem.tokens}); ++token) {
      clear(static_cast<int>(token));
    }
  };
  if (sequence == 0) clear_units(run.begin, std::min(start, run.end), 0);
  for (; sequence < problem.sequences && start < run.end;
       start = first_unit_of(problem, ++sequence)) {
    const ConvPiece piece = piece_of(problem, sequence, start, run);
    if (piece.leads || piece.begin < piece.end) take(piece);
  }
  if (problem.packed()) clear_units(std::max(start, run.begin), run.end, sequence);
}

}  // namespace foveal
