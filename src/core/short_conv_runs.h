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
  int read_slot = -1;  // of the states; negative for none
  int written_slot = -1;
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

// `start` is the sequence's first unit, which is before the run's end.
constexpr ConvPiece piece_of(const ShortConvProblem& problem, int sequence, std::int64_t start,
                             ConvRun run) {
  const std::int64_t named =
      problem.state_slots.present() ? problem.state_slots[sequence] : sequence;
  const IndexVector& offsets = problem.cu_seqlens;
  const TokenRange tokens = token_range(offsets, sequence, problem.tokens);
  const bool has_good_offsets =
      !problem.packed() ||
      (offsets[sequence] == tokens.first && offsets[sequence + 1] == tokens.first + tokens.count);
  const auto cut_at = [&](std::int64_t unit) {
    const auto token = std::max(unit - start - kSequenceUnits, std::int64_t{kMaxConvWidth});
    return static_cast<int>(std::min(token, std::int64_t{tokens.count}));
  };
  const bool leads = start >= run.begin;
  const int slot =
      leads && named >= 0 && named < problem.state_count ? static_cast<int>(named) : -1;
  return {.sequence = sequence,
          .entry = problem.packed() ? 0 : sequence,
          .tokens = tokens,
          .begin = leads ? 0 : cut_at(run.begin),
          .end = cut_at(run.end),
          .leads = leads,
          .read_slot = slot,
          .written_slot = has_good_offsets ? slot : -1};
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
