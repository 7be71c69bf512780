// A tensor with the name that errors give it, and the checks that every operation makes of one.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <optional>
#include <span>

#include "core/views.h"
#include "foveal/tensor.h"

namespace foveal::api {

// Prints as `q`, or for a member of a list's element as `states[2].acc`.
struct Name {
  const char* text = "";
  std::int64_t index = 0;
  const char* member = nullptr;
};

// A shape or strides. Prints as `[2, 3]`.
struct Axes {
  std::span<const std::int64_t> values;
};

// The bytes that a tensor touches lie in [begin, end).
struct ByteRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

using FourAxes = std::array<std::int64_t, 4>;

using DTypes = std::span<const DType>;
inline constexpr std::array kFloatTypes{DType::float32, DType::float16, DType::bfloat16};
inline constexpr std::array kFloat8Types{DType::float8_e4m3, DType::float8_e5m2};
inline constexpr std::array kInputTypes{DType::float32, DType::float16, DType::bfloat16,
                                        DType::float8_e4m3, DType::float8_e5m2};
inline constexpr std::array kIndexTypes{DType::int32, DType::int64};
inline constexpr std::array kFloat32Only{DType::float32};

// Of one of kInputTypes.
constexpr bool is_float8(DType dtype) { return size_of(dtype) == 1; }

const char* name_of(DType dtype);
std::ostream& operator<<(std::ostream& stream, const Name& name);
std::ostream& operator<<(std::ostream& stream, Axes axes);

// Prints as `cpu` or `cuda:0`.
struct DeviceName {
  Device device;
};
std::ostream& operator<<(std::ostream& stream, DeviceName name);

// The scale that was given, which must be finite, or else head_size^-0.5.
float checked_scale(std::optional<float> scale, int head_size);

// Refers to its tensor, which must outlive it.
class Argument {
 public:
  // Checks what holds for any tensor: its rank and shape make sense, its type is among `accepted`,
  // and its data is there and aligned.
  Argument(Name name, const Tensor& tensor, DTypes accepted);

  [[nodiscard]] const Name& name() const { return name_; }
  [[nodiscard]] const Tensor& tensor() const { return *tensor_; }
  [[nodiscard]] int rank() const { return tensor_->rank; }
  [[nodiscard]] Axes shape() const { return leading(tensor_->shape); }
  [[nodiscard]] Axes strides() const { return leading(tensor_->strides); }
  [[nodiscard]] ByteRange bytes() const { return bytes_; }
  [[nodiscard]] bool empty() const { return bytes_.begin == bytes_.end; }

  // `layout` and `reason` finish the error's sentence.
  void require_rank(int rank, const char* layout) const;
  void require_shape(std::span<const std::int64_t> expected, const char* reason) const;
  void require_shape(std::initializer_list<std::int64_t> expected, const char* reason) const {
    require_shape(std::span(expected.begin(), expected.size()), reason);
  }
  void require_device_of(const Argument& other) const;
  void require_dtype_of(const Argument& other) const;
  void require_head_size_of(const Argument& other) const;
  void require_adjacent_channels() const;
  void require_scalable() const;  // for a tensor that comes with a scale

  // An axis's extent, which must be below kMaxTokens. Negative axes count from the last.
  [[nodiscard]] int count(int axis, const char* what) const;

  // An axis's stride, or 0 if it has one entry and so broadcasts.
  [[nodiscard]] std::int64_t stride(int axis) const {
    return tensor_->shape[axis] == 1 ? 0 : tensor_->strides[axis];
  }

  // The strides with which it broadcasts to `full`, by NumPy's rule. `layout` names those axes.
  [[nodiscard]] FourAxes broadcast_strides(const FourAxes& full, const char* layout) const;

  // The last axis's extent, which must be a head size that the kernels take, or that padding
  // turns into one.
  [[nodiscard]] int head_size() const;
  [[nodiscard]] int any_head_size() const;

  // Views of a tensor whose rank is already checked. Those with (batch, token, head) strides take
  // them from the innermost axes, and have a batch axis only if `batched`.
  [[nodiscard]] Rows rows(bool batched) const;         // checks that the last axis is contiguous
  [[nodiscard]] Rows rows_of_one(bool batched) const;  // of a tensor with no channel axis
  [[nodiscard]] RowScalars row_scalars(bool batched) const;
  [[nodiscard]] FloatVector float_vector() const;
  [[nodiscard]] IndexVector index_vector() const;

 private:
  [[nodiscard]] Axes leading(std::span<const std::int64_t> values) const {
    return {values.first(static_cast<std::size_t>(rank()))};
  }
  [[nodiscard]] Strides strides_up_to(int head_axis, bool batched) const;

  Name name_;
  const Tensor* tensor_;
  ByteRange bytes_;
};

}  // namespace foveal::api
