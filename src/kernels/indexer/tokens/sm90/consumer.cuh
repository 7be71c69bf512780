// A consumer warpgroup: the products of its tokens, and their weighted sums over heads.
#pragma once

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/barrier.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/token_problem.h"
#include "kernels/indexer/tokens/params.h"
#include "kernels/indexer/tokens/plan.cuh"
#include "kernels/indexer/tokens/score_row.cuh"
#include "kernels/indexer/tokens/sm90/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/products.cuh"
#include "tile/ring.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::tokens::sm90 {

// Lanes is how many share a token. With Ranks, the scores go to the scratch.
template <int Lanes, bool Ranks>
class Consumer {
 public:
  static constexpr int kTokens = tile::kRowLanes / Lanes;

  FOVEAL_DEVICE Consumer(const Params& params, Storage& shared, int warp)
      : params_(params),
        shared_(shared),
        number_(warp / tile::kWarpgroupWarps),
        row_(warp % tile::kWarpgroupWarps * tile::kWarpRows +
             tile::fragment_row(tile::lane_index() % Lanes)) {}

  FOVEAL_DEVICE void run(const Item& item) {
    const int group_tokens = tile::uniform(item.tokens.count);
    const bool splits_tiles = group_tokens <= kTokens;
    const int first = splits_tiles ? number_ : 0;
    const int skipped = splits_tiles ? 0 : number_ * kTokens;
    const int place = tile::uniform((taken_ + first) % (2 * kSlots));
    taken_ = (taken_ + item.tiles.size()) % (2 * kSlots);
    // All earlier tiles have then landed, so a consumer need wait only for its own.
    arch::named_barrier_sync(kItemBarrier, kWarpgroups * tile::kWarpgroupThreads);
    if (first >= item.tiles.size()) return;
    const TokenRange tokens{item.tokens.first + skipped, group_tokens - skipped};
    load_queries(tokens);

    const Scales& scale = params_.problem.cache.scale;
    has_scales_ = scale.vary();
    common_scale_ = has_scales_ ? 0 : scale.at(0, 0, 0);
    step_ = splits_tiles ? kWarpgroups : 1;
    at_ = {place % kSlots, place / kSlots};
    tile_ = item.tiles.begin + first;
    end_ = item.tiles.end;
    const int own = tile::lane_index() % tile::kRowLanes / Lanes;
    ScoreRow<Ranks> row(params_, tokens.first + own,
                        own < tokens.count ? shared_.plan.keys(tokens.first + own) : Span{});
    row.keep_in_registers();
    score_tiles(row);
  }

 private:
  static constexpr int kItemBarrier = 1 + kWarpgroups;
  static constexpr int kLaneKeys = tile::kThreadRows / Lanes;

  struct Product {
    tile::Accumulator<kColumns> values;
    float scales[kLaneKeys];
    int tile;
    int slot;
  };

  struct Scores {
    float values[kLaneKeys] = {};
    int key = 0;  // of the first
    int slot = 0;
    int arrivals = 0;  // of each warp; with split tiles it stands in for the other consumer
  };

  FOVEAL_DEVICE void score_tiles(const ScoreRow<Ranks>& row) {
    Scores last{.key = row_ - kTileKeys};
    shared_.ring.wait_full(at_);
    Product even;
    Product odd;
    start(even);
    tile::await_product<0>(even.values);
#pragma unroll 1
    while (advance(last, even, odd, row) && advance(last, odd, even, row)) {
    }
    finish(last, row);
  }

  // To this consumer's next tile, if it has one.
  FOVEAL_DEVICE bool move_on() {
    const int step = tile_ + step_ < end_ ? step_ : 0;
    tile_ += step;
    at_.slot += step;
    if (at_.slot >= kSlots) at_ = {at_.slot - kSlots, at_.lap_parity ^ 1};
    return step != 0;
  }

  // One tile is multiplied, while the one before is summed and the one before that is stored. There
  // is no branch, so the sums fill the waits of the stores. For that, the last tile is multiplied
  // once more, and then it returns false.
  FOVEAL_DEVICE bool advance(Scores& last, Product& ready, Product& next,
                             const ScoreRow<Ranks>& row) {
    const bool has_next = has_tile_;
    start(next);
    tile::pin(ready.values);
    const Scores scores = sum_heads(ready);
    finish(last, row);
    last = scores;
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) arch::pin(last.values[i]);
    tile::await_product<0>(next.values);
    return has_next;
  }

  FOVEAL_DEVICE void start(Product& product) {
    product.tile = tile_;
    product.slot = at_.slot;
    arch::wgmma_fence();
    tile::multiply_transposed(product.values, shared_.keys[at_.slot], shared_.queries[number_]);
    arch::wgmma_commit();
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      product.scales[i] =
          has_scales_ ? shared_.scales[at_.slot][row_ + kRunKeys * i] : common_scale_;
    }
    // The wait's branch also keeps ptxas from spreading the product's steps among the sums.
    has_tile_ = move_on();
    shared_.ring.wait_full(at_);
  }

  // Lane c of a row holds columns 8 * j + 2 * c + s. They get its head 2 * j + s.
  FOVEAL_DEVICE void load_queries(TokenRange tokens) {
    constexpr int kColumnsAtOnce = tile::kWarpgroupThreads / tile::kPanelChunks;
    const TokenProblem& problem = params_.problem;
    const int first_token = params_.slice.first + tokens.first;
    const int thread = arch::thread_index() % tile::kWarpgroupThreads;
    const int chunk = thread % tile::kPanelChunks;
#pragma unroll 1
    for (int column = thread / tile::kPanelChunks; column < kColumns; column += kColumnsAtOnce) {
      const int lane = column % 8 / 2;
      const int head = lane % Lanes * kLaneHeads + column / 8 * 2 + column % 2;
      arch::copy_async(shared_.queries[number_].chunk(column, chunk),
                       static_cast<const char*>(problem.q.data) + chunk * tile::kChunkBytes +
                           problem.q.strides.offset(0, first_token + lane / Lanes, head),
                       lane / Lanes < tokens.count && head < problem.heads);
    }
    arch::commit_copies();

    // Each lane loads a few weights, and passes them to the lanes of the other rows.
    constexpr int kRows = tile::kWarpThreads / tile::kRowLanes;
    const int lane = thread % tile::kRowLanes;
    float loaded[kLaneHeads / kRows];
#pragma unroll
    for (int i = 0; i < kLaneHeads / kRows; ++i) {
      const int head = lane % Lanes * kLaneHeads + i * kRows + tile::fragment_row(0);
      const auto offset = problem.weights.strides.offset(0, first_token + lane / Lanes, head);
      loaded[i] =
          lane / Lanes < tokens.count && head < problem.heads ? problem.weights.data[offset] : 0;
    }
#pragma unroll
    for (int i = 0; i < kLaneHeads; ++i) {
      half_weights_[i] = arch::shuffle(loaded[i / kRows] / 2, i % kRows * tile::kRowLanes + lane);
    }
    arch::wait_for_copies<0>();
    arch::fence_async_proxy();
    arch::named_barrier_sync(1 + number_, tile::kWarpgroupThreads);
  }

  // x + |x| is twice max(x, 0), at twice that instruction's rate, and it keeps a NaN.
  [[nodiscard]] FOVEAL_DEVICE Scores sum_heads(const Product& product) const {
    Scores scores{.key = product.tile * kTileKeys + row_, .slot = product.slot, .arrivals = step_};
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < tile::Accumulator<kColumns>::kValues; ++i) {
      const float x = product.values.values[i];
      sums[i % 4] = arch::fma(half_weights_[i / 4 * 2 + i % 2], x + arch::abs(x), sums[i % 4]);
    }
    float rows[] = {sums[0] + sums[1], sums[2] + sums[3]};
    if constexpr (Lanes == 2) rows[0] = split_sums(rows[0], rows[1], 1);
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i)
      scores.values[i] = arch::rounded_product(rows[i], product.scales[i]);
    return scores;
  }

  // The stores use the slot's scales, so those have been read when it is released.
  FOVEAL_DEVICE void finish(const Scores& scores, const ScoreRow<Ranks>& row) {
    row.store(scores.key, scores.values);
    arch::sync_warp();
    if (tile::lane_index() < scores.arrivals) arch::arrive(shared_.ring.empty[scores.slot]);
  }

  const Params& params_;
  Storage& shared_;
  int number_;
  int row_;        // in a tile, of the first key whose score this lane ends with
  int taken_ = 0;  // the tiles of earlier items, modulo two laps of the ring
  tile::RingCursor<kSlots> at_;
  int tile_ = 0;
  int step_ = 0;
  int end_ = 0;
  bool has_tile_ = false;
  bool has_scales_ = false;
  float common_scale_ = 0;  // unless each key has its own
  float half_weights_[kLaneHeads] = {};
};

}  // namespace foveal::gpu::indexer::tokens::sm90
