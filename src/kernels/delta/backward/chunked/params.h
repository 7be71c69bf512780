// What the host hands to the kernels that turn both scans' records into gradients.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/delta_scans.h"
#include "foveal/delta_rule.h"
#include "kernels/common/route.h"
#include "kernels/common/target.h"
#include "kernels/delta/chunked/launch.h"
#include "kernels/delta/chunked/records.h"

namespace foveal::gpu::delta::backward::chunked {

using namespace delta::chunked;  // NOLINT(google-build-using-namespace): the same family

// A warp takes 16 key channels of one half of a record's tokens.
inline constexpr int kTokens = kDeltaChunkTokens;
inline constexpr int kHalves = 2;
inline constexpr int kHalfTokens = kTokens / kHalves;
inline constexpr int kHalfWarps = 8;
inline constexpr int kWarps = kHalves * kHalfWarps;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kPartKeys = kHalfWarps * kSquareSide;  // a wider head goes in parts
inline constexpr int kMostParts = kMaxDeltaHeadSize / kPartKeys;

// A block's fp32 d_q and d_k of one part, while it goes through a group of value heads.
inline constexpr int kPartSums = 2 * kPartKeys * kTokens;

// Eight of a thread's gates in fp16; see channel_terms.cuh.
struct alignas(16) GateWords {
  std::uint32_t words[4];
};

inline constexpr int kBlockGateWords = kTokens * kPartKeys / 8;

// What the main kernel moves. The letters are those of kernel.cuh.
enum Array : std::uint8_t {
  kQueryRows,
  kKeyRows,
  kGateRows,
  kOutputGradients,  // dO
  kValueGradients,   // Z
  kUpdates,          // U
  kStates,           // S
  kStateGradients,   // E
  kTokenFactors,
  kQueryGradients,
  kKeyGradients,
  kGateGradients,
  kHalfValueGradients,  // d_v, if it is fp16
  kArrays
};

// An array has a row for each token, or some rows for each record. Rows go in chunks of 16 bytes.
struct ArrayLayout {
  char* data = nullptr;
  std::int64_t outer_bytes = 0;  // between batch entries, or between records
  std::int64_t head_bytes = 0;
  std::uint32_t row_bytes = 0;
  std::uint16_t record_rows = 0;  // 0 for a row for each token
  std::uint16_t chunks = 0;
  std::uint16_t part_chunks = 0;  // 0 if every part has the same
  bool has_key_heads = false;
};

// What the main kernel leaves of a record and value head, for the gradients that each token has
// once.
struct TokenSums {
  float diagonal[kTokens];  // that dB would have
  // Only for a decay per head; see head_terms.cuh.
  float net_paths[kTokens];
  float final_paths[kTokens];
  // Each warp's terms of d_a_log. With a decay per head, its paths from S to E.
  float totals[kMostParts][kWarps];
};

struct GradientParams {
  DeltaBackwardProblem problem{};  // its rows are aligned to 16 bytes
  ArrayLayout arrays[kArrays]{};
  int records = 0;
  Divisor heads{};          // of q and k
  Divisor batch_records{};  // of one batch entry
  int group = 1;            // value heads to a key head
  int parts = 1;
  float* sums = nullptr;                 // [block, part]; only for groups and for wide heads
  GateWords* activated_gates = nullptr;  // [block]; only where shared memory has no room for them
  const TokenFactors* token_factors = nullptr;
  TokenSums* token_sums = nullptr;
  // A row for each half of a record: the terms of d_dt_bias, and then those of d_a_log. Null if
  // neither is wanted.
  float* parameter_terms = nullptr;

  [[nodiscard]] constexpr std::int64_t state_of(int record, int head) const {
    return std::int64_t{record} * problem.forward.value_heads + head;
  }

  [[nodiscard]] constexpr int bias_terms() const {
    return problem.forward.value_heads * gate_width(problem.forward);
  }

  [[nodiscard]] constexpr int terms_per_row() const {
    return bias_terms() + problem.forward.value_heads;
  }

  [[nodiscard]] constexpr float* terms_of(std::int64_t record, int half) const {
    return parameter_terms + (kHalves * record + half) * terms_per_row();
  }
};

// Defined in kernel.cuh, and compiled in a file for each instance. storage.cuh explains `Roomy`.
template <bool PerChannel, bool Roomy>
void launch_gradients(const GradientParams& params, int blocks, void* stream);

void launch_token_gradients(const GradientParams& params, void* stream);
void launch_parameter_sums(const GradientParams& params, void* stream);

// One architecture's.
struct BackwardKernels {
  using Launch = void (*)(const GradientParams&, int, void*);

  const Kernels& scans;
  Launch per_channel;
  Launch per_head;
  bool roomy;
};

bool fits(const DeltaBackwardProblem& problem, const Target& target);

void launch(const DeltaBackwardProblem& problem, const Call& call, const BackwardKernels& kernels);

}  // namespace foveal::gpu::delta::backward::chunked
