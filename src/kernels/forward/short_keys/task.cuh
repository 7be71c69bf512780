// One warp's attention for 16 rows of one head, over keys that wait in shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/forward/short_keys/bias.cuh"
#include "kernels/forward/short_keys/item.cuh"
#include "kernels/forward/short_keys/padded_rows.cuh"
#include "kernels/forward/short_keys/params.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/logits.cuh"
#include "tile/narrow_row.cuh"
#include "tile/row_result.cuh"
#include "tile/softmax.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::forward::short_keys {

struct TaskPlace {
  int head;
  int first_row;  // in the item
};

template <class T, int Width, bool Biased>
class Task {
 public:
  using Rows16 = PaddedRows<Width>;

  FOVEAL_DEVICE Task(const Params& params, const Item& item) : params_(params), item_(item) {}

  FOVEAL_DEVICE void begin(TaskPlace place, Rows16 queries) {
    place_ = place;
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      arch::load_matrices(queries_.steps[step], queries.columns_first(lane_).square(0, step));
    softmax_.reset();
    output_ = {};
    if constexpr (Biased) locate_bias();
  }

  // `keys` and `values` start at the first of `held`, which is the start of a piece.
  FOVEAL_DEVICE void attend(Rows16 keys, Rows16 values, Span held) {
    const int live = std::min(item_.live_rows - place_.first_row, int{kTaskRows});
    const Span first = window_of(place_.first_row);
    const Span reach =
        uniform(live > 0 ? Span{first.begin, first.end + live - 1}.within(held.within(item_.keys))
                         : Span{});
    if (reach.size() == 0) return;
    // Where every row sees every key. Rows past the last live one are never stored as they are.
    const Span plain = uniform(Span{first.begin + live - 1, first.end}.within(item_.keys));
    int key = reach.begin & -kPieceKeys;
    keys = keys.rows_first(lane_).from(key - held.begin);
    values = values.columns_first(lane_).from(key - held.begin);
#pragma unroll 1
    for (; key + kPieceKeys < reach.end; key += 2 * kPieceKeys) {
      attend_to<2>(keys, values, key, plain);
      keys = keys.from(2 * kPieceKeys);
      values = values.from(2 * kPieceKeys);
    }
    if (key < reach.end) attend_to<1>(keys, values, key, plain);
  }

  FOVEAL_DEVICE void finish() {
    const AttentionProblem& problem = params_.problem;
    const SoftmaxOutputs& outputs = problem.outputs;
    const int row = place_.first_row + lane_ / tile::kRowLanes + lane_ % 2 * 8;
    tile::RowResult result = softmax_.own_row();
    if (row >= item_.live_rows) result = {.reference = -kInfinity, .sum = 0};
    if (problem.options.sinks.data != nullptr) result.add_sink(problem.options.sinks, place_.head);
    if (outputs.normalized()) result.normalize();
    if (row < item_.rows && lane_ % tile::kRowLanes < 2)
      result.store(outputs, item_.q_batch, item_.first_token + row, place_.head);

    const float other = arch::shuffle_xor(result.factor, 1);
    output_.scale_rows(
        {lane_ % 2 == 0 ? result.factor : other, lane_ % 2 == 0 ? other : result.factor});
    if (item_.live_rows < std::min(item_.rows, place_.first_row + kTaskRows)) [[unlikely]] {
#pragma unroll
      for (int own = 0; own < tile::kThreadRows; ++own)
        if (own_row(own) >= item_.live_rows) output_.update_row(own, [](float) { return 0.0F; });
    }
    outputs.out.dtype == DType::float32 ? store_wide() : store_narrow();
  }

 private:
  static constexpr int kSteps = Width / 16;

  FOVEAL_DEVICE static Span uniform(Span span) {
    return {tile::uniform(span.begin), tile::uniform(span.end)};
  }

  [[nodiscard]] FOVEAL_DEVICE int own_row(int row) const {
    return place_.first_row + 8 * row + lane_ / tile::kRowLanes;
  }

  [[nodiscard]] FOVEAL_DEVICE int own_key() const { return lane_ % tile::kRowLanes * kLaneKeys; }

  [[nodiscard]] FOVEAL_DEVICE Span window_of(int row) const {
    return {item_.window.begin + row, item_.window.end + row};
  }

  FOVEAL_DEVICE void locate_bias() {
    const ElementMask& mask = params_.problem.mask;
    const int bytes = mask.dtype == DType::float32 ? 4 : 2;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int token = item_.first_token + std::min(own_row(row), item_.live_rows - 1);
      const std::int64_t offset =
          mask.strides.offset(item_.q_batch, token, place_.head) + own_key();
      bias_.rows[row] = static_cast<const char*>(mask.data) + offset * bytes;
    }
    bias_.keys = item_.keys.end - own_key();
  }

  template <int Pieces>
  FOVEAL_DEVICE void attend_to(Rows16 keys, Rows16 values, int first_key, Span plain) {
    constexpr int kKeys = Pieces * kPieceKeys;
    const bool wide_bias = params_.problem.mask.dtype == DType::float32;
    BiasTile<T, Pieces> bias;
    if (Biased && !wide_bias) bias.request(bias_, first_key);

    tile::Accumulator<kKeys> scores{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int block = 0; block < kKeys / 16; ++block) {
        std::uint32_t words[4];
        arch::load_matrices(words, keys.square(block, step));
        multiply(scores.values + 8 * block, queries_.steps[step], words);
      }
    }
    const float scale =
        tile::to_logits(scores, params_.scale, params_.scale.capped(), Biased, tile::NoPlace{});
    bool may_hide = false;
    if constexpr (Biased) {
      may_hide = wide_bias || arch::any_lane(bias.may_hide());
      if (!may_hide) {
        bias.template add_requested<false>(scores);
      } else if (wide_bias) {
        bias.add_wide(scores, bias_, first_key);
      } else {
        bias.template add_requested<true>(scores);
      }
    }
    if (first_key < plain.begin || first_key + kKeys > plain.end) hide_outside(scores, first_key);
    const std::uint32_t seen = may_hide ? seen_columns(scores) : ~0U;

    tile::Operand<T, kKeys> weights;
    float rescale[tile::kThreadRows];
    softmax_.weigh(weights, scores, scale, rescale);
    output_.scale_rows(rescale);
    if (Biased && arch::any_lane(~seen << (32 - kKeys / 4) != 0)) {
      add_values<true>(weights, values, seen);
    } else {
      add_values<false>(weights, values, seen);
    }
  }

  FOVEAL_DEVICE static void multiply(float* sums, const std::uint32_t (&left)[4],
                                     const std::uint32_t (&right)[4]) {
    arch::mma<T>(sums, left, right[0], right[1]);
    arch::mma<T>(sums + 4, left, right[2], right[3]);
  }

  // Bit 2 g + s of these masks is this thread's column s of group g.
  template <int Keys>
  FOVEAL_DEVICE void hide_outside(tile::Accumulator<Keys>& logits, int first_key) const {
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const Span window = window_of(own_row(row)).within(item_.keys);
      std::uint32_t visible = 0;
#pragma unroll
      for (int piece = 0; piece < Keys / kPieceKeys; ++piece) {
        const auto before = [&](int key) {
          const int count = key - (first_key + piece * kPieceKeys + own_key());
          return (1U << std::clamp(count, 0, int{kLaneKeys})) - 1;
        };
        visible |= (before(window.end) & ~before(window.begin)) << kLaneKeys * piece;
      }
#pragma unroll
      for (int i = 0; i < Keys / 4; ++i)
        if ((visible >> i & 1) == 0) logits.at(row, i / 2, i % 2) = -kInfinity;
    }
  }

  // Those that some live row sees. The others' values may hold NaN, which a weight of 0 keeps.
  template <int Keys>
  [[nodiscard]] FOVEAL_DEVICE std::uint32_t seen_columns(
      const tile::Accumulator<Keys>& logits) const {
    std::uint32_t seen = 0;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      std::uint32_t of_row = 0;
#pragma unroll
      for (int i = 0; i < Keys / 4; ++i)
        of_row |= logits.at(row, i / 2, i % 2) != -kInfinity ? 1U << i : 0;
      if (own_row(row) < item_.live_rows) seen |= of_row;
    }
#pragma unroll
    for (int distance = tile::kRowLanes; distance < tile::kWarpThreads; distance *= 2)
      seen |= arch::shuffle_xor(seen, distance);
    return seen;
  }

  // A thread's values are those of its own columns.
  template <bool OnlySeen, int Keys>
  FOVEAL_DEVICE void add_values(const tile::Operand<T, Keys>& weights, Rows16 values,
                                std::uint32_t seen) {
#pragma unroll
    for (int block = 0; block < Keys / 16; ++block) {
      const auto kept = [&](int group) {
        const std::uint32_t pair = seen >> (4 * block + 2 * group);
        return ((pair & 1) | (pair & 2) << 15) * 0xFFFFU;
      };
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        std::uint32_t words[4];
        arch::load_transposed_matrices(words, values.square(block, step));
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (OnlySeen) words[i] &= kept(i % 2);
        multiply(output_.values + 8 * step, weights.steps[block], words);
      }
    }
  }

  // Calls `visit(row, its address, how many of its channels exist)`.
  template <class Element, class Visit>
  FOVEAL_DEVICE void for_each_output_row(const Visit& visit) const {
    const Rows& out = params_.problem.outputs.out;
    Element* const first =
        static_cast<Element*>(out.data) +
        out.strides.offset(item_.q_batch, item_.first_token + own_row(0), place_.head);
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      visit(row, first + 8 * row * out.strides.token,
            own_row(row) < item_.rows ? params_.problem.value_dim : 0);
    }
  }

  FOVEAL_DEVICE void store_wide() const {
    for_each_output_row<float>([&](int row, float* channels, int count) {
      channels += 2 * (lane_ % tile::kRowLanes);
#pragma unroll
      for (int group = 0; group < Width / 8; ++group) {
        if (8 * group < count)
          tile::store_vector<2>(channels + 8 * group,
                                {{output_.at(row, group, 0), output_.at(row, group, 1)}});
      }
    });
  }

  FOVEAL_DEVICE void store_narrow() const {
    for_each_output_row<std::uint16_t>([&](int row, std::uint16_t* channels, int count) {
      tile::store_narrow_row<Width>(channels, count, [&](int group) {
        return arch::pack<T>(output_.at(row, group, 0), output_.at(row, group, 1));
      });
    });
  }

  const Params& params_;
  const Item& item_;
  int lane_ = tile::lane_index();
  TaskPlace place_{};
  BiasRows bias_{};
  tile::Operand<T, Width> queries_;
  tile::OnlineSoftmax softmax_;
  tile::Accumulator<Width> output_;
};

}  // namespace foveal::gpu::forward::short_keys
