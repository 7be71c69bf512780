#include "api/argument.h"

#include <algorithm>
#include <cmath>
#include <ostream>
#include <string>

#include "core/attention_problem.h"
#include "core/fail.h"

namespace foveal::api {
namespace {

constexpr int kHeadSizeStep = 8;

// More than any address space, and little enough that sums of a few offsets fit 64 bits.
constexpr std::int64_t kMaxAxisBytes = std::int64_t{1} << 56;

std::string list_of(DTypes dtypes) {
  std::string text;
  for (std::size_t i = 0; i < dtypes.size(); ++i) {
    if (i > 0) text += i + 1 == dtypes.size() ? " or " : ", ";
    text += name_of(dtypes[i]);
  }
  return text;
}

ByteRange checked_bytes(const Argument& argument) {
  const Tensor& tensor = argument.tensor();
  bool empty = false;
  for (const std::int64_t extent : argument.shape().values) {
    if (extent < 0) {
      fail(ErrorKind::value, argument.name(), " has shape ", argument.shape(),
           ", but no extent may be negative");
    }
    empty |= extent == 0;
  }
  if (empty) return {};

  const int element_bytes = size_of(tensor.dtype);
  const auto address = static_cast<std::int64_t>(reinterpret_cast<std::intptr_t>(tensor.data));
  if (tensor.data == nullptr) {
    fail(ErrorKind::value, argument.name(), " has shape ", argument.shape(),
         " and null data, but only an empty tensor may have no data");
  }
  if ((address & (element_bytes - 1)) != 0) {
    fail(ErrorKind::value, argument.name(), " starts at address ", tensor.data, ", but ",
         name_of(tensor.dtype), " data must be aligned to ", element_bytes, " bytes");
  }

  ByteRange range{address, address + element_bytes};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(tensor.shape[axis] - 1, tensor.strides[axis], &reach) ||
        __builtin_mul_overflow(reach, element_bytes, &reach) || reach > kMaxAxisBytes ||
        reach < -kMaxAxisBytes) {
      fail(ErrorKind::value, argument.name(), " has shape ", argument.shape(), " and strides ",
           argument.strides(), ", but a tensor must fit in the address space");
    }
    range.begin += std::min<std::int64_t>(reach, 0);
    range.end += std::max<std::int64_t>(reach, 0);
  }
  return range;
}

}  // namespace

const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return "float32";
    case DType::float16:
      return "float16";
    case DType::bfloat16:
      return "bfloat16";
    case DType::int32:
      return "int32";
    case DType::int64:
      return "int64";
    case DType::boolean:
      return "bool";
    case DType::float8_e4m3:
      return "float8_e4m3fn";
    case DType::float8_e5m2:
      return "float8_e5m2";
  }
  return "unknown";
}

std::ostream& operator<<(std::ostream& stream, const Name& name) {
  stream << name.text;
  if (name.member != nullptr) stream << '[' << name.index << "]." << name.member;
  return stream;
}

std::ostream& operator<<(std::ostream& stream, Axes axes) {
  stream << '[';
  for (std::size_t i = 0; i < axes.values.size(); ++i) {
    stream << (i > 0 ? ", " : "") << axes.values[i];
  }
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, DeviceName name) {
  if (name.device.kind == DeviceKind::cuda) return stream << "cuda:" << name.device.index;
  stream << "cpu";
  return name.device.index == 0 ? stream : stream << ':' << name.device.index;
}

float checked_scale(std::optional<float> scale, int head_size) {
  if (!scale) return static_cast<float>(1 / std::sqrt(head_size));
  if (!std::isfinite(*scale)) fail(ErrorKind::value, "scale is ", *scale, ", but must be finite");
  return *scale;
}

Argument::Argument(Name name, const Tensor& tensor, DTypes accepted)
    : name_(name), tensor_(&tensor) {
  if (tensor.rank < 0 || tensor.rank > Tensor::kMaxRank) {
    fail(ErrorKind::value, name_, " has rank ", tensor.rank, ", but a tensor has 0 to ",
         Tensor::kMaxRank, " axes");
  }
  if (std::ranges::find(accepted, tensor.dtype) == accepted.end()) {
    fail(ErrorKind::type, name_, " has dtype ", name_of(tensor.dtype), ", but must be ",
         list_of(accepted));
  }
  bytes_ = checked_bytes(*this);
}

void Argument::require_rank(int rank, const char* layout) const {
  if (tensor_->rank == rank) return;
  fail(ErrorKind::value, name_, " has shape ", shape(), ", but must have rank ", rank, ": ",
       layout);
}

void Argument::require_shape(std::span<const std::int64_t> expected, const char* reason) const {
  if (std::ranges::equal(shape().values, expected)) return;
  fail(ErrorKind::value, name_, " has shape ", shape(), ", but must have shape ", Axes{expected},
       ": ", reason);
}

void Argument::require_device_of(const Argument& other) const {
  if (tensor_->device == other.tensor_->device) return;
  fail(ErrorKind::value, name_, " is on device ", DeviceName{tensor_->device}, ", but must be on ",
       DeviceName{other.tensor_->device}, ", as ", other.name_, " is");
}

void Argument::require_dtype_of(const Argument& other) const {
  if (tensor_->dtype == other.tensor_->dtype) return;
  fail(ErrorKind::type, name_, " has dtype ", name_of(tensor_->dtype), ", but must be ",
       name_of(other.tensor_->dtype), ", as ", other.name_, " is");
}

void Argument::require_head_size_of(const Argument& other) const {
  if (any_head_size() == other.any_head_size()) return;
  fail(ErrorKind::value, name_, " has head size ", any_head_size(), ", but must have ", other.name_,
       "'s head size, ", other.any_head_size());
}

void Argument::require_adjacent_channels() const {
  const int last = rank() - 1;
  if (tensor_->strides[last] == 1 || tensor_->shape[last] <= 1 || empty()) return;
  fail(ErrorKind::value, name_, " has strides ", strides(),
       ", but its last axis must be contiguous (stride 1)");
}

void Argument::require_scalable() const {
  if (is_float8(tensor_->dtype)) return;
  fail(ErrorKind::type, name_, " has a scale and dtype ", name_of(tensor_->dtype),
       ", but only float8_e4m3fn and float8_e5m2 take a scale");
}

int Argument::count(int axis, const char* what) const {
  const std::int64_t extent = tensor_->shape[axis < 0 ? rank() + axis : axis];
  if (extent >= kMaxTokens) {
    fail(ErrorKind::value, name_, " has ", extent, " ", what, " (shape ", shape(),
         "), but must have fewer than ", kMaxTokens);
  }
  return static_cast<int>(extent);
}

FourAxes Argument::broadcast_strides(const FourAxes& full, const char* layout) const {
  const int missing = static_cast<int>(full.size()) - rank();
  FourAxes result{};
  for (int axis = 0; axis < rank(); ++axis) {
    const std::int64_t extent = tensor_->shape[axis];
    if (missing < 0 || (extent != 1 && extent != full[missing + axis])) {
      fail(ErrorKind::value, name_, " has shape ", shape(), ", but must broadcast to ", layout,
           " = ", Axes{full});
    }
    result[missing + axis] = stride(axis);
  }
  return result;
}

int Argument::head_size() const {
  const std::int64_t size = tensor_->shape[rank() - 1];
  if (size < kHeadSizeStep || size > kMaxHeadSize || size % kHeadSizeStep != 0) {
    fail(ErrorKind::value, name_, " has head size ", size, " (shape ", shape(),
         "), but it must be a multiple of ", kHeadSizeStep, " from ", kHeadSizeStep, " to ",
         kMaxHeadSize);
  }
  return static_cast<int>(size);
}

int Argument::any_head_size() const {
  const std::int64_t size = tensor_->shape[rank() - 1];
  if (size < 1 || size > kMaxHeadSize) {
    fail(ErrorKind::value, name_, " has head size ", size, " (shape ", shape(),
         "), but it must be from 1 to ", kMaxHeadSize);
  }
  return static_cast<int>(size);
}

Strides Argument::strides_up_to(int head_axis, bool batched) const {
  const auto& strides = tensor_->strides;
  return {batched ? strides[head_axis - 2] : 0, strides[head_axis - 1], strides[head_axis]};
}

Rows Argument::rows(bool batched) const {
  require_adjacent_channels();
  return {tensor_->data, tensor_->dtype, strides_up_to(rank() - 2, batched)};
}

Rows Argument::rows_of_one(bool batched) const {
  return {tensor_->data, tensor_->dtype, strides_up_to(rank() - 1, batched)};
}

RowScalars Argument::row_scalars(bool batched) const {
  return {static_cast<float*>(tensor_->data), strides_up_to(rank() - 1, batched)};
}

FloatVector Argument::float_vector() const {
  return {tensor_->data, tensor_->dtype, tensor_->strides[0]};
}

IndexVector Argument::index_vector() const {
  if (empty()) return {};
  if (tensor_->dtype == DType::int32) {
    return {.narrow = static_cast<const std::int32_t*>(tensor_->data),
            .stride = tensor_->strides[0]};
  }
  return {.wide = static_cast<const std::int64_t*>(tensor_->data), .stride = tensor_->strides[0]};
}

}  // namespace foveal::api
