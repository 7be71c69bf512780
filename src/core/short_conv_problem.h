// A call of `short_conv` or of its backward pass, after validation.
#pragma once

#include <cstdint>

#include "core/views.h"
#include "foveal/short_conv.h"
#include "foveal/tensor.h"

namespace foveal {

// Both back ends keep a channel's numbers as this many terms: the weights, of which the last is the
// token's own whatever the width, and then the bias.
inline constexpr int kConvTerms = kMaxConvWidth + 1;
inline constexpr int kBiasTerm = kMaxConvWidth;

// The earlier tokens that an output can depend on.
inline constexpr int kConvHistory = kMaxConvWidth - 1;

// [entry, row, channel] with any strides. A row is a token, a column of a state, or one weight of
// each channel. Null data means absent or empty.
struct ChannelRows {
  void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t entry_stride = 0;
  std::int64_t row_stride = 0;
  std::int64_t channel_stride = 0;

  // These two are always inlined so that cpu/simd may call them.
  [[nodiscard, gnu::always_inline]] constexpr bool present() const { return data != nullptr; }

  [[nodiscard, gnu::always_inline]] constexpr std::int64_t offset(std::int64_t entry,
                                                                  std::int64_t row,
                                                                  std::int64_t channel) const {
    return entry * entry_stride + row * row_stride + channel * channel_stride;
  }
};

struct ShortConvProblem {
  Device device{};
  int sequences = 0;
  int tokens = 0;  // the extent of the token axis: per batch entry, or in all when packed
  int channels = 0;
  int width = 0;
  int state_columns = 0;
  int state_count = 0;
  bool silu = false;

  ChannelRows x{};
  ChannelRows weight{};
  ChannelRows bias{};
  ChannelRows out{};
  ChannelRows initial_state{};
  ChannelRows final_state{};
  IndexVector cu_seqlens{};
  IndexVector state_slots{};

  [[nodiscard]] constexpr bool packed() const { return cu_seqlens.present(); }
  [[nodiscard]] constexpr int entries() const { return packed() ? 1 : sequences; }
};

// `conv` has no outputs and no slots.
struct ShortConvBackwardProblem {
  ShortConvProblem conv;
  ChannelRows d_out{};
  ChannelRows d_final_state{};
  ChannelRows d_x{};
  ChannelRows d_weight{};
  ChannelRows d_bias{};
  ChannelRows d_initial_state{};
};

}  // namespace foveal
