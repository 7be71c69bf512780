#include "kernels/forward/sm80/dequantize.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/runtime.h"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/scratch.h"
#include "kernels/forward/sm80/params.h"
#include "kernels/plan/density.h"
#include "tile/dequantize.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"

namespace foveal::gpu::forward::sm80 {
namespace {

constexpr int kThreads = 256;
constexpr int kChunkElements = 8;  // so that a warp's stores are whole and adjacent
constexpr int kThreadChunks = 8;
constexpr int kBlockChunks = kThreads * kThreadChunks;
constexpr std::int64_t kMostChunks = std::int64_t{1} << 30;

// This pass takes about as long for a key as attention does for 200 rows. Dequantizing in the loop
// costs those a few percent, unless it is integer arithmetic, as for E4M3 in the code for sm_80.
constexpr double kLeastRows = 2048;
constexpr double kLeastRowsWithoutConversions = 256;

struct Side {
  Rows source;
  Rows target;
  int source_width;
};

// A block takes a run of one head's tokens, which are adjacent in the target.
struct DequantizeParams {
  Side keys;
  Side values;
  Divisor row_chunks;  // of the target
  Divisor heads;
  Divisor runs;  // of a batch entry
  int run_tokens;
  int tokens;
  int key_blocks;
  bool inputs_ready;
};

template <class T, class Wide>
FOVEAL_DEVICE void dequantize_run(const DequantizeParams& params, const Side& side, int block) {
  const int head = block % params.heads;
  const int batch = block / params.heads / params.runs;
  const int first_token = block / params.heads % params.runs * params.run_tokens +
                          arch::thread_index() / params.row_chunks;
  const int channel = arch::thread_index() % params.row_chunks * kChunkElements;
  const auto token_of = [&](int i) {
    return first_token + i * (params.run_tokens / kThreadChunks);
  };
  const auto offset_in = [&](const Rows& rows, int i) {
    return rows.strides.offset(batch, token_of(i), head) + channel;
  };

  tile::Vector<std::uint32_t, 2> bits[kThreadChunks] = {};
#pragma unroll
  for (int i = 0; i < kThreadChunks; ++i) {
    if (token_of(i) >= params.tokens || channel >= side.source_width) continue;
    const T* const source = static_cast<const T*>(side.source.data) + offset_in(side.source, i);
    bits[i] = tile::load_vector<2>(reinterpret_cast<const std::uint32_t*>(source));
  }
#pragma unroll
  for (int i = 0; i < kThreadChunks; ++i) {
    arch::Bytes16 wide;
    tile::dequantize<T, 0x3210>(bits[i].elements[0], wide.words[0], wide.words[1]);
    tile::dequantize<T, 0x3210>(bits[i].elements[1], wide.words[2], wide.words[3]);
    tile::convert<Half, Wide>(wide.words);
    if (token_of(i) < params.tokens)
      arch::store_global(static_cast<Wide*>(side.target.data) + offset_in(side.target, i), wide);
  }
}

template <class T>
FOVEAL_KERNEL(kThreads, 6)
void dequantize_kernel(const FOVEAL_GRID_CONSTANT DequantizeParams params) {
  if (!params.inputs_ready) arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  const int block = arch::block_index();
  if (block < params.key_blocks) {
    dequantize_run<T, Half>(params, params.keys, block);
  } else {
    dequantize_run<T, BFloat16>(params, params.values, block - params.key_blocks);
  }
  // The next kernel waits for this one alone.
  if (params.inputs_ready && block == 0) arch::wait_for_previous_kernel();
}

// The instances for FP8 have keys and values of one width.
int padded_width(const AttentionProblem& problem) { return kWidths.at(widths_index(problem)).head; }

std::int64_t chunks_in(const RowsShape& shape, int width) {
  return shape.rows() * (width / kChunkElements);
}

// A copy of rows that broadcast would be out of all proportion to them.
bool can_copy(const Rows& rows, const RowsShape& shape, int width) {
  const Strides& strides = rows.strides;
  const bool broadcasts = (shape.batch > 1 && strides.batch == 0) ||
                          (shape.tokens > 1 && strides.token == 0) ||
                          (shape.heads > 1 && strides.head == 0);
  return !broadcasts && shape.rows() > 0 && chunks_in(shape, width) <= kMostChunks;
}

// An estimate of the rows that see a typical key.
double rows_per_key(const AttentionProblem& problem) {
  const double tokens =
      static_cast<double>(problem.q_shape().batch) * problem.q_tokens / problem.batch;
  const double keys =
      static_cast<double>(problem.k_shape().batch) * problem.kv_tokens / problem.batch;
  const double reach = static_cast<double>(most_keys_seen(problem.options, 1)) / keys;
  const double density = problem.blocks.present() ? plan::density_of(problem.blocks) : 1;
  return tokens * std::min(reach, 1.0) * density * problem.heads / problem.kv_heads;
}

Side side_of(const Rows& source, const RowsShape& shape, DType wide, int width,
             const Context& context) {
  Rows target = scratch_rows(context, wide, {shape.batch, shape.tokens, shape.heads, width});
  target.strides.token = width;
  target.strides.head = std::int64_t{shape.tokens} * width;
  return {source, target, shape.width};
}

}  // namespace

bool dequantizes_first(const AttentionProblem& problem) {
  if (!is_fp8(problem.k.dtype) || problem.batch == 0 ||
      !can_copy(problem.k, problem.k_shape(), padded_width(problem)) ||
      !can_copy(problem.v, problem.v_shape(), padded_width(problem))) {
    return false;
  }
  // A release gives 8.9 the code for sm_80 too.
  const bool converts =
      problem.k.dtype == E5M2::kDType || arch::device_info(problem.device.index).capability >= 90;
  return rows_per_key(problem) >= (converts ? kLeastRows : kLeastRowsWithoutConversions);
}

AttentionProblem with_dequantized_keys(AttentionProblem problem, bool inputs_ready,
                                       const Context& context) {
  const int width = padded_width(problem);
  const Side keys = side_of(problem.k, problem.k_shape(), DType::float16, width, context);
  const Side values = side_of(problem.v, problem.v_shape(), DType::bfloat16, width, context);
  const int run_tokens = kBlockChunks * kChunkElements / width;
  const int runs = ceil_div(problem.kv_tokens, run_tokens);
  const DequantizeParams params{.keys = keys,
                                .values = values,
                                .row_chunks = Divisor(width / kChunkElements),
                                .heads = Divisor(problem.kv_heads),
                                .runs = Divisor(runs),
                                .run_tokens = run_tokens,
                                .tokens = problem.kv_tokens,
                                .key_blocks = problem.k_shape().batch * runs * problem.kv_heads,
                                .inputs_ready = inputs_ready};
  const arch::LaunchShape shape{
      .blocks = 2 * params.key_blocks, .threads = kThreads, .overlap_previous = true};
  problem.k.dtype == E4M3::kDType
      ? arch::launch<dequantize_kernel<E4M3>>(shape, context.stream, params)
      : arch::launch<dequantize_kernel<E5M2>>(shape, context.stream, params);
  problem.k = keys.target;
  problem.v = values.target;
  return problem;
}

}  // namespace foveal::gpu::forward::sm80
