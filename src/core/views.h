// Validated views, in the form that both back ends read. Strides count elements.
// Their functions are constexpr so that kernels can call them too.
#pragma once

#include <cstdint>

#include "foveal/tensor.h"

namespace foveal {

// The channels of a head, in every kind of softmax attention.
inline constexpr int kMaxHeadSize = 256;

// [batch, token, head, ...]. A packed tensor is a single batch entry.
struct Strides {
  std::int64_t batch = 0;
  std::int64_t token = 0;
  std::int64_t head = 0;

  [[nodiscard]] constexpr std::int64_t offset(std::int64_t batch_idx, std::int64_t token_idx,
                                              std::int64_t head_idx) const {
    return batch_idx * batch + token_idx * token + head_idx * head;
  }
};

struct RowsShape {
  int batch = 0;
  int tokens = 0;
  int heads = 0;
  int width = 0;

  [[nodiscard]] constexpr std::int64_t rows() const { return std::int64_t{batch} * tokens * heads; }

  [[nodiscard]] constexpr Strides contiguous_strides() const {
    return {std::int64_t{tokens} * heads * width, std::int64_t{heads} * width, width};
  }
};

// A vector of adjacent elements for each (batch, token, head). Null data means absent.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::float32;
  Strides strides{};
};

// One fp32 number for each (batch, token, head). Null data means absent.
struct RowScalars {
  float* data = nullptr;
  Strides strides{};
};

// What turns stored FP8 numbers into real ones. An axis that broadcasts has stride 0.
struct Scales {
  const float* data = nullptr;  // null stands for 1
  Strides strides{};

  // In a cache: from key to key.
  [[nodiscard]] constexpr bool vary() const {
    return data != nullptr && (strides.batch != 0 || strides.token != 0);
  }

  [[nodiscard]] constexpr float at(std::int64_t batch, std::int64_t token, int head) const {
    return data != nullptr ? data[strides.offset(batch, token, head)] : 1;
  }
};

// A vector of fp32, fp16 or bf16 numbers. Null data means absent.
struct FloatVector {
  const void* data = nullptr;
  DType dtype = DType::float32;
  std::int64_t stride = 0;
};

// A vector of int32 or int64 numbers that the user supplied: trust none of them.
struct IndexVector {
  const std::int32_t* narrow = nullptr;
  const std::int64_t* wide = nullptr;
  std::int64_t stride = 0;

  [[nodiscard]] constexpr bool present() const { return narrow != nullptr || wide != nullptr; }

  [[nodiscard]] constexpr std::int64_t element(std::int64_t offset) const {
    return narrow != nullptr ? narrow[offset] : wide[offset];
  }

  [[nodiscard]] constexpr std::int64_t operator[](std::int64_t index) const {
    return element(index * stride);
  }

  [[nodiscard]] constexpr int clamped(std::int64_t index, int low, int high) const {
    const std::int64_t value = (*this)[index];
    if (value < low) return low;
    return value > high ? high : static_cast<int>(value);
  }
};

// One sequence's tokens along a tensor's token axis.
struct TokenRange {
  int first = 0;
  int count = 0;
};

// It lies within [0, tokens] whatever the offsets hold, and is all of that if they are absent.
constexpr TokenRange token_range(const IndexVector& offsets, int index, int tokens) {
  if (!offsets.present()) return {0, tokens};
  const int first = offsets.clamped(index, 0, tokens);
  return {first, offsets.clamped(index + 1, first, tokens) - first};
}

// Where softmax attention leaves its results. Every member that is present is written.
struct SoftmaxOutputs {
  Rows out{};
  RowScalars lse{};
  RowScalars row_max{};
  RowScalars row_sum{};

  // With row statistics, `out` is not divided by the row sum.
  [[nodiscard]] constexpr bool normalized() const { return row_sum.data == nullptr; }
};

}  // namespace foveal
