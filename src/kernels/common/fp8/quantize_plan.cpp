#include "kernels/common/fp8/quantize_plan.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "core/arithmetic.h"
#include "core/quantize_problem.h"
#include "core/views.h"
#include "foveal/error.h"
#include "foveal/tensor.h"
#include "kernels/common/alignment.h"

namespace foveal::gpu::quantizer {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kLargestCount = 1 << 30;

// So few tiles are not worth a second launch: one block reads them twice.
constexpr int kMostTilesAlone = 4;

struct Axis {
  int extent = 1;
  Offsets step{};
  bool counts_sets = false;
};

Axis make_axis(const QuantizeProblem& problem, int extent, std::int64_t Strides::* stride) {
  if (extent == 1) return {};
  const Offsets step{problem.x.strides.*stride, problem.out.strides.*stride,
                     problem.scale.strides.*stride};
  return {extent, step, problem.finds_scale && step.scale != 0};
}

// Makes one axis of two if a single step walks both, so that few tokens do not mean small tiles.
void absorb(Axis& rows, Axis& other) {
  const std::int64_t extent = std::int64_t{rows.extent} * other.extent;
  if (other.counts_sets || other.extent == 1 || extent > kLargestCount) return;
  const bool other_is_inner = rows.extent == 1 || rows.step == other.step * other.extent;
  if (!other_is_inner && other.step != rows.step * rows.extent) return;
  rows = {static_cast<int>(extent), other_is_inner ? other.step : rows.step};
  other = {};
}

int chunk_elements(const QuantizeProblem& problem) {
  const int elements = kRowAlignment / size_of(problem.x.dtype);
  const Strides out = used_strides(problem.out.strides, problem.shape);
  const std::uintptr_t out_bits =
      reinterpret_cast<std::uintptr_t>(problem.out.data) |
      static_cast<std::uintptr_t>(out.batch | out.token | out.head | problem.shape.width);
  return is_aligned(problem.x, problem.shape) && out_bits % elements == 0 ? elements : 1;
}

// How many pieces of `size` cover `count`, and at least one.
Divisor pieces(std::int64_t count, std::int64_t size) {
  return Divisor(std::max(static_cast<int>(ceil_div(count, size)), 1));
}

std::int64_t product(const Divisor& a, const Divisor& b) {
  return std::int64_t{a.value()} * b.value();
}

OuterAxis outer_axis(const Axis& axis) {
  if (axis.counts_sets) return {.sets = Divisor(axis.extent), .step = axis.step};
  return {.tiles = Divisor(axis.extent), .step = axis.step};
}

void shape_tiles(Plan& plan) {
  const int chunks = plan.width / plan.chunk_elements;
  const int per_thread = thread_rows(plan.chunk_elements);
  plan.column_tiles = pieces(chunks, kMostThreads);
  plan.row_threads = pieces(chunks, plan.column_tiles.value());
  plan.rows_at_once =
      std::min(kMostThreads / plan.row_threads, pieces(plan.rows, per_thread).value());
  plan.row_tiles = pieces(plan.rows, std::int64_t{plan.rows_at_once} * per_thread);
  plan.threads = round_up(plan.rows_at_once * plan.row_threads.value(), kWarpThreads);
}

}  // namespace

Plan make_plan(const QuantizeProblem& problem, int num_sms) {
  const RowsShape& shape = problem.shape;
  Axis rows = make_axis(problem, shape.tokens, &Strides::token);
  Axis head = make_axis(problem, shape.heads, &Strides::head);
  Axis batch = make_axis(problem, shape.batch, &Strides::batch);
  absorb(rows, head);
  absorb(rows, batch);
  Plan plan{.chunk_elements = chunk_elements(problem),
            .width = shape.width,
            .rows = rows.extent,
            .row_step = rows.step,
            .head = outer_axis(head),
            .batch = outer_axis(batch)};
  shape_tiles(plan);

  const std::int64_t sets = product(plan.batch.sets, plan.head.sets);
  const std::int64_t tiles =
      product(plan.batch.tiles, plan.head.tiles) * product(plan.row_tiles, plan.column_tiles);
  if (std::max(sets, tiles) > kLargestCount) {
    throw Error(ErrorKind::not_implemented,
                "x has " + std::to_string(shape.rows()) + " rows of " +
                    std::to_string(shape.width) +
                    " elements, which is too many for one call on the GPU; quantize it in slices");
  }
  plan.sets = Divisor(static_cast<int>(sets));
  plan.tiles = static_cast<int>(tiles);

  if (!problem.finds_scale) {
    plan.parts = plan.tiles;
  } else if (plan.tiles <= kMostTilesAlone) {
    plan.parts = 1;
  } else {
    const int resident_blocks = num_sms * (kBlocksPerSm * kMostThreads / plan.threads);
    plan.parts = std::clamp(resident_blocks / plan.sets, 1, plan.tiles);
  }
  return plan;
}

}  // namespace foveal::gpu::quantizer
