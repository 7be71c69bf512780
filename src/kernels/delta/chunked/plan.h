// How the chunked kernels share sequences among blocks. The host plans batches of equal lengths,
// and plan.cu ragged ones, by the same estimate.
//
// A block walks one head through a run of tokens. With few heads that leaves SMs idle, so a long
// sequence is cut into a first run and some slices. Any run maps a state S to S F + Z, so three
// launches replace the one long walk:
//   opening  walks each first run, and finds the F and Z of each slice but the last.
//   compose  chains those, which gives the true state before every slice.
//   closing  walks the slices.
//
// Where a cut would not pay, a sequence may be halved instead. Two blocks then walk all its tokens,
// each with half of the state's rows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/arithmetic.h"
#include "core/delta_problem.h"
#include "core/views.h"

namespace foveal::gpu::delta::chunked {

inline constexpr int kChunkTokens = 16;

// What a plan needs to know of the call and its kernels. Lengths count units.
struct Work {
  int num_sms = 0;
  int unit_tokens = kChunkTokens;  // sequences are cut only at multiples of it
  int task_blocks = 1;             // for all the heads of one run
  int map_tasks = 1;               // that find one slice's F and Z
  float chunk_time = 1;            // of a walk, in microseconds
  float map_time = 1;              // of a map's task, against a walk of the same tokens
  float map_start = 0;             // what a map takes beyond that, in microseconds
  float half_time = 1;             // of a walk with half of the rows, against a whole one
  int most_slices = 0;             // of the whole batch
  int few_tokens = -1;             // a sequence of at most this many goes token by token

  [[nodiscard]] constexpr int units_of(int tokens) const { return ceil_div(tokens, unit_tokens); }

  [[nodiscard]] constexpr float walk_time(std::int64_t units) const {
    const int unit_chunks = unit_tokens / kChunkTokens;
    return chunk_time * static_cast<float>(units * unit_chunks);
  }
};

// By default nothing is cut or halved.
struct Cut {
  static constexpr int kNever = std::numeric_limits<int>::max();

  int first_units = kNever;
  int slice_units = 1;       // at most
  int whole_units = kNever;  // longer sequences are halved

  [[nodiscard]] constexpr bool halves(int units) const { return units > whole_units; }

  [[nodiscard]] constexpr int slices_of(int units) const {
    return units > first_units ? ceil_div(units - first_units, slice_units) : 0;
  }
};

inline constexpr int kCandidates = 256;

// The first candidate changes nothing, and the next three halve ever more sequences. The others
// give the longest ever more slices, and a first run that lasts for one or more waves of maps.
constexpr Cut candidate(int index, int longest, const Work& work) {
  const int count = index / 4;
  if (count == 0 && index > 0 && work.half_time < 1) {
    const float share = 1 - (1 - work.half_time) * static_cast<float>(index) / 3;
    return {.whole_units = static_cast<int>(share * static_cast<float>(longest))};
  }
  const int slices = count <= 32 ? count : 3 * count - 64;
  const int waves = index % 4 == 3 ? 5 : index % 4 + 1;
  const float parts = static_cast<float>(slices) + static_cast<float>(waves) * work.map_time;
  const float lead = static_cast<float>(waves) * work.map_start / work.walk_time(1);
  const int slice_units = static_cast<int>((static_cast<float>(longest) - lead) / parts + 0.7F);
  const int first_units = longest - slices * slice_units;
  return slices > 0 && slice_units > 0 && first_units > 0 ? Cut{first_units, slice_units} : Cut{};
}

// A batch's time under a cut, in microseconds.
class Estimate {
 public:
  constexpr Estimate(const Work& work, Cut cut) : work_(work), cut_(cut) {}

  constexpr void add(int units, int sequences = 1) {
    if (cut_.halves(units)) {
      const float half = kStart + work_.half_time * work_.walk_time(units);
      halves_ += std::int64_t{2} * sequences;
      first_runs_ += 2 * half * static_cast<float>(sequences);
      longest_run_ = std::max(longest_run_, half + kLeastGain);
      return;
    }
    const int slices = cut_.slices_of(units);
    const int first_units = std::min(units, cut_.first_units);
    add_whole(std::int64_t{first_units} * sequences, sequences);
    longest_run_ = std::max(longest_run_, kStart + work_.walk_time(first_units));
    longest_chain_ = std::max(longest_chain_, slices);
    slices_ += std::int64_t{slices} * sequences;
    chains_ += slices > 0 ? sequences : 0;
  }

  // Short sequences, with `units` among them.
  constexpr void add_whole(std::int64_t units, int sequences) {
    first_runs_ += work_.walk_time(units) + kStart * static_cast<float>(sequences);
  }

  // Sequences that go token by token.
  constexpr void add_few(int sequences) { first_runs_ += kFew * static_cast<float>(sequences); }

  [[nodiscard]] constexpr float time() const {
    if (halves_ * work_.task_blocks > work_.num_sms) return kInfinity;
    const float share = static_cast<float>(work_.task_blocks) / static_cast<float>(work_.num_sms);
    if (slices_ == 0) return std::max(longest_run_, first_runs_ * share);

    if (slices_ > work_.most_slices) return kInfinity;
    const auto slices = static_cast<int>(slices_);
    const int spare_sms = work_.num_sms - chains_ * work_.task_blocks;
    if (spare_sms <= 0) return kInfinity;
    const int maps = (slices - chains_) * work_.map_tasks;
    const float map = kStart + work_.map_start + work_.map_time * work_.walk_time(cut_.slice_units);
    const float opening = std::max({longest_run_, waves(maps, spare_sms) * map,
                                    (first_runs_ + static_cast<float>(maps) * map) * share});
    const float closing =
        waves(slices, work_.num_sms) * (kStart + work_.walk_time(cut_.slice_units));
    return opening + chaining(slices) + closing;
  }

 private:
  // Measured on an H100.
  static constexpr float kStart = 14;       // a block's start and end
  static constexpr float kFew = 4;          // the same for a head that goes token by token
  static constexpr float kLeastGain = 3;    // for which a batch is worth planning
  static constexpr float kLaunches = 7;     // the two later ones
  static constexpr float kLink = 1;         // composing one slice
  static constexpr float kLateFill = 7;     // if closing blocks must wait for compose's SMs
  static constexpr int kComposeBlocks = 8;  // for each block of a run

  // The time between the two passes.
  [[nodiscard]] constexpr float chaining(int slices) const {
    const auto links = static_cast<float>(longest_chain_ - 1);
    const bool crowded = waves(slices + kComposeBlocks * chains_, work_.num_sms) > 1;
    return kLaunches + kLink * links + (crowded ? kLateFill : 0);
  }

  [[nodiscard]] constexpr float waves(int tasks, int sms) const {
    return static_cast<float>(ceil_div(tasks * work_.task_blocks, sms));
  }

  Work work_;
  Cut cut_;
  float first_runs_ = 0;
  float longest_run_ = 0;
  std::int64_t halves_ = 0;
  std::int64_t slices_ = 0;
  int chains_ = 0;
  int longest_chain_ = 0;
};

// A sequence's slices. The state before slice i has slot `first_slot + i` of the scratch pool.
struct Chain {
  int first_slot = 0;
  int slices = 0;
};

// A run of a sequence, for all heads.
struct alignas(16) Task {
  static constexpr int kFirstRun = -1;
  static constexpr int kAllRows = -1;

  int sequence = -1;    // none: its blocks have nothing to do
  TokenRange tokens{};  // of the whole sequence
  int initial_slot = kNoSlot;
  int final_slot = kNoSlot;
  int first_entry = 0;  // the sequence's, in chunk_states
  int first_units = 0;
  Chain chain{};
  // The slice. In the opening pass it is multiplied by `map_tasks`, and counts those.
  int part = kFirstRun;
  int half = kAllRows;  // or 0 or 1
};

struct Plan {
  Work work{};
  int opening_tasks = 0;
  int closing_tasks = 0;
  int chains = 0;

  // For equal lengths: each sequence is halved, or has some slices after a share of its tokens.
  bool halves = false;
  int slices = 0;
  float first_share = 1;

  // For ragged ones: the opening tasks and then the closing ones, and the chains. Each list may
  // end in empty entries.
  Task* tasks = nullptr;
  Chain* chain_list = nullptr;

  [[nodiscard]] constexpr Chain chain(int index) const {
    return chain_list != nullptr ? chain_list[index] : Chain{index * slices, slices};
  }
};

}  // namespace foveal::gpu::delta::chunked
