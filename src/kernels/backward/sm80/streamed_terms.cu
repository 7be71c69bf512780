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
#include "kernels/backward/sm80/params.h"
#include "kernels/common/block_count.h"
#include "kernels/common/row_terms.h"
#include "kernels/common/scratch.h"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {
namespace {

constexpr int kStreamWarps = 16;
constexpr int kStreamThreads = kStreamWarps * tile::kWarpThreads;
constexpr int kMostBlocks = 256;  // each leaves an alarm, and later blocks read them all

struct StreamParams {
  RowTerms source;
  StreamedTerms target;
  int words;
  Divisor head_words;
  Divisor heads;
  DType dtype;
  Rows d_q;  // if it may have overflowed
};

struct BlockAlarm {
  bool raised;
};

// Returns whether Hopper's kernels fail on this lane's row.
FOVEAL_DEVICE bool stream_word(const StreamParams& params, int word) {
  const int line = word / params.head_words;
  const int batch = line / params.heads;
  const int head = line % params.heads;
  const int token = word % params.head_words * kStepRows + tile::lane_index();
  const RowTerm term =
      token < params.source.tokens ? params.source.of_head(batch, head)[token] : RowTerm{};
  const bool large = term.is_large(params.dtype);
  params.target.terms_of(batch, head)[token] = {term};
  const RowBits bits{arch::ballot(!term.idle()), arch::ballot(large)};
  if (tile::lane_index() == 0) params.target.bits[word] = bits;

  const Rows& d_q = params.d_q;
  if (large || term.idle() || d_q.data == nullptr) return large;
  // An infinite dS spoils every channel of its row.
  const float first =
      tile::load_element(d_q.data, d_q.dtype, d_q.strides.offset(batch, token, head));
  return !(arch::abs(first) < kInfinity);
}

FOVEAL_KERNEL(kStreamThreads, 2)
void stream_terms_kernel(const FOVEAL_GRID_CONSTANT StreamParams params) {
  auto& alarm = arch::shared_storage<BlockAlarm>();
  if (arch::thread_index() == 0) alarm.raised = false;
  arch::allow_next_kernel();
  arch::sync_block();
  arch::wait_for_previous_kernel();
  for (std::int64_t word = arch::block_index() * kStreamWarps + tile::warp_index();
       word < params.words; word += std::int64_t{arch::block_count()} * kStreamWarps) {
    if (stream_word(params, static_cast<int>(word))) alarm.raised = true;
  }
  arch::sync_block();
  if (arch::thread_index() == 0 && params.target.alarms != nullptr) {
    params.target.alarms[arch::block_index()] = alarm.raised;
  }
}

}  // namespace

StreamedTerms stream_terms(const BackwardProblem& problem, const RowTerms& terms, bool after_hopper,
                           const Context& context) {
  const AttentionProblem& attention = problem.attention;
  const int head_words = ceil_div(terms.tokens, kStepRows) + 1;
  const int words = block_count(std::int64_t{attention.q_shape().batch} * terms.heads * head_words);
  const int blocks = std::min(ceil_div(words, kStreamWarps), kMostBlocks);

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
  arch::launch<stream_terms_kernel>(
      {blocks, kStreamThreads, sizeof(BlockAlarm), after_hopper}, context.stream,
      StreamParams{terms, streamed, words, Divisor(head_words), Divisor(terms.heads),
                   attention.q.dtype, may_overflow ? problem.gradients.q : Rows{}});
  return streamed;
}

}  // namespace foveal::gpu::backward::sm80
