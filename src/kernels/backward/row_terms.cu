#include "kernels/backward/row_terms.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/tile_slots.h"
#include "core/views.h"
#include "foveal/context.h"
#include "kernels/backward/sinks.cuh"
#include "kernels/common/audit/sequences.cuh"
#include "kernels/common/block_count.h"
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

// If the offsets rise.
FOVEAL_DEVICE bool is_in_a_sequence(const AttentionProblem& problem, const IndexVector& offsets,
                                    const RunRow& row) {
  return !offsets.present() || (row.token >= offsets[0] && row.token < offsets[problem.batch]);
}

FOVEAL_DEVICE void clear_row(const Rows& rows, const RunRow& row, int width) {
  for_own_channels(width, [&](int channel) {
    store_channels(rows, row.offset(rows.strides) + channel, Channels{});
  });
}

// A thread takes this many heads of a token, so that it has enough loads in flight.
constexpr int kRunHeads = 4;

struct TermParams {
  BackwardProblem problem;
  RowRuns runs;  // its heads are runs of them
  RowTerms terms;
  // The first blocks audit the sequences, and clear the keys of none.
  int key_blocks;
  RowRuns key_runs;  // of one head; a block takes them all
  audit::Sequences audited;
};

FOVEAL_DEVICE void clear_unowned_keys(const TermParams& params) {
  const AttentionProblem& attention = params.problem.attention;
  const bool has_queries = params.terms.data != nullptr;
  RunRow row = params.key_runs.row();
  if (row.token >= attention.kv_tokens || row.batch >= attention.k_shape().batch) return;
  if (has_queries && !attention.kv_lens.present()) {
    if (is_in_a_sequence(attention, attention.cu_seqlens_k, row)) return;
  } else if (has_queries) {
    const TokenRange keys = sequence_at(attention, attention.cu_seqlens_k, row).keys;
    if (row.token >= keys.first && row.token - keys.first < keys.count) return;
  }
  for (; row.head < attention.kv_heads; ++row.head) {
    clear_row(params.problem.gradients.k, row, attention.head_dim);
    clear_row(params.problem.gradients.v, row, attention.value_dim);
  }
}

FOVEAL_DEVICE bool is_live(const AttentionProblem& problem, const RunRow& row) {
  if (row.token >= problem.q_tokens) return false;
  if (!problem.is_ragged()) return true;
  if (!problem.q_lens.present()) return is_in_a_sequence(problem, problem.cu_seqlens_q, row);
  const Sequence sequence = sequence_at(problem, problem.cu_seqlens_q, row);
  const int place = row.token - sequence.rows.first;
  return place >= 0 && place < sequence.live_queries;
}

struct RowProduct {
  float dot = 0;  // d_out . out
  bool zero_out = true;
  bool zero_d_out = true;
};

FOVEAL_DEVICE Channels channels_of(const Channels& stored, DType /*dtype*/) { return stored; }
FOVEAL_DEVICE Channels channels_of(const arch::Bytes16& stored, DType dtype) {
  return widened(stored, dtype);
}

// The whole warp calls it. `Out` is how 8 channels of `out` are stored. Gives lane l the product of
// head l % kRunHeads in the run from `first`.
template <class Out>
FOVEAL_DEVICE RowProduct multiply_rows(const BackwardProblem& problem, const RunRow& first) {
  const AttentionProblem& attention = problem.attention;
  const Rows& outs = attention.outputs.out;
  RowProduct parts[kRunHeads];
  for_own_channels(first.token < attention.q_tokens ? attention.value_dim : 0, [&](int channel) {
    arch::Bytes16 d_outs[kRunHeads];
    Out stored[kRunHeads];
#pragma unroll
    for (int i = 0; i < kRunHeads; ++i) {
      const int step = first.head + i < attention.heads ? i : 0;
      const auto offset = [&](const Strides& strides) {
        return first.offset(strides) + step * strides.head + channel;
      };
      d_outs[i] = *chunk_at(problem.d_out, offset(problem.d_out.strides));
      stored[i] =
          *reinterpret_cast<const Out*>(static_cast<const char*>(outs.data) +
                                        offset(outs.strides) * int{sizeof(Out) / kChannels});
    }
#pragma unroll
    for (int i = 0; i < kRunHeads; ++i) {
      const Channels out = channels_of(stored[i], outs.dtype);
      const Channels d_out = widened(d_outs[i], problem.d_out.dtype);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) parts[i].dot += d_out.values[j] * out.values[j];
      parts[i].zero_out = parts[i].zero_out && out.all_zero();
      parts[i].zero_d_out = parts[i].zero_d_out && d_out.all_zero();
    }
  });
  RowProduct own;
#pragma unroll
  for (int i = 0; i < kRunHeads; ++i) {
    const RowProduct whole{tile::sum_over_lanes<kRunLanes>(parts[i].dot),
                           in_whole_row<kRunLanes>(parts[i].zero_out),
                           in_whole_row<kRunLanes>(parts[i].zero_d_out)};
    if (arch::thread_index() % kRunHeads == i) own = whole;
  }
  return own;
}

template <class Out>
FOVEAL_KERNEL(kRunThreads, 3)
void row_terms_kernel(const FOVEAL_GRID_CONSTANT TermParams params) {
  arch::allow_next_kernel();
  if (arch::block_index() < params.key_blocks) {
    constexpr int kWarps = kRunThreads / tile::kWarpThreads;
    audit::check(params.audited,
                 {arch::block_index() * kWarps + tile::warp_index(), params.key_blocks * kWarps});
    return clear_unowned_keys(params);
  }
  const BackwardProblem& problem = params.problem;
  const AttentionProblem& attention = problem.attention;
  RunRow first = params.runs.row(arch::block_index() - params.key_blocks);
  first.head *= kRunHeads;
  RunRow row = first;
  row.head += arch::thread_index() % kRunLanes;
  const int end_head = std::min(first.head + kRunHeads, attention.heads);
  const bool exists = row.token < attention.q_tokens && row.head < end_head;
  const auto scalar = [&](const RowScalars& scalars) {
    return exists && scalars.data != nullptr ? scalars.data[row.offset(scalars.strides)] : 0.0F;
  };
  const float lse = scalar(attention.outputs.lse);
  const float d_lse = scalar(problem.d_lse);
  const float sink = exists ? sink_of(attention, row.head) : 0;
  const RowProduct product = multiply_rows<Out>(problem, first);
  const bool live = is_live(attention, row);
  if (row.token < attention.q_tokens && (!live || attention.kv_tokens == 0)) {
    for (; first.head < end_head; ++first.head)
      clear_row(problem.gradients.q, first, attention.head_dim);
  }

  // A row without keys has the sink's LSE, and its d_out may hold NaN.
  const bool only_sink = lse <= sink && product.zero_out;
  const bool sees_keys = live && lse != -kInfinity && !only_sink;
  const bool has_d_out = sees_keys && !product.zero_d_out;
  if (!exists) return;
  const float lift = problem.lifts.data != nullptr ? scalar(problem.lifts) : 1;
  const float delta = (has_d_out ? product.dot * lift : 0) - d_lse;
  params.terms.of_head(row.batch, row.head)[row.token] =
      has_d_out || (sees_keys && d_lse != 0) ? lifted({in_base_2(lse), delta}, lift) : RowTerm{};

  const RowScalars& shares = problem.sink_shares;
  if (shares.data == nullptr) return;
  const bool counts = delta != 0 && sink != -kInfinity && lse != -kInfinity;
  shares.data[row.offset(shares.strides)] = counts ? -arch::exp2((sink - lse) * kLog2E) * delta : 0;
}

int blocks_of(const RowsShape& shape) {
  return shape.rows() > 0 ? RowRuns{shape}.launch_shape().blocks : 0;
}

// Divisors cannot be zero.
RowRuns runs_of(const RowsShape& shape) {
  return {{shape.batch, std::max(shape.tokens, 1), std::max(shape.heads, 1)}};
}

}  // namespace

RowTerms find_row_terms(const BackwardProblem& problem, const audit::Sequences& audited,
                        const Context& context) {
  const AttentionProblem& attention = problem.attention;
  RowsShape queries = attention.q_shape();
  RowTerms terms{nullptr, attention.heads, attention.q_tokens};
  if (queries.rows() > 0) terms.data = scratch<RowTerm>(context, queries.rows());
  queries.heads = ceil_div(queries.heads, kRunHeads);

  const RowsShape keys{attention.k_shape().batch, attention.kv_tokens, 1};
  const bool has_gaps =
      attention.cu_seqlens_k.present() || attention.kv_lens.present() || queries.rows() == 0;
  const int key_blocks = std::max(has_gaps ? blocks_of(keys) : 0, audited.log.present() ? 1 : 0);

  const TermParams params{problem, runs_of(queries), terms, key_blocks, runs_of(keys), audited};
  const arch::LaunchShape shape{block_count(std::int64_t{key_blocks} + blocks_of(queries)),
                                kRunThreads};
  if (shape.blocks == 0) return terms;
  if (attention.outputs.out.dtype == DType::float32) {
    arch::launch<row_terms_kernel<Channels>>(shape, context.stream, params);
  } else {
    arch::launch<row_terms_kernel<arch::Bytes16>>(shape, context.stream, params);
  }
  return terms;
}

}  // namespace foveal::gpu::backward
