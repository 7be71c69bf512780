// A state warp's step through one chunk. preparation.cuh has the symbols. S is the state, values by
// keys, and E its gradient:
//
//   forward                                reverse
//   U = T (V - Ks S^T)                     Z = T^T (P^T dO + Ke E^T)       v's gradient
//   O = Qs S^T + P U
//   S <- S e^G_end + U^T Ke                E <- E e^G_end + dO^T Qs - Z^T Ks
//
// Everything here has the state's rows as its rows, and tokens or keys as its columns. `Unit` has
// one architecture's products, which may be asynchronous, and moves the values and the output.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "kernels/delta/chunked/records.cuh"
#include "kernels/delta/chunked/storage.cuh"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/fragments.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {

template <class Shared>
using State = tile::Accumulator<Shared::kKeyDim>;

template <class Shared, class Unit, bool Reverse>
class Scanner {
 public:
  // With `half`, the values are fp16, and so is the forward output.
  FOVEAL_DEVICE Scanner(Shared& shared, const Unit& unit, bool half)
      : shared_(shared), unit_(unit), half_(half) {}

  // U goes to `saved`, which is this lane's first word of a square, unless that is null.
  FOVEAL_DEVICE void advance(State<Shared>& state, std::uint32_t* saved) {
    Operands operands;
    step<true, true>(state, operands, begin_chunk());
    if (!Reverse && saved != nullptr) store_fragment(saved, operands.reads.steps[0]);
    Unit::template await<0>(state);
    shared_.ring.release(at_);
  }

  // With no output. The first state takes the values; a second is F, which takes none.
  template <int Count>
  FOVEAL_DEVICE void map(State<Shared> (&states)[Count]) {
    Operands operands;
    step<true, false>(states[0], operands, begin_chunk());
    Unit::template await<0>(states[0]);
    if constexpr (Count > 1) {
      step<false, false>(states[1], operands, {});
      Unit::template await<0>(states[1]);
    }
    shared_.ring.release(at_);
  }

 private:
  // A step returns while its last products still read these.
  struct Operands {
    Tokens reads;
    Tokens writes;
  };

  FOVEAL_DEVICE auto& tiles() { return shared_.tiles[at_.slot]; }
  FOVEAL_DEVICE auto& factors() { return shared_.factors[at_.slot]; }

  FOVEAL_DEVICE Tokens begin_chunk() {
    at_ = cursor_.take();
    shared_.ring.wait_full(at_);
    Tokens values = unit_.take_values(tiles());
    if (Reverse && half_) tile::convert<Half, BFloat16>(values.steps[0]);
    return values;
  }

  template <bool HasValues, bool HasOutput>
  FOVEAL_DEVICE void step(State<Shared>& state, Operands& operands, Tokens values) {
    if constexpr (Reverse) {
      reverse_step<HasValues, HasOutput>(state, operands, values);
    } else {
      forward_step<HasValues, HasOutput>(state, operands, values);
    }
  }

  template <bool HasValues, bool HasOutput>
  FOVEAL_DEVICE void forward_step(State<Shared>& state, Operands& operands, Tokens& values) {
    tile::Accumulator<(HasOutput ? 2 : 1) * kChunkTokens> recalled;  // by queries, then by keys
    Four key_scale{};
    recall(recalled, state, tiles().readers, HasOutput ? kQueryRow : kKeyRow, values,
           [&] { key_scale = own(factors().key_scale); });
    TokenMatrix by_keys = columns<HasOutput ? 1 : 0>(recalled);
    by_keys.scale_columns(0, key_scale.elements);
    // A V in bf16 is exact there, and V - Ks S^T is not, so the two go through T apart.
    if (HasValues && half_) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < TokenMatrix::kValues; ++i)
        by_keys.values[i] += tile::unpack<Half>(values.steps[0][i / 2], i % 2);
      values = {};
    }
    Tokens predicted = rounded(by_keys);
    TokenMatrix updates;
    if constexpr (HasValues) Unit::hold(values);
    Unit::start(predicted);
    if constexpr (HasValues) transform<Form::plain>(updates, values, false);
    transform<Form::plain>(updates, predicted, HasValues);
    Unit::commit();
    TokenMatrix output;
    if constexpr (HasOutput) output = scaled(columns<0>(recalled), factors().query_scale);
    const Four end_key_scale = own(factors().end_key_scale);

    Unit::template await<0>(updates);
    if constexpr (HasOutput) operands.reads = rounded(updates);
    if constexpr (!Shared::kPerChannel) updates.scale_columns(0, end_key_scale.elements);
    operands.writes = rounded(updates);
    if constexpr (HasOutput) Unit::hold(output, operands.reads);
    Unit::start(state, operands.writes);
    if constexpr (HasOutput) {
      unit_.template mix<Form::transposed>(output, operands.reads, factors().scores, true);
      Unit::commit();
    }
    unit_.update(state, operands.writes, tiles().end_key_tile(), Shared::Tiles::kEndKeyRow);
    if constexpr (Shared::kPerChannel) unit_.update(state, operands.writes, tiles().end_keys[1], 0);
    Unit::commit();
    if constexpr (HasOutput) {
      Unit::template await<1>(output);
      send(output, half_);
    }
  }

  template <bool HasValues, bool HasOutput>
  FOVEAL_DEVICE void reverse_step(State<Shared>& state, Operands& operands, Tokens& d_out) {
    TokenMatrix d_updates;
    TokenMatrix through_output;
    const auto add_output = [&](TokenMatrix& sum, bool accumulate) {
      unit_.template mix<Form::plain>(sum, d_out, factors().scores, accumulate);
    };
    recall(d_updates, state, tiles().end_key_tile(), Shared::Tiles::kEndKeyRow, d_out, [&] {
      if constexpr (HasValues && Shared::kPerChannel) add_output(d_updates, true);
      if constexpr (HasOutput && !Shared::kPerChannel) add_output(through_output, false);
    });
    if constexpr (!Shared::kPerChannel) {
      d_updates = scaled(d_updates, factors().end_key_scale);
      if constexpr (HasOutput) {
        Unit::hold(through_output);
#pragma unroll
        for (int i = 0; i < TokenMatrix::kValues; ++i)
          d_updates.values[i] += through_output.values[i];
      } else if constexpr (HasValues) {  // a map had no registers for it earlier
        Unit::start(d_updates);
        add_output(d_updates, true);
        Unit::commit();
        Unit::template await<0>(d_updates);
      }
    }
    Tokens rounded_d_updates = rounded(d_updates);
    TokenMatrix d_values;
    Unit::start(rounded_d_updates);
    transform<Form::transposed>(d_values, rounded_d_updates, false);
    Unit::commit();
    if constexpr (HasValues) {
      TokenMatrix widened;
#pragma unroll
      for (int i = 0; i < TokenMatrix::kValues; ++i)
        widened.values[i] = tile::unpack<BFloat16>(d_out.steps[0][i / 2], i % 2);
      operands.reads = rounded(scaled(widened, factors().query_scale));
    }

    Unit::template await<0>(d_values);
    operands.writes = rounded(scaled(d_values, factors().key_scale));
    if constexpr (HasValues) Unit::hold(operands.reads);
    Unit::start(state, operands.writes);
    if constexpr (HasValues) unit_.update(state, operands.reads, tiles().readers, kQueryRow);
    unit_.update(state, operands.writes, tiles().readers, kKeyRow);
    Unit::commit();
    if constexpr (HasOutput) send(d_values, false);
  }

  // recalled = state * tile^T, and then the state decays. It is rounded a batch of keys at a time,
  // as the registers allow. `also` runs beside the last batch, and may add products of `values`.
  template <int Columns, class Tile, class Also>
  FOVEAL_DEVICE void recall(tile::Accumulator<Columns>& recalled, State<Shared>& state, Tile& tile,
                            int first_row, Tokens& values, const Also& also) {
    constexpr int kSteps = Unit::kRoundedKeys / 16;
#pragma unroll
    for (int first = 0; first < Shared::kKeyDim / 16; first += kSteps) {
      tile::Operand<BFloat16, Unit::kRoundedKeys> batch;
#pragma unroll
      for (int i = 0; i < 4 * kSteps; ++i) {
        batch.steps[i / 4][i % 4] = arch::pack<BFloat16>(state.values[8 * first + 2 * i],
                                                         state.values[8 * first + 2 * i + 1]);
      }
      // Not while products run: ptxas would copy the state, or wait for them.
      decay<kSteps>(state, first);
      const bool is_last = first + kSteps == Shared::kKeyDim / 16;
      if (is_last) Unit::hold(values);
      Unit::start(batch, state);
      unit_.recall(recalled, batch, tile, first_row, first);
      if (is_last) also();
      Unit::commit();
      Unit::template await<0>(recalled);
    }
  }

  template <int Steps>
  FOVEAL_DEVICE void decay(State<Shared>& state, int first_step) {
#pragma unroll
    for (int step = first_step; step < first_step + Steps; ++step) {
      if constexpr (Shared::kPerChannel) {
        state.scale_columns(step, own(factors().decay[step]).elements);
      } else {
        const float factor = factors().decay[0].at(0);
        state.scale_columns(step, {factor, factor, factor, factor});
      }
    }
  }

  template <Form As>
  FOVEAL_DEVICE void transform(TokenMatrix& sum, const Tokens& left, bool accumulate) {
    unit_.template mix<As>(sum, left, factors().transform[0], accumulate);
    unit_.template mix<As>(sum, left, factors().transform[1], true);
  }

  FOVEAL_DEVICE void send(const TokenMatrix& output, bool half) {
    Fragment words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float left = output.values[2 * i];
      const float right = output.values[2 * i + 1];
      words[i] = half ? arch::pack<Half>(left, right) : arch::pack<BFloat16>(left, right);
    }
    unit_.send_output(tiles(), words);
  }

  template <int Part, int Columns>
  FOVEAL_DEVICE static TokenMatrix columns(const tile::Accumulator<Columns>& all) {
    TokenMatrix part;
#pragma unroll
    for (int i = 0; i < TokenMatrix::kValues; ++i)
      part.values[i] = all.values[Part * TokenMatrix::kValues + i];
    return part;
  }

  [[nodiscard]] FOVEAL_DEVICE Four own(const ColumnFactors& factors) const {
    return factors.by_lane[row_lane_];
  }

  [[nodiscard]] FOVEAL_DEVICE TokenMatrix scaled(TokenMatrix matrix,
                                                 const ColumnFactors& factors) const {
    matrix.scale_columns(0, own(factors).elements);
    return matrix;
  }

  Shared& shared_;
  Unit unit_;
  bool half_;
  // A shuffle hides its origin, or ptxas would derive it anew for every chunk, from a special
  // register that is slow to read.
  int row_lane_ = arch::shuffle(tile::lane_index() % tile::kRowLanes, tile::lane_index());
  tile::RingCursor<Shared::kSlots> cursor_;
  tile::RingCursor<Shared::kSlots> at_;
};

}  // namespace foveal::gpu::delta::chunked
