#include "kernels/backward/row_terms.h"

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/backward/base_2.cuh"
#include "kernels/backward/channels.cuh"
#include "kernels/backward/row_runs.cuh"
#include "kernels/support/scratch.h"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward {
namespace {

// The sequence that a row belongs to if it belongs to any, and if the offsets rise.
FOVEAL_DEVICE Sequence sequence_at(const AttentionProblem& problem, const IndexVector& offsets,
                                   const RunRow& row) {
  if (problem.batch == 0) return {};
  if (!offsets.present()) return problem.sequence(row.batch);
  int low = 0;
  for (int high = problem.batch; high - low > 1;) {
    const int middle = (low + high) >> 1;
    (offsets[middle] <= row.token ? low : high) = middle;
  }
  return problem.sequence(low);
}

FOVEAL_DEVICE void clear_row(const Rows& rows, const RunRow& row, int width) {
  for_own_channels(width, [&](int channel) {
    store_channels(rows, row.offset(rows.strides) + channel, Channels{});
  });
}

struct TermParams {
  BackwardProblem problem;
  RowRuns runs;
  RowTerms terms;
  float* sink_shares;  // [head, batch, run], if d_sinks is wanted
};

struct RunShares {
  float of_row[kRunTokens];
};

FOVEAL_DEVICE bool is_live(const AttentionProblem& problem, const RunRow& row) {
  if (row.token >= problem.q_tokens) return false;
  if (!problem.is_ragged()) return true;
  const Sequence sequence = sequence_at(problem, problem.cu_seqlens_q, row);
  const int place = row.token - sequence.rows.first;
  return place >= 0 && place < sequence.live_queries;
}

struct RowProduct {
  float dot = 0;  // d_out . out
  bool zero_out = true;
  bool zero_d_out = true;
};

// The whole warp calls it.
FOVEAL_DEVICE RowProduct multiply_row(const BackwardProblem& problem, const RunRow& row,
                                      bool live) {
  const Rows& outs = problem.attention.outputs.out;
  RowProduct own;
  for_own_channels(live ? problem.attention.value_dim : 0, [&](int channel) {
    const arch::Bytes16 stored =
        *chunk_at(problem.d_out, row.offset(problem.d_out.strides) + channel);
    const Channels out = load_channels(outs, row.offset(outs.strides) + channel);
    const Channels d_out = widened(stored, problem.d_out.dtype);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) own.dot += d_out.values[i] * out.values[i];
    own.zero_out = own.zero_out && out.all_zero();
    own.zero_d_out = own.zero_d_out && d_out.all_zero();
  });
  return {tile::sum_over_lanes<kRunLanes>(own.dot), in_whole_row<kRunLanes>(own.zero_out),
          in_whole_row<kRunLanes>(own.zero_d_out)};
}

FOVEAL_DEVICE void store_sink_share(const TermParams& params, const RunRow& row, float share) {
  auto& shares = arch::shared_storage<RunShares>();
  const int thread = arch::thread_index();
  if (thread % kRunLanes == 0) shares.of_row[thread / kRunLanes] = share;
  arch::sync_block();
  if (thread >= kRunTokens) return;
  const float sum = tile::sum_over_lanes<kRunTokens>(shares.of_row[thread]);
  const std::int64_t line = std::int64_t{row.head} * params.runs.shape.batch + row.batch;
  if (thread == 0) params.sink_shares[line * params.runs.runs.value() + row.run] = sum;
}

FOVEAL_KERNEL(kRunThreads, 6) void row_terms_kernel(const FOVEAL_GRID_CONSTANT TermParams params) {
  const BackwardProblem& problem = params.problem;
  const AttentionProblem& attention = problem.attention;
  const RunRow row = params.runs.row();
  const bool exists = row.token < attention.q_tokens;
  const auto scalar = [&](const RowScalars& scalars) {
    return exists && scalars.data != nullptr ? scalars.data[row.offset(scalars.strides)] : 0.0F;
  };
  const float lse = scalar(attention.outputs.lse);
  const float d_lse = scalar(problem.d_lse);
  const FloatVector& sinks = attention.sinks;
  const float sink = sinks.data != nullptr
                         ? tile::load_element(sinks.data, sinks.dtype, row.head * sinks.stride)
                         : -kInfinity;
  const bool live = is_live(attention, row);
  const RowProduct product = multiply_row(problem, row, live);

  // A row without keys has the sink's LSE, and its d_out may hold NaN.
  const bool only_sink = lse <= sink && product.zero_out;
  const bool sees_keys = live && lse != -kInfinity && !only_sink;
  const bool has_d_out = sees_keys && !product.zero_d_out;
  const float delta = (has_d_out ? product.dot : 0) - d_lse;
  if (exists && arch::thread_index() % kRunLanes == 0) {
    params.terms.of_head(row.batch, row.head)[row.token] =
        has_d_out || (sees_keys && d_lse != 0) ? RowTerm{in_base_2(lse), delta} : RowTerm{};
  }
  if (exists && (!live || attention.kv_tokens == 0))
    clear_row(problem.gradients.q, row, attention.head_dim);

  if (params.sink_shares == nullptr) return;
  const bool counts = delta != 0 && sink != -kInfinity && lse != -kInfinity;
  store_sink_share(params, row, counts ? -arch::exp2((sink - lse) * kLog2E) * delta : 0);
}

struct SinkParams {
  const float* shares;
  std::int64_t count;  // of each head
  float* d_sinks;
};

constexpr int kSinkThreads = 256;

struct WarpSums {
  float of_warp[kSinkThreads / tile::kWarpThreads];
};

FOVEAL_KERNEL(kSinkThreads, 1) void sum_sink_shares_kernel(const SinkParams params) {
  auto& sums = arch::shared_storage<WarpSums>();
  const int head = arch::block_index();
  float sum = 0;
  for (std::int64_t i = arch::thread_index(); i < params.count; i += kSinkThreads) {
    sum += params.shares[head * params.count + i];
  }
  sum = tile::sum_over_lanes<tile::kWarpThreads>(sum);
  if (tile::lane_index() == 0) sums.of_warp[arch::thread_index() / tile::kWarpThreads] = sum;
  arch::sync_block();
  if (arch::thread_index() != 0) return;
  float total = 0;
  for (const float part : sums.of_warp) total += part;
  params.d_sinks[head] = total;
}

struct KeyParams {
  BackwardProblem problem;
  RowRuns runs;
  bool has_queries;
};

FOVEAL_KERNEL(kRunThreads, 1) void clear_keys_kernel(const FOVEAL_GRID_CONSTANT KeyParams params) {
  const AttentionProblem& attention = params.problem.attention;
  const RunRow row = params.runs.row();
  if (row.token >= attention.kv_tokens) return;
  if (params.has_queries) {
    const TokenRange keys = sequence_at(attention, attention.cu_seqlens_k, row).keys;
    if (row.token >= keys.first && row.token - keys.first < keys.count) return;
  }
  clear_row(params.problem.gradients.k, row, attention.head_dim);
  clear_row(params.problem.gradients.v, row, attention.value_dim);
}

}  // namespace

RowTerms find_row_terms(const BackwardProblem& problem, const Context& context) {
  const AttentionProblem& attention = problem.attention;
  const bool has_queries = attention.q_shape().rows() > 0;
  const bool has_gaps = attention.cu_seqlens_k.present() || attention.kv_lens.present();
  if (attention.k_shape().rows() > 0 && (has_gaps || !has_queries)) {
    const KeyParams params{problem, {attention.k_shape()}, has_queries};
    arch::launch<clear_keys_kernel>(params.runs.launch_shape(), context.stream, params);
  }

  RowTerms terms{nullptr, attention.heads, attention.q_tokens};
  SinkParams sinks{nullptr, 0, problem.d_sinks};
  if (has_queries) {
    terms.data = scratch<RowTerm>(context, attention.q_shape().rows());
    TermParams params{problem, {attention.q_shape()}, terms, nullptr};
    const arch::LaunchShape shape = params.runs.launch_shape(sizeof(RunShares));
    if (problem.d_sinks != nullptr) {
      params.sink_shares = scratch<float>(context, shape.blocks);
      sinks = {params.sink_shares, shape.blocks / attention.heads, problem.d_sinks};
    }
    arch::launch<row_terms_kernel>(shape, context.stream, params);
  }
  if (problem.d_sinks != nullptr && attention.heads > 0) {
    arch::launch<sum_sink_shares_kernel>({attention.heads, kSinkThreads, sizeof(WarpSums)},
                                         context.stream, sinks);
  }
  return terms;
}

}  // namespace foveal::gpu::backward
