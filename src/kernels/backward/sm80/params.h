#pragma once

#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/views.h"
#include "kernels/common/row_terms.h"
#include "kernels/common/score_scale.h"
#include "kernels/masks/pair_bits.h"
#include "kernels/masks/tile_meetings.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::backward::sm80 {

inline constexpr int kTileRows = PairDigest::kTileTokens;  // that a block owns
inline constexpr int kStepRows = 32;  // that stream past them at a time: a word of bits
inline constexpr int kThreads = 128;

// A block of single_pass.cu.
inline constexpr int kSinglePassKeys = 128;
inline constexpr int kSinglePassWidth = 128;
inline constexpr int kSinglePassThreads = 256;

// The gradients that one launch finds. It owns queries for the first, and keys for the others.
enum class Pass : std::uint8_t { kQueries, kKeysAndValues, kKeys, kValues };

// The unit of an asynchronous copy, so that a step's terms may start at any row.
struct alignas(16) PaddedTerm {
  RowTerm term;
  float reference = 0;  // what a large LSE was lowered by, and the row's logits must be
};

// A bit for each of 32 rows.
struct alignas(8) RowBits {
  std::uint32_t active;  // it is not idle
  std::uint32_t large;   // its LSE is
};

// The row terms, for the pass in which queries stream.
struct StreamedTerms {
  PaddedTerm* terms = nullptr;
  RowBits* bits = nullptr;
  int heads = 0;
  int head_words = 0;  // the last is all zeros
  // After Hopper's kernels: their results stand unless one of these is raised.
  bool* alarms = nullptr;
  int alarm_count = 0;

  [[nodiscard]] constexpr std::int64_t first_word(int batch, int head) const {
    return (std::int64_t{batch} * heads + head) * head_words;
  }

  [[nodiscard]] constexpr RowBits* bits_of(int batch, int head) const {
    return bits + first_word(batch, head);
  }

  [[nodiscard]] constexpr PaddedTerm* terms_of(int batch, int head) const {
    return terms + first_word(batch, head) * kStepRows;
  }
};

// The fp32 sums of d_q in a single pass. Each instruction adds to 128 adjacent bytes, since they
// lie as [batch, head, run of tokens, group of 8 channels, side, token of the run, pair of
// channels].
struct QuerySums {
  static constexpr int kRunTokens = 8;
  static constexpr int kRunFloats = kRunTokens * kSinglePassWidth;

  float* data = nullptr;
  int heads = 0;
  int head_runs = 0;

  [[nodiscard]] constexpr float* of_token(int batch, int head, int token) const {
    const auto place = static_cast<unsigned>(token);
    const std::int64_t run = (std::int64_t{batch} * heads + head) * head_runs + place / kRunTokens;
    return data + run * kRunFloats + std::int64_t{place % kRunTokens} * 4;
  }

  static constexpr int offset_of(int group, int side) {
    return (2 * group + side) * kRunTokens * 4;
  }
};

// The two tensors of one side, or their gradients.
struct Side {
  Rows scored{};  // q or k
  Rows valued{};  // d_out or v
};

struct Params {
  AttentionProblem problem{};
  Side owned{};
  Side streamed{};
  Side results{};
  RowTerms terms{};
  StreamedTerms streamed_terms{};
  PairBits pairs{};
  TileMeetings meetings{};  // after Hopper's kernels, these stand in for the pairs' words
  RowScalars d_lse{};
  RowScalars sink_shares{};
  RowScalars lifts{};

  tile::LogitScale scale{};
  bool rounds_scores = false;
  ScoreScale coarse_scale{problem.head_dim};  // for those
  bool plain_logits = true;                   // no cap, bias, ALiBi or rounding

  Divisor group{};  // query heads for each KV head
  Divisor heads{};  // owned
  Divisor tiles{};  // in this launch
  int first_tile = 0;
  int items = 0;
  // Blocks that share a tile's steps. Each has results of its own, `split_batches` further on.
  Divisor splits{};
  int split_batches = 0;

  // Only for a single pass.
  QuerySums query_sums{};
  Divisor tail_lines{};  // of tiles, each of one batch entry and head
};

// The kernel checks it.
constexpr int most_shared_bytes(int width) { return width * (width > 128 ? 384 : 256) + 3072; }

// Each is instantiated in a file of its own. Above 128, keys and values take a pass each.
template <int Width>
void launch_instance(bool owns_keys, const Params& params, int blocks, void* stream);
void launch_single_pass(const Params& params, void* stream);

}  // namespace foveal::gpu::backward::sm80
