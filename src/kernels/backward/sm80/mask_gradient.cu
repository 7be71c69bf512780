// The gradient of an additive mask: P * (d_out v^T - delta), summed along the mask's broadcast
// axes.
//
// A block holds a tile of the gradient and of the mask in registers, and the tiles of scores that
// share them stream past (core/mask_gradient.h). Each takes a turn for every 64 channels, with one
// barrier: after it the turn's copies have landed, and the other stage is free. The products sum
// their channels in the order of the other passes, so the logits have the same bits.
#include "kernels/backward/sm80/mask_gradient.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/dropout.h"
#include "core/geometry.h"
#include "core/half.h"
#include "core/mask_gradient.h"
#include "core/trace.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/backward/launch.h"
#include "kernels/backward/sm80/params.h"
#include "kernels/common/block_count.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/plan/work.h"
#include "tile/dropout.cuh"
#include "tile/elements.cuh"
#include "tile/fragment_place.cuh"
#include "tile/fragments.cuh"
#include "tile/logit_scale.h"
#include "tile/logits.cuh"
#include "tile/masks.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {
namespace {

constexpr int kSide = 64;  // queries and keys of a tile, and channels of a turn
constexpr int kBlocksPerSm = 3;
constexpr int kFewestSplitSteps = 4;

using Scores = tile::Accumulator<kSide>;

struct MaskParams {
  AttentionProblem problem;
  Rows d_out;
  StreamedTerms terms;
  tile::LogitScale scale;
  MaskGradientTiles tiles;
  Divisor group;  // query heads for each KV head
  Divisor units;
  int split_steps;
  MaskGradient target;
  std::int64_t split_stride;  // of the target
};

// A tile of scores, and which of them count.
struct ScoreStep {
  ScoreAxes first;
  int queries;  // live ones, from the tile's first
  int keys;
  Span seen;     // the keys that the tile's first query sees, from the tile's first key
  int distance;  // from that query's position to that key, for ALiBi

  FOVEAL_DEVICE static ScoreStep at(const AttentionProblem& problem, const ScoreAxes& first) {
    const Sequence sequence = problem.sequence(first.batch);
    const std::int64_t position = sequence.q_offset + first.query - first.key;
    return {first, std::min(sequence.live_queries - first.query, int{kSide}),
            std::min(sequence.keys.count - first.key, int{kSide}),
            window_at(problem.options, position).clamped(-kSide, kSide),
            static_cast<int>(-position)};
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_hidden() const {
    return queries <= 0 || std::max(seen.begin, 0) >= std::min(seen.end + queries - 1, keys);
  }
};

template <class T>
struct MaskStorage {
  using Tile = tile::SharedTile<T, kSide, kSide>;
  struct Stage {
    Tile q, k, d_out, v;
  };
  union {
    Stage stages[2];
    float sums[kSide][kSide + 1];
  };
  PaddedTerm terms[2][kSide];
  ScoreStep steps[2];
};

// The turn's channels of the first `count` rows, with zeros up to a multiple of 16 channels.
template <class T>
FOVEAL_DEVICE void copy_panel(tile::SharedTile<T, kSide, kSide>& target, const Rows& rows,
                              std::int64_t first, int count, int channels) {
  constexpr int kRoundRows = kThreads / tile::kPanelChunks;
  const int own_row = arch::thread_index() / tile::kPanelChunks;
  const int channel = arch::thread_index() % tile::kPanelChunks * 8;
  if (channel / 16 * 16 >= channels) return;
  arch::Bytes16* const place = target.chunk(own_row, channel / 8);
  const T* source =
      static_cast<const T*>(rows.data) + first + own_row * rows.strides.token + channel;
#pragma unroll
  for (int row = 0; row < kSide; row += kRoundRows, source += kRoundRows * rows.strides.token) {
    arch::copy_async(place + row * tile::kPanelChunks, source,
                     own_row + row < count && channel < channels);
  }
}

template <class T>
class MaskTile {
 public:
  FOVEAL_DEVICE MaskTile(const MaskParams& params, MaskStorage<T>& shared)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        origin_(params.tiles.units.first_of(arch::block_index() % params.units)) {}

  FOVEAL_DEVICE void run() {
    const int split = arch::block_index() / params_.units;
    const int begin = split * params_.split_steps;
    const int end = begin + std::min(params_.split_steps, params_.tiles.steps.count() - begin);
    const int channels = std::max(problem_.head_dim, problem_.value_dim);
    copy(0, begin, 0);
    load_bias();
    int stage = 0;
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      Scores scores{};
      Scores d_weights{};
#pragma unroll 1
      for (int channel = 0; channel < channels; channel += kSide, stage = 1 - stage) {
        arch::wait_for_copies<0>();
        arch::sync_block();
        const bool is_last = channel + kSide >= channels;
        if (!is_last || step + 1 < end) {
          copy(1 - stage, is_last ? step + 1 : step, is_last ? 0 : channel + kSide);
        }
        if (!has_work(shared_.steps[stage])) continue;
        auto& tiles = shared_.stages[stage];
        multiply(scores, tiles.q, tiles.k, problem_.head_dim - channel);
        multiply(d_weights, tiles.d_out, tiles.v, problem_.value_dim - channel);
      }
      if (has_work(shared_.steps[1 - stage])) add(scores, d_weights, 1 - stage);
    }
    store(split);
  }

 private:
  FOVEAL_DEVICE static int first_row() {
    return arch::thread_index() / tile::kWarpThreads * tile::kWarpRows;
  }

  FOVEAL_DEVICE static bool has_work(const ScoreStep& step) { return first_row() < step.queries; }

  FOVEAL_DEVICE void copy(int stage, int index, int channel) const {
    ScoreStep step = ScoreStep::at(problem_, params_.tiles.steps.first_of(index, origin_));
    if (step.is_hidden()) step.queries = 0;
    const int thread = arch::thread_index();
    if (thread == 0) shared_.steps[stage] = step;
    if (step.queries == 0) return;
    const auto& [batch, head, query, key] = step.first;
    const int kv_head = head / params_.group;
    auto& tiles = shared_.stages[stage];
    const int scored = problem_.head_dim - channel;
    const int valued = problem_.value_dim - channel;
    copy_panel(tiles.q, problem_.q, problem_.q.strides.offset(batch, query, head) + channel,
               step.queries, scored);
    copy_panel(tiles.k, problem_.k, problem_.k.strides.offset(batch, key, kv_head) + channel,
               step.keys, scored);
    copy_panel(tiles.d_out, params_.d_out,
               params_.d_out.strides.offset(batch, query, head) + channel, step.queries, valued);
    copy_panel(tiles.v, problem_.v, problem_.v.strides.offset(batch, key, kv_head) + channel,
               step.keys, valued);
    if (thread < kSide) {
      arch::copy_async(&shared_.terms[stage][thread],
                       params_.terms.terms_of(batch, head) + query + thread, thread < step.queries);
    }
    arch::commit_copies();
  }

  FOVEAL_DEVICE void load_bias() {
    const ElementMask& mask = problem_.mask;
    tile::with_elements(mask.data, mask.dtype, [&](const auto* elements) {
#pragma unroll
      for (int row = 0; row < tile::kThreadRows; ++row) {
        const int query =
            std::min(origin_.query + first_row() + tile::fragment_row(row), problem_.q_tokens - 1);
        const auto* const line = elements + mask.strides.offset(origin_.batch, query, origin_.head);
#pragma unroll
        for (int i = 0; i < 2 * Scores::kGroups; ++i) {
          const int key = std::min(origin_.key + i / 2 * 8 + tile::fragment_column() + i % 2,
                                   problem_.kv_tokens - 1);
          bias_.at(row, i / 2, i % 2) = arch::to_float(line[key * mask.key_stride]);
        }
      }
    });
  }

  FOVEAL_DEVICE void multiply(Scores& result, typename MaskStorage<T>::Tile& left,
                              typename MaskStorage<T>::Tile& right, int channels) const {
#pragma unroll
    for (int piece = 0; piece < kSide / 16; ++piece) {
      if (16 * piece >= channels) break;
      std::uint32_t rows[4];
      arch::load_matrices(rows, left_place_.in(left, first_row(), piece));
#pragma unroll
      for (int keys = 0; keys < kSide / 16; ++keys) {
        std::uint32_t columns[4];
        arch::load_matrices(columns, right_place_.in(right, 16 * keys, piece));
        arch::mma<T>(&result.values[8 * keys], rows, columns[0], columns[1]);
        arch::mma<T>(&result.values[8 * keys + 4], rows, columns[2], columns[3]);
      }
    }
  }

  FOVEAL_DEVICE void drop(Scores& d_weights, const ScoreAxes& first) const {
    const Dropout& dropout = problem_.dropout;
    const DropoutSeed seed = dropout.seed();
    const DropoutWords queries = seed.queries(first.batch, first.head);
    const tile::KeptWeights kept(dropout, tile::RowWords::from(queries, first.query + first_row()),
                                 seed.keys(), first.key);
    kept.drop_with_gain(d_weights);
  }

  FOVEAL_DEVICE void add(Scores& logits, Scores& d_weights, int stage) {
    const ScoreStep& step = shared_.steps[stage];
    tile::to_logits(logits, params_.scale, params_.scale.capped(), true, tile::NoPlace{});
    if (problem_.dropout.present()) drop(d_weights, step.first);
    const AlibiSlopes& alibi = problem_.options.alibi;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int own = first_row() + tile::fragment_row(row);
      if (alibi.present()) {
        tile::add_alibi(logits, row, alibi.at(step.first.batch, step.first.head),
                        tile::distances_from(step.distance - own));
      }
      const auto [term, reference] = shared_.terms[stage][own];
      const bool counts = own < step.queries && !term.idle();
      const auto visible = tile::VisibleColumns::between(
          step.seen.begin + own, counts ? std::min(step.seen.end + own, step.keys) : 0);
#pragma unroll
      for (int i = 0; i < 2 * Scores::kGroups; ++i) {
        const float logit = logits.at(row, i / 2, i % 2) + bias_.at(row, i / 2, i % 2) - reference;
        const float weight = arch::exp2(arch::fma(logit, kLog2E, -term.lse2));
        const float d_logit = d_weights.at(row, i / 2, i % 2) - term.delta;
        float& sum = sums_.at(row, i / 2, i % 2);
        if (visible.has(i / 2, i % 2)) sum = arch::fma(weight, d_logit, sum);
      }
    }
  }

  // Through shared memory, where the tile's own rows or columns are summed if they broadcast.
  FOVEAL_DEVICE void store(int split) const {
    auto& sums = shared_.sums;
    const int thread = arch::thread_index();
    arch::sync_block();
#pragma unroll
    for (int i = 0; i < Scores::kValues; ++i) {
      sums[first_row() + tile::fragment_row(i / 2 % 2)]
          [i / 4 * 8 + tile::fragment_column() + i % 2] =
              bias_.values[i] == -kInfinity ? 0 : sums_.values[i];
    }
    arch::sync_block();
    const ScoreAxes& extents = params_.tiles.extents;
    if (extents.query == 1) {
      for (int row = 1; row < kSide && thread < kSide; ++row) sums[0][thread] += sums[row][thread];
      arch::sync_block();
    }
    if (extents.key == 1) {
      for (int key = 1; key < kSide && thread < kSide; ++key) sums[thread][0] += sums[thread][key];
      arch::sync_block();
    }
    const int key = thread % kSide;
    if (origin_.key + key >= extents.key) return;
    const MaskGradient& target = params_.target;
    const std::int64_t first =
        split * params_.split_stride + offset_in(target, origin_) + key * target.key_stride;
    const int rows = std::min(extents.query - origin_.query, int{kSide});
    for (int row = thread / kSide; row < rows; row += kThreads / kSide) {
      tile::store_as<1>(target.data, target.dtype, first + row * target.strides.token,
                        {sums[row][key]});
    }
  }

  const MaskParams& params_;
  const AttentionProblem& problem_;
  MaskStorage<T>& shared_;
  ScoreAxes origin_;
  tile::FragmentPlace left_place_ = tile::FragmentPlace::columns_first();
  tile::FragmentPlace right_place_ = tile::FragmentPlace::rows_first();
  Scores bias_{};
  Scores sums_{};
};

template <class T>
FOVEAL_KERNEL(kThreads, kBlocksPerSm)
void mask_gradient_kernel(const FOVEAL_GRID_CONSTANT MaskParams params) {
  MaskTile<T>(params, arch::shared_storage<MaskStorage<T>>()).run();
}

struct JoinParams {
  const float* parts;
  int splits;
  ScoreAxes extents;
  MaskGradient target;
};

// A warp takes 32 neighbouring elements, and the warps share their splits.
constexpr int kJoinWarps = 8;

struct JoinStorage {
  float sums[kJoinWarps][tile::kWarpThreads];
};

FOVEAL_KERNEL(kJoinWarps* tile::kWarpThreads, 1)
void join_mask_gradient_kernel(const FOVEAL_GRID_CONSTANT JoinParams params) {
  auto& shared = arch::shared_storage<JoinStorage>();
  const ScoreAxes& extents = params.extents;
  const std::int64_t size = extents.product();
  const int lane = tile::lane_index();
  const int warp = tile::warp_index();
  const std::int64_t index = std::int64_t{arch::block_index()} * tile::kWarpThreads + lane;
  float sum = 0;
  if (index < size) {
#pragma unroll 8
    for (int split = warp; split < params.splits; split += kJoinWarps) {
      sum += params.parts[split * size + index];
    }
  }
  shared.sums[warp][lane] = sum;
  arch::sync_block();
  if (warp != 0 || index >= size) return;
  for (int other = 1; other < kJoinWarps; ++other) sum += shared.sums[other][lane];
  const std::int64_t line = index / extents.key;
  const std::int64_t plane = line / extents.query;
  const ScoreAxes place{
      static_cast<int>(plane / extents.head), static_cast<int>(plane % extents.head),
      static_cast<int>(line % extents.query), static_cast<int>(index % extents.key)};
  tile::store_as<1>(params.target.data, params.target.dtype, offset_in(params.target, place),
                    {sum});
}

void join(const float* parts, int splits, const BackwardProblem& problem, void* stream) {
  const ScoreAxes extents = extents_of(problem.d_mask, problem.attention);
  const int blocks = block_count(ceil_div<std::int64_t>(extents.product(), tile::kWarpThreads));
  arch::launch<join_mask_gradient_kernel>(
      {blocks, kJoinWarps * tile::kWarpThreads, sizeof(JoinStorage)}, stream,
      JoinParams{parts, splits, extents, problem.d_mask});
}

}  // namespace

void launch_mask_gradient(const BackwardProblem& problem, const StreamedTerms& terms,
                          const Call& call) {
  const AttentionProblem& attention = problem.attention;
  const MaskGradientTiles tiles(problem, kSide, kSide);
  const int units = tiles.units.count();
  const int steps = tiles.steps.count();
  constexpr int kSharedBytes = sizeof(MaskStorage<Half>);
  const int resident = call.target.resident_blocks(kSharedBytes, kBlocksPerSm);
  const int wanted = plan::Splitting{units, steps}.to_fill(
      std::int64_t{resident} * call.target.num_sms, kFewestSplitSteps);
  const int split_steps = (steps - 1) / wanted + 1;
  const int splits = (steps - 1) / split_steps + 1;
  trace::RouteScope::note_plan({{"splits", splits}});

  const ScoreAxes& extents = tiles.extents;
  MaskGradient target = problem.d_mask;
  if (splits > 1) {
    target = {.data = scratch<float>(call.context, splits * extents.product()),
              .strides = {.batch = extents.offset({.batch = 1}),
                          .token = extents.offset({.query = 1}),
                          .head = extents.offset({.head = 1})},
              .key_stride = 1};
  }
  const MaskParams params{.problem = attention,
                          .d_out = problem.d_out,
                          .terms = terms,
                          .scale = tile::LogitScale::of(attention.options),
                          .tiles = tiles,
                          .group = Divisor(attention.heads / attention.kv_heads),
                          .units = Divisor(units),
                          .split_steps = split_steps,
                          .target = target,
                          .split_stride = extents.product()};
  const auto launch = [&]<class T>(T /*element*/) {
    arch::launch<mask_gradient_kernel<T>>({units * splits, kThreads, kSharedBytes},
                                          call.context.stream, params);
  };
  attention.q.dtype == DType::float16 ? launch(Half{}) : launch(BFloat16{});
  if (splits > 1) join(static_cast<float*>(target.data), splits, problem, call.context.stream);
}

void clear_mask_gradient(const BackwardProblem& problem, const Call& call) {
  join(nullptr, 0, problem, call.context.stream);
}

}  // namespace foveal::gpu::backward::sm80
