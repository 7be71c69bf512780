// With given scales, one kernel converts. Otherwise the blocks of a set first find the largest
// magnitude in their tiles: in a kernel of its own, unless the set has a single block. The second
// pass runs backwards, so that it starts with what the first has left in L2.
#include "kernels/common/fp8/quantize.h"

#include <cstdint>
#include <type_traits>

#include "arch/launch.cuh"
#include "arch/runtime.h"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "core/quantize_problem.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/fp8/quantize_plan.h"
#include "kernels/common/scratch.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/to_fp8.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

using namespace quantizer;

struct Params {
  QuantizeProblem problem;
  Plan plan;
  float* maxima;  // [set][part]; null unless a kernel of its own finds them
};

using WarpMaxima = float[kMostThreads / tile::kWarpThreads];

// Held as whole words. If it were elements, ptxas would wait for each load, to split it, before it
// issued the next.
template <class T, int Count>
struct Chunk {
  using Bits = std::conditional_t<Count == 1, T, arch::Bytes16>;
  Bits bits{};

  FOVEAL_DEVICE void load(const T* x) { bits = *reinterpret_cast<const Bits*>(x); }

  FOVEAL_DEVICE void load_for_the_last_time(const T* x) {
    if constexpr (Count == 1) {
      bits = *x;
    } else {
      bits = arch::load_streaming(x);
    }
  }

  FOVEAL_DEVICE float operator[](int i) const {
    if constexpr (Count == 1) {
      return arch::to_float(bits);
    } else if constexpr (std::is_same_v<T, float>) {
      return arch::float_from_bits(bits.words[i]);
    } else {
      return tile::unpack<T>(bits.words[i / 2], i % 2);
    }
  }
};

struct BlockShare {
  int set;
  int part;
  Offsets start;  // of the set

  FOVEAL_DEVICE explicit BlockShare(const Plan& plan)
      : set(arch::block_index() % plan.sets),
        part(arch::block_index() / plan.sets),
        start(plan.head.step * (set % plan.head.sets) + plan.batch.step * (set / plan.head.sets)) {}
};

// A thread's chunks in one tile. They are `rows_at_once` rows apart.
struct ThreadShare {
  Offsets first;
  int rows_left;  // from the first chunk's row on; 0 if the thread is idle
};

template <int Count>
FOVEAL_DEVICE ThreadShare find_chunks(const Plan& plan, const BlockShare& block, int tile_idx) {
  const auto take = [&tile_idx](const Divisor& extent) {
    const int index = tile_idx % extent;
    tile_idx = tile_idx / extent;
    return index;
  };
  const int thread = arch::thread_index();
  const int thread_row = thread / plan.row_threads;
  const int column =
      (take(plan.column_tiles) * plan.row_threads.value() + thread % plan.row_threads) * Count;
  const int head = take(plan.head.tiles);
  const int row = take(plan.row_tiles) * plan.rows_at_once * thread_rows(Count) + thread_row;
  const int batch = tile_idx;
  return {block.start + plan.batch.step * batch + plan.head.step * head + plan.row_step * row +
              Offsets{column, column, 0},
          thread_row < plan.rows_at_once && column < plan.width ? plan.rows - row : 0};
}

FOVEAL_DEVICE float max_over_block(float value, int threads) {
  auto& maxima = arch::shared_storage<WarpMaxima>();
  value = tile::max_over_lanes<tile::kWarpThreads>(value);
  if (tile::lane_index() == 0) maxima[arch::thread_index() / tile::kWarpThreads] = value;
  arch::sync_block();
#pragma unroll
  for (int warp = 0; warp < kMostThreads / tile::kWarpThreads; ++warp) {
    if (warp * tile::kWarpThreads < threads) value = arch::max(value, maxima[warp]);
  }
  return value;
}

// The largest finite magnitude among this thread's chunks.
template <class T, int Count>
FOVEAL_DEVICE float measure(const Params& params, const BlockShare& block) {
  constexpr int kRows = thread_rows(Count);
  const Plan& plan = params.plan;
  float largest = 0;
#pragma unroll 1
  for (int tile_idx = block.part; tile_idx < plan.tiles; tile_idx += plan.parts) {
    const ThreadShare mine = find_chunks<Count>(plan, block, tile_idx);
    const T* x = static_cast<const T*>(params.problem.x.data) + mine.first.x;
    Chunk<T, Count> chunks[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i, x += plan.row_step.x * plan.rows_at_once) {
      if (i * plan.rows_at_once < mine.rows_left) chunks[i].load(x);
    }
#pragma unroll
    for (int i = 0; i < kRows * Count; ++i) {
      const float size = arch::abs(chunks[i / Count][i % Count]);
      if (size < kInfinity) largest = arch::max(largest, size);
    }
  }
  return largest;
}

template <class T, int Count>
FOVEAL_DEVICE void convert(const Params& params, const ThreadShare& mine, float found_scale) {
  constexpr int kRows = thread_rows(Count);
  const QuantizeProblem& problem = params.problem;
  const int rows_at_once = params.plan.rows_at_once;
  const Offsets step = params.plan.row_step * rows_at_once;
  const T* x = static_cast<const T*>(problem.x.data) + mine.first.x;
  const float* scale = problem.scale.data + mine.first.scale;
  Chunk<T, Count> chunks[kRows];
  float scales[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i, x += step.x, scale += step.scale) {
    const bool live = i * rows_at_once < mine.rows_left;
    if (live) chunks[i].load_for_the_last_time(x);
    scales[i] = live && !problem.finds_scale ? *scale : found_scale;
  }
  std::uint8_t* out = static_cast<std::uint8_t*>(problem.out.data) + mine.first.out;
#pragma unroll
  for (int i = 0; i < kRows; ++i, out += step.out) {
    if (i * rows_at_once >= mine.rows_left) break;
    float values[Count];
#pragma unroll
    for (int j = 0; j < Count; ++j) values[j] = chunks[i][j];
    const auto words = tile::to_fp8(values, scales[i], problem.out.dtype);
    if constexpr (Count == 1) {
      *out = static_cast<std::uint8_t>(words.elements[0]);
    } else {
      tile::store_vector(reinterpret_cast<std::uint32_t*>(out), words);
    }
  }
}

template <class T, int Count>
FOVEAL_DEVICE float find_scale(const Params& params, const BlockShare& block) {
  const Plan& plan = params.plan;
  float largest = 0;
  if (params.maxima == nullptr) {
    largest = measure<T, Count>(params, block);
  } else {
    arch::wait_for_previous_kernel();
    for (int part = arch::thread_index(); part < plan.parts; part += plan.threads) {
      largest = arch::max(largest, params.maxima[block.set * plan.parts + part]);
    }
  }
  const float scale =
      fp8_scale_for(max_over_block(largest, plan.threads), params.problem.out.dtype);
  if (block.part == 0 && arch::thread_index() == 0)
    params.problem.scale.data[block.start.scale] = scale;
  return scale;
}

template <class T, int Count>
FOVEAL_KERNEL(kMostThreads, kBlocksPerSm)
void measure_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  arch::allow_next_kernel();
  const BlockShare block(params.plan);
  const float largest = max_over_block(measure<T, Count>(params, block), params.plan.threads);
  if (arch::thread_index() == 0)
    params.maxima[block.set * params.plan.parts + block.part] = largest;
}

template <class T, int Count>
FOVEAL_KERNEL(kMostThreads, kBlocksPerSm)
void convert_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  const Plan& plan = params.plan;
  const BlockShare block(plan);
  const float scale = params.problem.finds_scale ? find_scale<T, Count>(params, block) : 1;
#pragma unroll 1
  for (int tile_idx = plan.tiles - 1 - block.part; tile_idx >= 0; tile_idx -= plan.parts) {
    convert<T, Count>(params, find_chunks<Count>(plan, block, tile_idx), scale);
  }
}

template <class T, int Count>
void launch_kernels(const Params& params, void* stream) {
  arch::LaunchShape shape{.blocks = params.plan.sets.value() * params.plan.parts,
                          .threads = params.plan.threads,
                          .shared_bytes = sizeof(WarpMaxima)};
  if (params.maxima != nullptr) {
    arch::launch<measure_kernel<T, Count>>(shape, stream, params);
    shape.overlap_previous = true;
  }
  arch::launch<convert_kernel<T, Count>>(shape, stream, params);
}

template <class T>
void launch_for(const Params& params, void* stream) {
  if (params.plan.chunk_elements == 1) {
    launch_kernels<T, 1>(params, stream);
  } else {
    launch_kernels<T, sizeof(arch::Bytes16) / sizeof(T)>(params, stream);
  }
}

}  // namespace

void launch_quantize(const QuantizeProblem& problem, int num_sms, const Context& context) {
  Params params{problem, make_plan(problem, num_sms), nullptr};
  if (problem.finds_scale && params.plan.parts > 1) {
    params.maxima =
        scratch<float>(context, std::int64_t{params.plan.sets.value()} * params.plan.parts);
  }
  if (problem.x.dtype == DType::float32) {
    launch_for<float>(params, context.stream);
  } else if (problem.x.dtype == DType::float16) {
    launch_for<Half>(params, context.stream);
  } else {
    launch_for<BFloat16>(params, context.stream);
  }
}

}  // namespace foveal::gpu
