#pragma once

#include "core/quantize_problem.h"
#include "cpu/kernels.h"
#include "cpu/simd/elements.h"

namespace foveal::cpu::FOVEAL_ISA {

// Calls `function(row, elements)` for each row of x in the task.
template <class Function>
FOVEAL_INLINE void for_each_row(const QuantizeProblem& problem, const QuantizeTask& task,
                                Function function) {
  with_typed(problem.x.data, problem.x.dtype, [&](const auto* x) {
    for (int token = task.tokens.first; token < task.tokens.first + task.tokens.count; ++token) {
      for (int head = 0; head < problem.shape.heads; ++head) {
        const RowIndex row{task.batch, token, head};
        function(row, x + offset_of(problem.x.strides, row));
      }
    }
  });
}

inline void find_largest(const QuantizeProblem& problem, const QuantizeTask& task, float* largest) {
  const int width = problem.shape.width;
  for (int head = 0; head < problem.shape.heads; ++head) largest[head] = 0;
  for_each_row(problem, task, [&](RowIndex row, const auto* x) {
    Floats max{};
    for (int at = 0; at < width; at += kLanes) {
      const Floats size = absolute(load_some(x + at, 1, width - at));
      max = larger(size < kInfinity ? size : Floats{}, max);
    }
    max = across_lanes(max, [](Floats a, Floats b) { return larger(a, b); });
    largest[row.head] = larger(largest[row.head], max[0]);
  });
}

template <class Fp8>
void quantize_to(const QuantizeProblem& problem, const QuantizeTask& task) {
  const int width = problem.shape.width;
  for_each_row(problem, task, [&](RowIndex row, const auto* x) {
    const float scale = problem.scale.data[offset_of(problem.scale.strides, row)];
    Fp8* out = static_cast<Fp8*>(problem.out.data) + offset_of(problem.out.strides, row);
    for (int at = 0; at < width; at += kLanes) {
      const Floats values = load_some(x + at, 1, width - at);
      // The product is NaN for an infinity, which the conversion would saturate.
      store_some(out + at, 1, width - at, values / scale + values * 0);
    }
  });
}

inline void quantize_rows(const QuantizeProblem& problem, const QuantizeTask& task) {
  if (problem.out.dtype == DType::float8_e4m3) return quantize_to<E4M3>(problem, task);
  quantize_to<E5M2>(problem, task);
}

}  // namespace foveal::cpu::FOVEAL_ISA
