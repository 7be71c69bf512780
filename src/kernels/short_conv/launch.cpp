#include "kernels/short_conv/launch.h"

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/short_conv_problem.h"
#include "core/short_conv_runs.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/scratch.h"
#include "kernels/common/target.h"
#include "kernels/short_conv/params.h"
#include "kernels/short_conv/tuning.h"

namespace foveal::gpu::conv {
namespace {

int chunk_channels(const ShortConvProblem& problem) {
  return kChunkBytes / size_of(problem.x.dtype);
}

// Whether each entry starts on a chunk, and its channels fill whole chunks.
bool has_aligned_entries(const ChannelRows& rows, const ShortConvProblem& problem) {
  const int chunk = chunk_channels(problem);
  return reinterpret_cast<std::uintptr_t>(rows.data) % kChunkBytes == 0 &&
         rows.entry_stride % chunk == 0 && problem.channels % chunk == 0;
}

bool has_chunked_rows(const ChannelRows& rows, const ShortConvProblem& problem) {
  return has_aligned_entries(rows, problem) && rows.channel_stride == 1 &&
         rows.row_stride % chunk_channels(problem) == 0;
}

StateOrder order_of(const ChannelRows& states, const ShortConvProblem& problem) {
  if (has_chunked_rows(states, problem)) return StateOrder::by_column;
  const bool is_dense = states.row_stride == 1 && states.channel_stride == problem.state_columns;
  return is_dense && has_aligned_entries(states, problem) ? StateOrder::by_channel
                                                          : StateOrder::scattered;
}

// `rows` if the kernels can use them, and otherwise scratch memory of their shape.
ChannelRows chunked_buffer(const ChannelRows& rows, const ShortConvProblem& problem,
                           const Context& context) {
  if (!rows.present() || has_chunked_rows(rows, problem)) return rows;
  const std::int64_t row_stride = round_up(problem.channels, chunk_channels(problem));
  const std::int64_t entry_stride = row_stride * problem.tokens;
  return {scratch<char>(context, problem.entries() * entry_stride * size_of(rows.dtype)),
          rows.dtype, entry_stride, row_stride, 1};
}

void copy_unless_same(const ShortConvProblem& problem, const ChannelRows& source,
                      const ChannelRows& target, const Context& context) {
  if (source.data != target.data) copy_tokens(problem, source, target, context.stream);
}

int audit_blocks(const ShortConvProblem& problem, const audit::Log& log, int resident_blocks) {
  if (!log.present()) return 0;
  if (!problem.state_slots.present()) return 1;
  return std::clamp(ceil_div(problem.sequences, kSlotsPerAuditBlock), 1,
                    ceil_div(resident_blocks, kBlocksPerAuditBlock));
}

Grid plan_grid(const ShortConvProblem& problem, const Tuning& tuning, const Target& target,
               const audit::Log& log) {
  const int resident = target.num_sms * tuning.blocks_per_sm;
  const int auditing = audit_blocks(problem, log, resident);
  const int strips = ceil_div(problem.channels, kStripChunks * chunk_channels(problem));
  const int most_groups = std::max((resident * tuning.waves - auditing) / strips, 1);
  const std::int64_t units = std::max<std::int64_t>(units_of(problem), 1);
  const std::int64_t run_units = std::max<std::int64_t>(
      ceil_div(units, std::int64_t{most_groups} * kWarps), tuning.least_run_units);
  return {.audit_blocks = auditing,
          .groups = static_cast<int>(ceil_div(units, run_units * kWarps)),
          .strips = Divisor(strips),
          .run_units = run_units,
          .sequences_per_unit = static_cast<float>(problem.sequences) / static_cast<float>(units),
          .log = log};
}

}  // namespace

void launch(const ShortConvProblem& problem, const Target& target, const audit::Log& log,
            const Context& context) {
  ForwardParams params{
      .problem = problem,
      .orders = {order_of(problem.initial_state, problem), order_of(problem.final_state, problem)},
      .grid = plan_grid(problem, kForward, target, log)};
  params.problem.x = chunked_buffer(problem.x, problem, context);
  params.problem.out = chunked_buffer(problem.out, problem, context);
  copy_unless_same(problem, problem.x, params.problem.x, context);
  launch_forward(params, context.stream);
  copy_unless_same(problem, params.problem.out, problem.out, context);
}

void launch(const ShortConvBackwardProblem& problem, const Target& target, const audit::Log& log,
            const Context& context) {
  const ShortConvProblem& conv = problem.conv;
  const Grid grid = plan_grid(conv, kBackward, target, log);
  const int padded_channels = round_up(conv.channels, kStripChunks * chunk_channels(conv));
  BackwardParams params{
      .problem = problem,
      .order = order_of(conv.initial_state, conv),
      .gradient_orders = {order_of(problem.d_initial_state, conv),
                          order_of(problem.d_final_state, conv)},
      .grid = grid,
      .sums = scratch<float>(context, std::int64_t{grid.groups} * kConvTerms * padded_channels),
      .padded_channels = padded_channels};
  params.problem.conv.x = chunked_buffer(conv.x, conv, context);
  params.problem.d_out = chunked_buffer(problem.d_out, conv, context);
  params.problem.d_x = chunked_buffer(problem.d_x, conv, context);
  copy_unless_same(conv, conv.x, params.problem.conv.x, context);
  copy_unless_same(conv, problem.d_out, params.problem.d_out, context);
  launch_backward(params, context.stream);
  copy_unless_same(conv, params.problem.d_x, problem.d_x, context);
}

}  // namespace foveal::gpu::conv
