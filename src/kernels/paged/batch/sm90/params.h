// What the host hands to the kernels that serve a whole batch without lists.
//
// A job is a request, or the prefix that a group of requests share. Its rows are the query heads of
// one KV head, for each of its tokens in turn. A unit is a tile of those rows for one KV head, and
// an item is a unit with a piece of its keys. A job is narrow if one tile holds all its rows.
#pragma once

#include <cstdint>

#include "arch/sm90/tensor_map.h"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "kernels/common/audit/log.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::paged::batch {

inline constexpr int kTileRows = 128;
inline constexpr int kGrain = 32;          // keys, the unit of costs and of cuts
inline constexpr int kMostRequests = 512;  // in one launch
inline constexpr int kMostGroups = 128;
inline constexpr int kMostGroupedTokens = 1024;
inline constexpr int kMostMemberRows = kTileRows / 2;  // larger requests gain little from a group
inline constexpr int kLeastSharedKeys = 256;
inline constexpr int kSlotsPerBlock = 5;  // for partial results

struct Config {
  int head_dim = 0;  // smaller heads are padded with zeros
  int tile_keys = 0;
  int slots = 0;        // 16-bit tiles of K or V in shared memory
  int stages = 0;       // FP8 tiles
  int loaders = 0;      // warps
  int early_steps = 0;  // of P V, 16 keys each, that go before the next Q K^T
};

constexpr Config config_for(int head_dim, bool fp8) {
  if (head_dim <= 64) return fp8 ? Config{64, 128, 4, 8, 2, 4} : Config{64, 192, 8, 0, 6, 6};
  const int padded = head_dim <= 96 ? 96 : 128;
  if (head_dim <= 128)
    return fp8 ? Config{padded, 128, 4, 4, 2, 4} : Config{padded, 128, 6, 0, 4, 4};
  return fp8 ? Config{256, 32, 4, 8, 1, 2} : Config{256, 64, 4, 0, 2, 4};
}

// A request's first `keys` keys are in the same pages as those of the others of its group.
struct alignas(8) Match {
  int group = -1;  // any number that tells it from other groups; -1 for none
  int keys = 0;
};

// Where a row's partial results are. There are none if the attention kernel has finished the row.
struct alignas(16) Recipe {
  int first = 0;
  int second = 0;  // later ones follow a slot apart
  int count = 0;
  int shared = -1;  // the recipe of its part of a group's prefix
};

// Of a partial result, whose weights are exp(logit - reference).
struct alignas(8) Statistics {
  float reference;
  float sum;
};

// Rows of fp32. First come the slots, each for an item of a unit in several pieces. Then each row
// of a grouped token has two homes, for its own keys and its group's, if those are in one piece.
struct Partials {
  int slots = 0;
  int slot_rows = 0;
  int grouped_tokens = 0;  // at most
  float* values = nullptr;
  Statistics* statistics = nullptr;
  Recipe* recipes = nullptr;  // for each row of the output, and then each row of a grouped token
};

// A cache, in chunks of 16 bytes.
struct CacheChunks {
  const void* data = nullptr;
  std::uint32_t page_stride = 0;
  std::uint32_t slot_stride = 0;
  std::uint32_t head_stride = 0;
  int row_chunks = 0;
};

struct Params {
  arch::TensorMap maps[2];  // of K and V; see key_map.h
  PagedProblem problem;
  Divisor group_heads;  // heads / kv_heads
  Divisor kv_heads;
  Divisor heads;
  Divisor requests;
  int unit_grains = 0;  // what a narrow unit costs besides its keys
  int window_left = 0;  // no larger than they need be
  int window_right = 0;
  CacheChunks caches[2]{};
  int box_keys = 0;                // 16 or 32, or 0 if TMA is not used
  std::uint32_t inner_keys = 0;    // of 32 keys, a bit for each that does not start a box
  std::uint32_t column_bytes = 0;  // from one of a request's entries to the next
  bool has_wide_table = false;
  tile::LogitScale scale{};
  bool scales_vary = false;  // from key to key
  bool adjusts_scores = false;
  audit::Log log{};
  Partials partials{};

  // These are null unless `launch_matching` goes first.
  Match* matches = nullptr;
  std::uint32_t* tickets_drawn = nullptr;
};

// Writes the matches and zeroes the count of tickets, if they are there.
void launch_matching(const Params& params, void* stream);

template <int HeadDim>
void launch_attention(const Params& params, int blocks, void* stream);

// Which rows of no request to fill: those before the first, and those after the last.
struct Padding {
  bool before = false;
  bool after = false;
};

// It also audits the lengths and offsets.
void launch_merge(const Params& params, Padding padding, int num_sms, void* stream);

}  // namespace foveal::gpu::paged::batch
