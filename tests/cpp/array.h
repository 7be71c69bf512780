// Tensors that own their memory, read and written as doubles with none of the library's code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "foveal/tensor.h"

namespace foveal::test {

using Index = std::vector<std::int64_t>;

inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

// An axis of extent 1 broadcasts. `set` rounds to nearest even.
double get(const Tensor& tensor, const Index& index);
void set(const Tensor& tensor, const Index& index, double value);

// Every index of the tensor, and its values, in row-major order.
std::vector<Index> indices_of(const Tensor& tensor);
std::vector<double> values_of(const Tensor& tensor);
void fill(const Tensor& tensor, double value);

Tensor sliced(Tensor tensor, int axis, std::int64_t first, std::int64_t count);
Tensor selected(Tensor tensor, int axis, std::int64_t index);
Tensor transposed(Tensor tensor, int axis, int other_axis);
Tensor flipped(Tensor tensor, int axis);

// Keeps the tensors that it makes alive. Each has an allocation of exactly its size.
class Arrays {
 public:
  Tensor filled(const Index& shape, double value, DType dtype = DType::float32);
  Tensor poisoned(const Index& shape, DType dtype = DType::float32) {
    return filled(shape, kNaN, dtype);
  }
  Tensor gaussian(const Index& shape, DType dtype = DType::float32);
  // From `low` to `high`, inclusive. As booleans, the positive ones are true.
  Tensor uniform_integers(const Index& shape, std::int64_t low, std::int64_t high,
                          DType dtype = DType::int32);
  Tensor integers(const Index& values, DType dtype = DType::int32);

 private:
  std::vector<std::vector<std::byte>> buffers_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): tests must repeat
};

}  // namespace foveal::test
