#include "kernels/backward/row_terms.h"

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/tile_slots.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/backward/sinks.cuh"
#include "kernels/common/channels.cuh"
#include "kernels/common/row_runs.cuh"
#include "kernels/common/row_terms.cuh"
#include "kernels/common/scratch.h"
#include "tile/warp.cuh"

namespace foveal::gpu::backward {
namespace {

// The sequence that a row belongs to if it belongs to any, and if the offsets rise.
FOVEAL_DEVICE Sequence sequence_at(const AttentionProblem& problem, const IndexVector& offsets,
                                   const RunRow& row) {
  if (problem.batch == 0) return {};
  if (!offsets.present()) return problem.sequence(row.batch);
  return problem.sequence(
      last_start_by(row.token, problem.batch, [&](int index) { return offsets[index]; }));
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
  const float sink = sink_of(attention, row.head);
  const bool live = is_live(attention, row);
  const RowProduct product = multiply_row(problem, row, live);

  // A row without keys has the sink's LSE, and its d_out may hold NaN.
  const bool only_sink = lse <= sink && product.zero_out;
  const bool sees_keys = live && lse != -kInfinity && !only_sink;
  const bool has_d_out = sees_keys && !product.zero_d_out;
  if (!exists) return;
  if (!live || attention.kv_tokens == 0) clear_row(problem.gradients.q, row, attention.head_dim);
  if (arch::thread_index() % kRunLanes != 0) return;
  const float lift = problem.lifts.data != nullptr ? scalar(problem.lifts) : 1;
  const float delta = (has_d_out ? product.dot * lift : 0) - d_lse;
  params.terms.of_head(row.batch, row.head)[row.token] =
      has_d_out || (sees_keys && d_lse != 0) ? lifted({in_base_2(lse), delta}, lift) : RowTerm{};

  const RowScalars& shares = problem.sink_shares;
  if (shares.data == nullptr) return;
  const bool counts = delta != 0 && sink != -kInfinity && lse != -kInfinity;
  shares.data[row.offset(shares.strides)] = counts ? -arch::exp2((sink - lse) * kLog2E) * delta : 0;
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
  if (has_queries) {
    terms.data = scratch<RowTerm>(context, attention.q_shape().rows());
    const TermParams params{problem, {attention.q_shape()}, terms};
    arch::launch<row_terms_kernel>(params.runs.launch_shape(), context.stream, params);
  }
  return terms;
}

}  // namespace foveal::gpu::backward
