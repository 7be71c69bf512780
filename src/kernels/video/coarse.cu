// Attention among the tiles' means, and each query tile's choice of key tiles.
//
// A block takes kItemRows query tiles of one head, and keeps all their scores: in shared memory if
// they fit, and otherwise in scratch. A barrier separates each of these steps from the next.
//
//   score    warps share out the keys                     products.cuh
//   weigh    warps share out the keys and the channels    products.cuh
//   select   warps share out the rows                     select.cuh
//   store    the warps' partial outputs take the scores' place
//   add      warps share out the rows and the channels
#include "kernels/video/coarse.h"

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "kernels/common/score_scale.cuh"
#include "kernels/common/scratch.h"
#include "kernels/video/means.h"
#include "kernels/video/pool.h"
#include "kernels/video/power_of_two.cuh"
#include "kernels/video/products.cuh"
#include "kernels/video/score_rows.cuh"
#include "kernels/video/select.cuh"
#include "tile/dequantize.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::video {
namespace {

constexpr int kThreads = kItemRows * kSelectLanes;
constexpr int kWarps = kThreads / tile::kWarpThreads;
constexpr int kMostSharedBytes = 99 * 1024;  // every GPU since Ampere allows this
constexpr float kLargestHalf = 65504;
constexpr int kMostSpillingBlocks = 1024;  // more than any GPU runs at once

using Floats4 = tile::Vector<float, 4>;

struct CoarseParams {
  Means means;
  Divisor row_tiles;  // items in a head
  Divisor heads;
  Divisor group_heads;
  int items;
  int rows;
  int keys;
  int head_dim;
  ScoreScale scale;
  std::uint32_t* spilled_scores;  // a part for each block; null if they are in shared memory
  float* output;
  float* lse;  // if wanted
  int topk;    // 0 if nothing is to be chosen
  std::int32_t* lists;
  Strides list_strides;
};

// A row's statistic from each warp.
struct RowStatistics {
  Floats4 of_thread_rows[kWarps][8];

  FOVEAL_DEVICE Floats4& of(int warp) { return of_thread_rows[warp][tile::fragment_row(0)]; }
};

struct Storage {
  RowStatistics maxima;
  RowStatistics sums;
  // The scores lie here first, and may reach further.
  Floats4 partials[kWarps][kThreadRows][4][tile::kWarpThreads];
};

struct Item {
  int batch;
  int head;
  int first_row;
};

FOVEAL_DEVICE std::int64_t output_row(const CoarseParams& params, const Item& item, int row) {
  return (std::int64_t{item.batch} * params.heads.value() + item.head) * params.rows + row;
}

// `add_partials` adds the logarithm of the sum.
FOVEAL_DEVICE void start_lse(const CoarseParams& params, const Item& item,
                             const float (&maxima)[kThreadRows],
                             const float (&units)[kThreadRows]) {
#pragma unroll
  for (int thread_row = 0; thread_row < kThreadRows; ++thread_row) {
    const int row = item.first_row + tile::fragment_row(thread_row);
    if (row < params.rows)
      params.lse[output_row(params, item, row)] = maxima[thread_row] * units[thread_row];
  }
}

// A row with no key gets 0, so that its weights are 0 too.
FOVEAL_DEVICE void share_maxima(RowStatistics& shared, float (&maxima)[kThreadRows], int own_warp) {
  Floats4 own;
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row)
    own.elements[row] = tile::max_over_lanes<tile::kRowLanes>(maxima[row]);
  if (tile::fragment_column() == 0) shared.of(own_warp) = own;
  arch::sync_block();
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    const Floats4 other = shared.of(warp);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row)
      maxima[row] = arch::max(maxima[row], other.elements[row]);
  }
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    if (maxima[row] == -kInfinity) maxima[row] = 0;
  }
}

// For an item in which a dot product overflows fp16. Each row's scores count in a unit that brings
// its largest magnitude into range. That is a power of two, so every score above 2^-28 of that
// magnitude keeps all its bits. `score(pair_of)` is a call of `score_keys`.
template <class T, class Score>
FOVEAL_DEVICE void score_in_units(const Score& score, ScoreScale scale, float (&units)[kThreadRows],
                                  RowStatistics& shared, int warp) {
  float peaks[kThreadRows] = {};
  score([&](int row, float dot, float next_dot) {
    peaks[row] = arch::max(peaks[row], arch::max(arch::abs(dot), arch::abs(next_dot)));
    return 0U;
  });
  arch::sync_block();
  share_maxima(shared, peaks, warp);
  arch::sync_block();
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row) {
    const float peak = peaks[row] < kInfinity ? scaled(peaks[row], scale) : 0;
    units[row] = power_of_two_in(arch::max(peak * 0x1p-14F, 1));
  }
  score([&](int row, float dot, float next_dot) {
    const float factor = tile::inverse_of(units[row]);
    return arch::pack<T>(coarse_score<T>(dot, scale) * factor,
                         coarse_score<T>(next_dot, scale) * factor);
  });
}

FOVEAL_DEVICE void store_sums(Storage& shared, const PartialOutput& output, int warp) {
  Floats4 sums;
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row)
    sums.elements[row] = tile::sum_over_lanes<tile::kRowLanes>(output.weight_sums[row]);
  if (tile::fragment_column() == 0) shared.sums.of(warp) = sums;
}

FOVEAL_DEVICE void store_partials(Storage& shared, const PartialOutput& output, int warp) {
#pragma unroll
  for (int i = 0; i < 4 * kThreadRows; ++i) {
    Floats4 values;
#pragma unroll
    for (int j = 0; j < 4; ++j) values.elements[j] = output.at(i / 4, i % 4 * 4 + j);
    shared.partials[warp][i / 4][i % 4][tile::lane_index()] = values;
  }
}

// Warp w has weighed part w % Parts of the channels.
template <int Parts>
FOVEAL_DEVICE void add_partials(const CoarseParams& params, Storage& shared, const Item& item,
                                int warp) {
  const int part = warp / kThreadRows;
  const int thread_row = warp % kThreadRows;
  const int row = item.first_row + tile::fragment_row(thread_row);
  if (part >= Parts || row >= params.rows) return;

  float sum = 0;
#pragma unroll
  for (int other = 0; other < kWarps; other += Parts)
    sum += shared.sums.of(other).elements[thread_row];
  const float factor = sum == 0 ? 0 : arch::reciprocal(sum);
  if (params.lse != nullptr && part == 0 && tile::fragment_column() == 0)
    params.lse[output_row(params, item, row)] += arch::log2(sum) * kLn2;
  float* const output = params.output + output_row(params, item, row) * params.head_dim;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    Floats4 total{};
#pragma unroll
    for (int other = 0; other < kWarps; other += Parts) {
      const Floats4 partial = shared.partials[other + part][thread_row][i][tile::lane_index()];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        total.elements[j] = arch::fma(partial.elements[j], factor, total.elements[j]);
    }
    const int channel = part * kPartChannels + tile::fragment_column() * kChunkChannels + 4 * i;
    if (channel < params.head_dim) tile::store_vector(output + channel, total);
  }
}

template <class T>
FOVEAL_DEVICE void select_keys(const CoarseParams& params, const ScoreRows& scores,
                               const Item& item) {
  const int item_row = arch::thread_index() / kSelectLanes;
  const int row = item.first_row + item_row;
  if (!arch::any_lane(row < params.rows)) return;
  RowSelector<T>(scores.row(item_row), params.keys)
      .select(params.topk, row < params.rows ? params.lists + params.list_strides.offset(
                                                                  item.batch, row, item.head)
                                             : nullptr);
}

template <class T, int Dim>
FOVEAL_DEVICE void run_item(const CoarseParams& params, Storage& shared, const ScoreRows& scores,
                            const Item& item) {
  constexpr int kParts = Dim / kPartChannels;
  constexpr int kTileChunks = Dim / kChunkChannels;
  const Means& means = params.means;
  const int lane = tile::lane_index();
  const int warp = tile::warp_index();
  const int kv_head = item.head / params.group_heads;
  const int steps = means.k.tiles / kStepKeys;

  float maxima[kThreadRows];
  const auto score = [&](const auto& pair_of) {
    score_keys<T, Dim>(
        scores, maxima,
        means.q.of_head(item.batch, item.head) + (item.first_row * kTileChunks + lane),
        means.k.of_head(item.batch, kv_head) + lane, means.empty_keys, {warp, kWarps, steps},
        pair_of);
  };
  // An overflow of either sign makes its row's maximum infinite, and every warp gets all maxima.
  constexpr bool kMayOverflow = std::is_same_v<T, Half>;
  const auto marked = [](float dot) {
    return kMayOverflow && dot < -kLargestHalf ? kInfinity : dot;
  };
  score([&](int /*row*/, float dot, float next_dot) {
    const std::uint32_t dots = arch::pack<T>(marked(dot), marked(next_dot));
    return arch::pack<T>(scaled(tile::unpack<T>(dots, 0), params.scale),
                         scaled(tile::unpack<T>(dots, 1), params.scale));
  });

  PartialOutput output;
  const auto start_weighing = [&] {
    const int first_value = value_chunk_index(0, warp % kParts * 8, kTileChunks) + lane;
    const ValueWeigher<T, Dim> weigher(means.v.of_head(item.batch, kv_head) + first_value,
                                       {warp / kParts, kWarps / kParts, steps});
    share_maxima(shared.maxima, maxima, warp);
    return weigher;
  };
  const auto weigh = [&](ValueWeigher<T, Dim> weigher, const float (&units)[kThreadRows]) {
    if (params.lse != nullptr && warp == 0 && tile::fragment_column() == 0)
      start_lse(params, item, maxima, units);
    weigher.weigh(output, scores, maxima, units);
  };
  const auto weigher = start_weighing();
  const float largest = arch::max(arch::max(maxima[0], maxima[1]), arch::max(maxima[2], maxima[3]));
  if (kMayOverflow && arch::any_lane(largest == kInfinity)) [[unlikely]] {
    float units[kThreadRows];
    score_in_units<T>(score, params.scale, units, shared.maxima, warp);
    weigh(start_weighing(), units);
  } else {
    weigh(weigher, {1, 1, 1, 1});
  }
  store_sums(shared, output, warp);
  if (params.topk > 0) {
    arch::sync_block();
    select_keys<T>(params, scores, item);
  }
  arch::sync_block();
  store_partials(shared, output, warp);
  arch::sync_block();
  add_partials<kParts>(params, shared, item, warp);
}

FOVEAL_DEVICE Item item_of(const CoarseParams& params, int index) {
  const int head = index / params.row_tiles;
  return {head / params.heads, head % params.heads, index % params.row_tiles * kItemRows};
}

template <class T, int Dim, bool Spills>
FOVEAL_KERNEL(kThreads, 2)
void coarse_kernel(const FOVEAL_GRID_CONSTANT CoarseParams params) {
  auto& shared = arch::shared_storage<Storage>();
  const int row_words = ScoreRows::row_words_for(params.means.k.tiles);
  const int block = arch::block_index();
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  if constexpr (Spills) {
    const ScoreRows scores{params.spilled_scores + std::int64_t{block} * kItemRows * row_words,
                           row_words};
    for (int index = block; index < params.items; index += arch::block_count())
      run_item<T, Dim>(params, shared, scores, item_of(params, index));
  } else {
    const ScoreRows scores{reinterpret_cast<std::uint32_t*>(shared.partials), row_words};
    run_item<T, Dim>(params, shared, scores, item_of(params, block));
  }
}

// Decides where the scores go.
arch::LaunchShape plan_launch(const AttentionProblem& problem, CoarseParams& params,
                              const Context& context) {
  arch::LaunchShape shape{.blocks = params.items,
                          .threads = kThreads,
                          .shared_bytes = sizeof(Storage),
                          .overlap_previous = true};
  const std::int64_t score_words =
      std::int64_t{kItemRows} * ScoreRows::row_words_for(params.means.k.tiles);
  const std::int64_t wanted_bytes = 4 * score_words + 2 * std::int64_t{sizeof(RowStatistics)};
  if (wanted_bytes <= kMostSharedBytes) {
    shape.shared_bytes = std::max(shape.shared_bytes, static_cast<int>(wanted_bytes));
    return shape;
  }
  // They take at most half the memory of k.
  const std::int64_t k_words =
      std::int64_t{problem.batch} * problem.kv_tokens * problem.kv_heads * problem.head_dim / 2;
  shape.blocks = static_cast<int>(std::clamp<std::int64_t>(
      k_words / 2 / score_words, 1, std::min(params.items, kMostSpillingBlocks)));
  params.spilled_scores = scratch<std::uint32_t>(context, shape.blocks * score_words);
  return shape;
}

}  // namespace

CoarseResults run_coarse(const VideoProblem& problem, const Context& context, float* lse) {
  const AttentionProblem& attention = problem.attention;
  const Pooled pooled = pool(problem, context);
  const int rows = problem.queries.count;
  const std::int64_t head_count = std::int64_t{attention.batch} * attention.heads;
  const int row_tiles = ceil_div(rows, kItemRows);
  CoarseParams params{.means = pooled.means,
                      .row_tiles = Divisor(row_tiles),
                      .heads = Divisor(attention.heads),
                      .group_heads = Divisor(attention.heads / attention.kv_heads),
                      .items = static_cast<int>(head_count * row_tiles),
                      .rows = rows,
                      .keys = problem.keys.count,
                      .head_dim = attention.head_dim,
                      .scale = ScoreScale(attention.head_dim),
                      .spilled_scores = nullptr,
                      .output = scratch<float>(context, head_count * rows * attention.head_dim),
                      .lse = lse,
                      .topk = problem.selects ? problem.topk : 0,
                      .lists = problem.selected,
                      .list_strides = problem.selected_strides};

  BlockPattern blocks = attention.blocks;
  if (problem.selects) {
    if (params.lists == nullptr) {
      const std::int64_t head_stride = std::int64_t{rows} * params.topk;
      params.lists =
          scratch<std::int32_t>(context, std::max<std::int64_t>(head_count * head_stride, 1));
      params.list_strides = {
          .batch = head_stride * attention.heads, .token = params.topk, .head = head_stride};
    }
    blocks.indices = {.narrow = params.lists, .stride = 1};
    blocks.strides = params.list_strides;
    blocks.list_length = params.topk;
  }

  const arch::LaunchShape shape = plan_launch(attention, params, context);
  with_instance(attention, [&]<class T>(T /*element*/, auto dim) {
    constexpr int kDim = decltype(dim)::value;
    if (params.spilled_scores == nullptr) {
      arch::launch<coarse_kernel<T, kDim, false>>(shape, context.stream, params);
    } else {
      arch::launch<coarse_kernel<T, kDim, true>>(shape, context.stream, params);
    }
  });
  return {params.output, blocks, pooled.k, pooled.v, pooled.means};
}

}  // namespace foveal::gpu::video
