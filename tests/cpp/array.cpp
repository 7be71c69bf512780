#include "array.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace foveal::test {
namespace {

// A 16-bit or 8-bit format, worked from its definition rather than by moving bits.
struct Format {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity = true;

  [[nodiscard]] int one() const { return 1 << mantissa_bits; }
  [[nodiscard]] int sign() const { return one() << exponent_bits; }
  [[nodiscard]] int overflow() const { return sign() - (has_infinity ? one() : 1); }
  [[nodiscard]] int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }

  [[nodiscard]] double decode(int bits) const {
    if (bits >= sign()) return -decode(bits - sign());
    if (bits >= overflow()) return has_infinity && bits == overflow() ? kInf : kNaN;
    const int octave = std::max(bits / one() - 1, 0);
    return std::ldexp(bits - octave * one(), least_exponent() + octave - mantissa_bits);
  }

  [[nodiscard]] int encode(double value) const {
    if (std::isnan(value)) return sign() - 1;
    if (std::signbit(value)) return sign() + encode(-value);
    if (std::isinf(value)) return overflow();
    const int exponent = std::max(std::ilogb(value), least_exponent());
    const auto units = static_cast<int>(std::rint(std::ldexp(value, mantissa_bits - exponent)));
    return std::min((exponent - least_exponent()) * one() + units, overflow());
  }
};

Format format_of(DType dtype) {
  if (dtype == DType::float8_e4m3) return {4, 3, false};
  if (dtype == DType::float8_e5m2) return {5, 2};
  return dtype == DType::float16 ? Format{5, 10} : Format{8, 7};
}

void* address_of(const Tensor& tensor, const Index& index) {
  std::int64_t offset = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] > 1) offset += index.at(axis) * tensor.strides[axis];
  }
  return static_cast<std::byte*>(tensor.data) + offset * size_of(tensor.dtype);
}

template <class Function>
void for_each_index(const Tensor& tensor, Function function) {
  if (std::count(tensor.shape.begin(), tensor.shape.begin() + tensor.rank, 0) > 0) return;
  Index index(tensor.rank);
  for (int axis = 0; axis >= 0;) {
    function(index);
    for (axis = tensor.rank - 1; axis >= 0 && ++index[axis] == tensor.shape[axis]; --axis) {
      index[axis] = 0;
    }
  }
}

}  // namespace

double get(const Tensor& tensor, const Index& index) {
  const void* address = address_of(tensor, index);
  switch (tensor.dtype) {
    case DType::float32:
      return *static_cast<const float*>(address);
    case DType::int32:
      return *static_cast<const std::int32_t*>(address);
    case DType::int64:
      return static_cast<double>(*static_cast<const std::int64_t*>(address));
    case DType::boolean:
      return *static_cast<const std::uint8_t*>(address);
    case DType::float8_e4m3:
    case DType::float8_e5m2:
      return format_of(tensor.dtype).decode(*static_cast<const std::uint8_t*>(address));
    default:
      return format_of(tensor.dtype).decode(*static_cast<const std::uint16_t*>(address));
  }
}

void set(const Tensor& tensor, const Index& index, double value) {
  const auto put = [&]<class T>(T element) {
    *static_cast<T*>(address_of(tensor, index)) = element;
  };
  switch (tensor.dtype) {
    case DType::float32:
      return put(static_cast<float>(value));
    case DType::int32:
      return put(static_cast<std::int32_t>(value));
    case DType::int64:
      return put(static_cast<std::int64_t>(value));
    case DType::boolean:
      return put(static_cast<std::uint8_t>(value > 0));
    case DType::float8_e4m3:
    case DType::float8_e5m2:
      return put(static_cast<std::uint8_t>(format_of(tensor.dtype).encode(value)));
    default:
      return put(static_cast<std::uint16_t>(format_of(tensor.dtype).encode(value)));
  }
}

std::vector<Index> indices_of(const Tensor& tensor) {
  std::vector<Index> indices;
  for_each_index(tensor, [&](const Index& index) { indices.push_back(index); });
  return indices;
}

std::vector<double> values_of(const Tensor& tensor) {
  std::vector<double> values;
  for_each_index(tensor, [&](const Index& index) { values.push_back(get(tensor, index)); });
  return values;
}

void fill(const Tensor& tensor, double value) {
  for_each_index(tensor, [&](const Index& index) { set(tensor, index, value); });
}

Tensor sliced(Tensor tensor, int axis, std::int64_t first, std::int64_t count) {
  tensor.data =
      static_cast<std::byte*>(tensor.data) + first * tensor.strides[axis] * size_of(tensor.dtype);
  tensor.shape[axis] = count;
  return tensor;
}

Tensor selected(Tensor tensor, int axis, std::int64_t index) {
  tensor = sliced(tensor, axis, index, 1);
  for (--tensor.rank; axis < tensor.rank; ++axis) tensor = transposed(tensor, axis, axis + 1);
  return tensor;
}

Tensor transposed(Tensor tensor, int axis, int other_axis) {
  std::swap(tensor.shape[axis], tensor.shape[other_axis]);
  std::swap(tensor.strides[axis], tensor.strides[other_axis]);
  return tensor;
}

Tensor flipped(Tensor tensor, int axis) {
  tensor = sliced(tensor, axis, tensor.shape[axis] - 1, tensor.shape[axis]);
  tensor.strides[axis] *= -1;
  return tensor;
}

Tensor Arrays::filled(const Index& shape, double value, DType dtype) {
  Tensor tensor{.dtype = dtype, .rank = static_cast<int>(shape.size())};
  std::int64_t count = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.strides[axis] = count;
    count *= shape[axis];
  }
  tensor.data = buffers_.emplace_back(count * size_of(dtype)).data();
  fill(tensor, value);
  return tensor;
}

Tensor Arrays::gaussian(const Index& shape, DType dtype) {
  const Tensor tensor = filled(shape, 0, dtype);
  std::normal_distribution<double> normal;
  for_each_index(tensor, [&](const Index& index) { set(tensor, index, normal(random_)); });
  return tensor;
}

Tensor Arrays::uniform_integers(const Index& shape, std::int64_t low, std::int64_t high,
                                DType dtype) {
  const Tensor tensor = filled(shape, 0, dtype);
  std::uniform_int_distribution<std::int64_t> uniform(low, high);
  for_each_index(tensor, [&](const Index& index) {
    set(tensor, index, static_cast<double>(uniform(random_)));
  });
  return tensor;
}

Tensor Arrays::integers(const Index& values, DType dtype) {
  const Tensor tensor = filled({std::ssize(values)}, 0, dtype);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    set(tensor, {i}, static_cast<double>(values[i]));
  }
  return tensor;
}

}  // namespace foveal::test
