#include "kernels/backward/sm80/streamed_terms.h"

#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/backward_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm80/alarms.cuh"
#include "kernels/backward/sm80/params.h"
#include "kernels/common/block_count.h"
#include "kernels/common/row_terms.h"
#include "kernels/common/scratch.h"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {
namespace {

constexpr int kStreamWarps = 8;
constexpr int kStreamThreads = kStreamWarps * tile::kWarpThreads;
constexpr int kMostAlarms = 256;  // each block leaves one, and later blocks read them all

struct StreamParams {
  RowTerms source;
  StreamedTerms target;
  int words;
  Divisor head_words;
  Divisor heads;
  DType dtype;
  Rows d_q;     // if it may have overflowed
  bool always;  // whether the terms are wanted even without an alarm
};

struct BlockAlarm {
  bool raised;
};

struct Row {
  int batch;
  int head;
  int token;
  RowTerm term;
};

// Calls `body` with each of this warp's words, and this lane's row in it.
template <class Body>
FOVEAL_DEVICE void for_own_words(const StreamParams& params, const Body& body) {
  constexpr int kInFlight = 4;
  const int warps = arch::block_count() * kStreamWarps;
  for (std::int64_t first = arch::block_index() * kStreamWarps + tile::warp_index();
       first < params.words; first += kInFlight * warps) {
    Row rows[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const auto word =
          static_cast<int>(std::min<std::int64_t>(first + i * warps, params.words - 1));
      const int line = word / params.head_words;
      Row& row = rows[i] = {line / params.heads,
                            line % params.heads,
                            word % params.head_words * kStepRows + tile::lane_index(),
                            {}};
      if (row.token < params.source.tokens) {
        row.term = params.source.of_head(row.batch, row.head)[row.token];
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * warps < params.words) body(first + i * warps, rows[i]);
    }
  }
}

// Looks for a row on which Hopper's kernels fail. Only an overflow needs their results, and the
// terms were complete before they started.
FOVEAL_KERNEL(kStreamThreads, 4)
void alarms_kernel(const FOVEAL_GRID_CONSTANT StreamParams params) {
  auto& alarm = arch::shared_storage<BlockAlarm>();
  const Rows& d_q = params.d_q;
  if (arch::thread_index() == 0) alarm.raised = false;
  arch::allow_next_kernel();
  arch::sync_block();
  if (d_q.data != nullptr) arch::wait_for_previous_kernel();
  bool raised = false;
  for_own_words(params, [&](std::int64_t /*word*/, const Row& row) {
    raised = raised || row.term.is_large(params.dtype);
    if (row.term.idle() || d_q.data == nullptr) return;
    // An infinite dS spoils every channel of its row.
    const float first =
        tile::load_element(d_q.data, d_q.dtype, d_q.strides.offset(row.batch, row.token, row.head));
    raised = raised || !(arch::abs(first) < kInfinity);
  });
  if (raised) alarm.raised = true;
  arch::sync_block();
  if (arch::thread_index() == 0) params.target.alarms[arch::block_index()] = alarm.raised;
  // So that this kernel cannot end before the one ahead of it.
  if (arch::block_index() == 0) arch::wait_for_previous_kernel();
}

FOVEAL_KERNEL(kStreamThreads, 4)
void stream_terms_kernel(const FOVEAL_GRID_CONSTANT StreamParams params) {
  if (params.target.alarms != nullptr && !any_alarm(params.target) && !params.always) return;
  for_own_words(params, [&](std::int64_t word, const Row& row) {
    params.target.terms_of(row.batch, row.head)[row.token] = {row.term};
    const RowBits bits{arch::ballot(!row.term.idle()),
                       arch::ballot(row.term.is_large(params.dtype))};
    if (tile::lane_index() == 0) params.target.bits[word] = bits;
  });
}

}  // namespace

StreamedTerms stream_terms(const BackwardProblem& problem, const RowTerms& terms, bool after_hopper,
                           const Context& context) {
  const AttentionProblem& attention = problem.attention;
  const int head_words = ceil_div(terms.tokens, kStepRows) + 1;
  const int words = block_count(std::int64_t{attention.q_shape().batch} * terms.heads * head_words);
  const int blocks = std::min(ceil_div(words, kStreamWarps), (after_hopper ? 1 : 4) * kMostAlarms);

  // One allocation holds the terms, the bits and the alarms.
  const std::int64_t bits_start =
      std::int64_t{words} * kStepRows * std::int64_t{sizeof(PaddedTerm)};
  const std::int64_t alarms_start = bits_start + words * std::int64_t{sizeof(RowBits)};
  auto* const bytes = scratch<char>(context, alarms_start + blocks);
  const StreamedTerms streamed{
      .terms = reinterpret_cast<PaddedTerm*>(bytes),
      .bits = reinterpret_cast<RowBits*>(bytes + bits_start),
      .heads = terms.heads,
      .head_words = head_words,
      .alarms = after_hopper ? reinterpret_cast<bool*>(bytes + alarms_start) : nullptr,
      .alarm_count = blocks};

  const bool may_overflow = after_hopper && attention.q.dtype == DType::float16;
  const StreamParams params{terms,
                            streamed,
                            words,
                            Divisor(head_words),
                            Divisor(terms.heads),
                            attention.q.dtype,
                            may_overflow ? problem.gradients.q : Rows{},
                            problem.d_mask.data != nullptr};
  if (after_hopper) {
    arch::launch<alarms_kernel>({blocks, kStreamThreads, sizeof(BlockAlarm), true}, context.stream,
                                params);
  }
  arch::launch<stream_terms_kernel>({blocks, kStreamThreads, 0, after_hopper}, context.stream,
                                    params);
  return streamed;
}

}  // namespace foveal::gpu::backward::sm80
