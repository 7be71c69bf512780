// A thread's chunks of a few consecutive tokens, and how they move to and from a state.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/short_conv_problem.h"
#include "core/short_conv_runs.h"
#include "kernels/short_conv/chunks.cuh"
#include "kernels/short_conv/params.h"
#include "kernels/short_conv/tuning.h"

namespace foveal::gpu::conv {

// The oldest token is first. A state's columns are the last rows.
struct Window {
  Chunk rows[kMaxConvWidth]{};

  FOVEAL_DEVICE void push(const Chunk& newest) {
#pragma unroll
    for (int row = 0; row < kConvHistory; ++row) rows[row] = rows[row + 1];
    rows[kConvHistory] = newest;
  }

  // Element i of the result is element `index_of(i)` of all the rows, which must be a constant.
  template <class T, class IndexOf>
  [[nodiscard]] FOVEAL_DEVICE Chunk gather(const IndexOf& index_of) const {
    const auto word_at = [&](int word) { return rows[word / 4].words[word % 4]; };
    Chunk chunk;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      if constexpr (std::is_same_v<T, float>) {
        chunk.words[word] = word_at(index_of(word));
      } else {
        const int low = index_of(2 * word);
        const int high = index_of(2 * word + 1);
        chunk.words[word] =
            arch::permute_bytes(word_at(low / 2), word_at(high / 2),
                                (low % 2 == 0 ? 0x10 : 0x32) | (high % 2 == 0 ? 0x5400 : 0x7600));
      }
    }
    return chunk;
  }
};

// Of the `count` tokens before `end`, those that the sequence has.
template <class T>
FOVEAL_DEVICE Window load_tokens(const ChannelRows& x, const ConvPiece& piece, int end, int count,
                                 int channel) {
  const T* const past_last = address_in<T>(x, piece.entry, piece.tokens.first + end, channel);
  Window window;
#pragma unroll
  for (int age = kMaxConvWidth; age > 0; --age) {
    if (age <= count && age <= end) {
      window.rows[kMaxConvWidth - age] = load_chunk(past_last - age * x.row_stride);
    }
  }
  return window;
}

// A short piece asks for the next one's data, whose warp would otherwise wait most of the time.
FOVEAL_DEVICE bool prefetches(const ConvPiece& piece) {
  return piece.is_followed && piece.end - piece.begin <= kMostPrefetchingTokens;
}

// It takes the next sequence to be as long as this one.
template <class T>
FOVEAL_DEVICE void prefetch_next_tokens(const ShortConvProblem& problem, const ChannelRows& rows,
                                        const ConvPiece& piece, int channel) {
  const int first = problem.packed() ? piece.tokens.first + piece.tokens.count : 0;
  const T* row = address_in<T>(rows, problem.packed() ? 0 : piece.entry + 1, first, channel);
  const int wanted = std::min(piece.tokens.count, int{kMostPrefetchedRows});
#pragma unroll 1
  for (int left = std::min(wanted, problem.tokens - first); left > 0; --left) {
    arch::prefetch_global(row);
    row += rows.row_stride;
  }
}

// A thread's channels of one state.
template <class T>
class State {
 public:
  FOVEAL_DEVICE State(const ShortConvProblem& problem, const ChannelRows& states, StateOrder order,
                      int slot, int channel)
      : first_(address_in<Bits>(states, slot, 0, channel)),
        states_(&states),
        order_(order),
        columns_(problem.state_columns),
        channels_(problem.channels - channel) {}

  [[nodiscard]] FOVEAL_DEVICE Chunk load_column(int column) const {
    const Bits* element = first_ + column * states_->row_stride;
    if (order_ == StateOrder::by_column) return load_chunk(element);
    Chunk chunk{};
#pragma unroll
    for (int i = 0; i < kChannels; ++i, element += states_->channel_stride) {
      if (i < channels_) chunk.words[i / kPerWord] |= std::uint32_t{*element} << i % kPerWord * 16;
    }
    return chunk;
  }

  FOVEAL_DEVICE void store_column(int column, const Chunk& chunk) const {
    Bits* element = first_ + column * states_->row_stride;
    if (order_ == StateOrder::by_column) return arch::store_global(element, chunk);
#pragma unroll
    for (int i = 0; i < kChannels; ++i, element += states_->channel_stride) {
      if (i < channels_)
        *element = static_cast<Bits>(chunk.words[i / kPerWord] >> i % kPerWord * 16);
    }
  }

  [[nodiscard]] FOVEAL_DEVICE Window load() const {
    Window window;
    if (order_ == StateOrder::by_channel) {
      with_columns([&](auto columns) { window = load_by_channel<columns>(); });
    } else if (order_ == StateOrder::by_column) {
#pragma unroll
      for (int age = kMaxConvWidth; age > 0; --age) {
        if (age <= columns_) window.rows[kMaxConvWidth - age] = load_column(columns_ - age);
      }
    } else {
#pragma unroll 1
      for (int column = 0; column < columns_; ++column) window.push(load_column(column));
    }
    return window;
  }

  FOVEAL_DEVICE void prefetch() const {
    const std::int64_t step = order_ == StateOrder::by_channel ? kChannels : states_->row_stride;
#pragma unroll
    for (int i = 0; i < kMaxConvWidth; ++i) {
      if (i < columns_) arch::prefetch_global(first_ + i * step);
    }
  }

  FOVEAL_DEVICE void store(const Window& window) const {
    if (order_ == StateOrder::by_channel) {
      return with_columns([&](auto columns) { store_by_channel<columns>(window); });
    }
#pragma unroll
    for (int age = kMaxConvWidth; age > 0; --age) {
      if (age <= columns_) store_column(columns_ - age, window.rows[kMaxConvWidth - age]);
    }
  }

 private:
  using Bits = std::conditional_t<std::is_same_v<T, float>, std::uint32_t, std::uint16_t>;
  static constexpr int kChannels = kChunkChannels<T>;
  static constexpr int kPerWord = kChannels / 4;

  // A dense state of one column is `by_column`.
  template <class Function>
  FOVEAL_DEVICE void with_columns(const Function& function) const {
    static_assert(kMaxConvWidth == 4);
    if (columns_ == 4) return function(std::integral_constant<int, 4>{});
    if (columns_ == 3) return function(std::integral_constant<int, 3>{});
    function(std::integral_constant<int, 2>{});
  }

  template <int Columns>
  [[nodiscard]] FOVEAL_DEVICE Window load_by_channel() const {
    Window stored;
    Window window;
#pragma unroll
    for (int i = 0; i < Columns; ++i) stored.rows[i] = load_chunk(first_ + i * kChannels);
#pragma unroll
    for (int column = 0; column < Columns; ++column) {
      window.rows[kMaxConvWidth - Columns + column] =
          stored.gather<T>([&](int channel) { return channel * Columns + column; });
    }
    return window;
  }

  template <int Columns>
  FOVEAL_DEVICE void store_by_channel(const Window& window) const {
#pragma unroll
    for (int i = 0; i < Columns; ++i) {
      arch::store_global(first_ + i * kChannels, window.gather<T>([&](int element) {
        const int place = i * kChannels + element;
        return (kMaxConvWidth - Columns + place % Columns) * kChannels + place / Columns;
      }));
    }
  }

  Bits* first_;
  const ChannelRows* states_;
  StateOrder order_;
  int columns_;
  int channels_;  // from this thread's first to the tensor's last
};

// The tokens before a piece: from x, from the initial state, or zeros.
template <class T>
FOVEAL_DEVICE Window load_history(const ShortConvProblem& problem, StateOrder order,
                                  const ConvPiece& piece, int channel) {
  if (!piece.leads) return load_tokens<T>(problem.x, piece, piece.begin, kConvHistory, channel);
  if (!problem.initial_state.present() || piece.slot < 0) return {};
  return State<T>(problem, problem.initial_state, order, piece.slot, channel).load();
}

}  // namespace foveal::gpu::conv
