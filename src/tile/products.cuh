// Asynchronous products of whole tiles by a warpgroup. The caller fences and commits.
#pragma once

#include <cstdint>

#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/half.h"
#include "tile/fragments.cuh"
#include "tile/grouped_tile.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::tile {

template <int Columns>
FOVEAL_DEVICE void pin(Accumulator<Columns>& accumulator) {
#pragma unroll
  for (int i = 0; i < Accumulator<Columns>::kValues; ++i) arch::pin(accumulator.values[i]);
}

template <int BeginStep, int EndStep, class T, int Columns>
FOVEAL_DEVICE void pin(Operand<T, Columns>& operand) {
#pragma unroll
  for (int i = 4 * BeginStep; i < 4 * EndStep; ++i) arch::pin(operand.steps[i / 4][i % 4]);
}

// Waits until at most `Pending` later groups are unfinished; `result` may then be read.
template <int Pending, int Columns>
FOVEAL_DEVICE void await_product(Accumulator<Columns>& result) {
  arch::wgmma_wait<Pending>();
  pin(result);
}

// result = left * right^T
template <class T, int N, int K>
FOVEAL_DEVICE void multiply_transposed(Accumulator<N>& result,
                                       const SharedTile<T, kWarpgroupRows, K>& left,
                                       const SharedTile<T, N, K>& right) {
#pragma unroll
  for (int step = 0; step < Operand<T, K>::kSteps; ++step) {
    if constexpr (sizeof(T) == 1) {
      arch::wgmma_fp8<T, T, N>(result.values, left.column_step(step), right.column_step(step),
                               step > 0);
    } else {
      arch::wgmma<T, N, arch::Major::k, arch::Major::k>(result.values, left.column_step(step),
                                                        right.column_step(step), step > 0);
    }
  }
}

template <class T, int N, int K>
FOVEAL_DEVICE void multiply_transposed(Accumulator<N>& result, const Operand<T, K>& left,
                                       const SharedTile<T, N, K>& right) {
#pragma unroll
  for (int step = 0; step < Operand<T, K>::kSteps; ++step) {
    if constexpr (sizeof(T) == 1) {
      arch::wgmma_fp8<T, T, N>(result.values, left.steps[step], right.column_step(step), step > 0);
    } else {
      arch::wgmma<T, N, arch::Major::k>(result.values, left.steps[step], right.column_step(step),
                                        step > 0);
    }
  }
}

// The same by one warp for its own rows, at once. It is slower, and meant for rare paths.
template <class T, int N, int K>
FOVEAL_DEVICE void multiply_transposed_in_warp(Accumulator<N>& result, const Operand<T, K>& left,
                                               SharedTile<T, N, K>& right) {
  result = {};
#pragma unroll
  for (int step = 0; step < K / 16; ++step) {
#pragma unroll
    for (int row = 0; row < N; row += 16) {
      std::uint32_t words[4];
      arch::load_matrices(words, right.fragment(row, step));
      arch::mma<T>(result.values + row / 2, left.steps[step], words[0], words[2]);
      arch::mma<T>(result.values + row / 2 + 4, left.steps[step], words[1], words[3]);
    }
  }
}

// result = left * right over the steps from Begin up to End, plus result if `accumulate`
template <int Begin, int End, class T, int N, int K>
FOVEAL_DEVICE void multiply(Accumulator<N>& result, const Operand<T, K>& left,
                            const SharedTile<T, K, N>& right, bool accumulate) {
#pragma unroll
  for (int step = Begin; step < End; ++step) {
    arch::wgmma<T, N, arch::Major::mn>(result.values, left.steps[step], right.row_step(step),
                                       accumulate || step > Begin);
  }
}

template <int Begin, int End, class T, int N, int K>
FOVEAL_DEVICE void multiply(Accumulator<N>& result, const Operand<E4M3, K>& left,
                            const GroupedTile<T, K, N>& right, bool accumulate) {
#pragma unroll
  for (int step = Begin; step < End; ++step) {
    arch::wgmma_fp8<E4M3, T, N>(result.values, left.steps[step], right.row_step(step),
                                accumulate || step > Begin);
  }
}

// Loads the 16 rows from `first_row`.
template <class T, int Rows, int Columns>
FOVEAL_DEVICE void load(Operand<T, Columns>& operand, SharedTile<T, Rows, Columns>& source,
                        int first_row) {
#pragma unroll
  for (int step = 0; step < Operand<T, Columns>::kSteps; ++step) {
    arch::load_matrices(operand.steps[step], source.fragment(first_row, step));
  }
}

// Loads this thread's part of one row from global memory, with zeros from column `width`.
template <class T, int Columns>
FOVEAL_DEVICE void load_row(Operand<T, Columns>& operand, int row, const T* source, int width) {
  constexpr int kChunkElements = kChunkBytes / sizeof(T);
  const auto* const words =
      reinterpret_cast<const std::uint32_t*>(source) + lane_index() % kRowLanes;
#pragma unroll
  for (int chunk = 0; chunk < Columns / kChunkElements; ++chunk) {
    operand.steps[chunk / 2][2 * (chunk % 2) + row] =
        chunk * kChunkElements < width ? words[chunk * kRowLanes] : 0;
  }
}

}  // namespace foveal::tile
