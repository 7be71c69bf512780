#include "foveal/tensor.h"

#include <algorithm>

#include "api/argument.h"
#include "core/fail.h"

namespace foveal {

Tensor Tensor::contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                          Device device) {
  const api::Axes axes{{shape.begin(), shape.size()}};
  if (shape.size() > kMaxRank) {
    fail(ErrorKind::value, "shape is ", axes, ", but a tensor has at most ", kMaxRank, " axes");
  }
  Tensor tensor{
      .data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, tensor.shape.begin());
  std::int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    const std::int64_t extent = tensor.shape[axis];
    if (extent < 0 || __builtin_mul_overflow(stride, std::max<std::int64_t>(extent, 1), &stride)) {
      fail(ErrorKind::value, "shape is ", axes,
           ", but extents must be 0 or more, and their product must fit 64 bits");
    }
  }
  return tensor;
}

}  // namespace foveal
