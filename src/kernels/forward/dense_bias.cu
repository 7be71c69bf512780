#include "kernels/forward/dense_bias.h"

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"
#include "kernels/common/block_count.h"
#include "kernels/common/scratch.h"
#include "tile/elements.cuh"

namespace foveal::gpu::forward {
namespace {

constexpr int kThreads = 256;

struct CopyParams {
  ElementMask mask;
  int keys;
  Rows copy;
  RowsShape shape;  // of the copy, whose axes that broadcast have one entry
};

// A thread takes two keys.
FOVEAL_KERNEL(kThreads, 4) void dense_bias_kernel(const FOVEAL_GRID_CONSTANT CopyParams params) {
  const auto& [mask, keys, copy, shape] = params;
  const std::int64_t first =
      2 * (std::int64_t{arch::block_index()} * kThreads + arch::thread_index());
  const std::int64_t row = first / shape.width;
  if (row >= shape.rows()) return;
  const auto key = static_cast<int>(first - row * shape.width);
  const auto token = static_cast<int>(row / shape.heads);
  const std::int64_t source = mask.strides.offset(token / shape.tokens, token % shape.tokens,
                                                  row - std::int64_t{token} * shape.heads);
  const auto bias_of = [&](int own) -> float {
    if (own >= keys) return 0;
    const std::int64_t offset = source + own * mask.key_stride;
    if (mask.dtype != DType::boolean) return tile::load_element(mask.data, mask.dtype, offset);
    return static_cast<const std::uint8_t*>(mask.data)[offset] != 0 ? 0 : -kInfinity;
  };
  tile::store_as<2>(copy.data, copy.dtype, first, {bias_of(key), bias_of(key + 1)});
}

RowsShape shape_of(const AttentionProblem& problem) {
  const Strides& strides = problem.mask.strides;
  return {strides.batch != 0 ? problem.batch : 1, strides.token != 0 ? problem.q_tokens : 1,
          strides.head != 0 ? problem.heads : 1, round_up(problem.kv_tokens, kBiasRunKeys)};
}

DType type_of(const AttentionProblem& problem) {
  const DType given = problem.mask.dtype;
  return given == DType::boolean || given == problem.q.dtype ? problem.q.dtype : DType::float32;
}

}  // namespace

std::int64_t copied_bias(const AttentionProblem& problem) {
  const ElementMask& mask = problem.mask;
  const RowsShape shape = shape_of(problem);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): only its address is looked at
  const Rows rows{const_cast<void*>(mask.data), mask.dtype, mask.strides};
  const bool serves = mask.dtype == type_of(problem) && mask.key_stride == 1 &&
                      shape.width == problem.kv_tokens && is_mappable(rows, shape);
  return serves ? 0 : shape.rows() * shape.width;
}

ElementMask as_dense_bias(const AttentionProblem& problem, const Context& context) {
  const ElementMask& mask = problem.mask;
  const RowsShape shape = shape_of(problem);
  const DType dtype = type_of(problem);
  if (copied_bias(problem) == 0) return {mask.data, dtype, used_strides(mask.strides, shape), 1};
  const Rows copy = scratch_rows(context, dtype, shape);
  arch::launch<dense_bias_kernel>(
      {block_count(ceil_div<std::int64_t>(shape.rows() * shape.width / 2, kThreads)), kThreads},
      context.stream, CopyParams{mask, problem.kv_tokens, copy, shape});
  return {copy.data, dtype, used_strides(copy.strides, shape), 1};
}

}  // namespace foveal::gpu::forward
