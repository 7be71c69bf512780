// The fine stage's pass runs on padded tiles.
#include <cstdint>

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/tensor.h"
#include "kernels/backward/launch.h"
#include "kernels/common/aligned_gradients.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/launch.h"
#include "kernels/common/route.h"
#include "kernels/common/row_terms.h"
#include "kernels/common/scratch.h"
#include "kernels/video/backward/branches.h"
#include "kernels/video/backward/coarse_problem.h"
#include "kernels/video/backward/gains.h"
#include "kernels/video/backward/lost_tiles.h"
#include "kernels/video/backward/tile_order.h"
#include "kernels/video/coarse.h"
#include "kernels/video/launch.h"

namespace foveal::gpu::video {
namespace {

// Head-major, so that a tile's rows are adjacent.
Rows room_for_rows(DType dtype, const RowsShape& shape, const Context& context) {
  Rows rows = scratch_rows(context, dtype, shape);
  rows.strides.token = shape.width;
  rows.strides.head = std::int64_t{shape.tokens} * shape.width;
  return rows;
}

InputGradients room_for_gradients(DType dtype, const AttentionProblem& problem,
                                  const Context& context) {
  return {room_for_rows(dtype, problem.q_shape(), context),
          room_for_rows(dtype, problem.k_shape(), context),
          room_for_rows(dtype, problem.v_shape(), context)};
}

RowTerms room_for_terms(const AttentionProblem& problem, const Context& context) {
  return {scratch<RowTerm>(context, problem.q_shape().rows()), problem.heads, problem.q_tokens};
}

// The same inputs, copied into padded tiles.
VideoProblem in_padded_tiles(const VideoProblem& raster, const Context& context) {
  const AttentionProblem& source = raster.attention;
  const Tiling& tiling = raster.keys;
  auto* const sizes = scratch<std::int32_t>(context, tiling.count);
  VideoProblem padded = raster;
  padded.keys.sizes = {.narrow = sizes, .stride = 1};
  padded.queries = padded.keys;
  AttentionProblem& tiled = padded.attention;
  tiled.q_tokens = tiled.kv_tokens = tiling.count * tiling.volume;
  const auto gather = [&](const Rows& rows, const RowsShape& shape, std::int32_t* wanted_sizes) {
    const Rows copy = room_for_rows(rows.dtype, shape, context);
    gather_tiles(rows, shape, tiling, copy, wanted_sizes, context.stream);
    return copy;
  };
  tiled.q = gather(source.q, tiled.q_shape(), sizes);
  tiled.k = gather(source.k, tiled.k_shape(), nullptr);
  tiled.v = gather(source.v, tiled.v_shape(), nullptr);
  return padded;
}

// All rows are aligned, and d_out has the inputs' type.
void run_passes(const VideoBackwardProblem& problem, const Call& call) {
  const Context& context = call.context;
  const VideoProblem& video = problem.video;
  const AttentionProblem& attention = video.attention;
  const DType dtype = attention.q.dtype;
  const bool raster = video.keys.is_raster();
  const VideoProblem tiled = raster ? in_padded_tiles(video, context) : video;

  BackwardProblem fine{.attention = tiled.attention,
                       .d_out = problem.d_out,
                       .gradients = problem.gradients,
                       .deterministic = problem.deterministic};
  fine.attention.blocks.key_sizes = tiled.keys.sizes;
  const RowsShape fine_shape = fine.attention.out_shape();
  if (raster) {
    fine.d_out = room_for_rows(dtype, fine_shape, context);
    fine.gradients = room_for_gradients(dtype, fine.attention, context);
  }

  const std::int64_t tiles = std::int64_t{attention.batch} * attention.heads * video.queries.count;
  auto* const coarse_lse = scratch<float>(context, tiles);
  const CoarseResults forward = run_coarse(tiled, context, coarse_lse);
  BackwardProblem coarse{.attention = coarse_problem(video, forward.means, context)};
  const RowsShape coarse_shape = coarse.attention.out_shape();
  coarse.d_out = room_for_rows(dtype, coarse_shape, context);
  coarse.gradients = room_for_gradients(DType::float32, coarse.attention, context);

  const bool kept = video.fine.data != nullptr;
  const bool half = dtype == DType::float16;
  // Hopper's kernel multiplies an idle row that lies between busy ones by zero.
  const bool cleans_q = !raster && call.target.hopper;
  const Branches branches{
      .coarse_out = forward.output,
      .coarse_lse = coarse_lse,
      .fine_d_out = raster ? fine.d_out : Rows{},
      .fine_q = cleans_q ? room_for_rows(dtype, fine_shape, context) : Rows{},
      .fine_terms = room_for_terms(fine.attention, context),
      .lost_counts = kept ? nullptr : scratch<std::int32_t>(context, tiles),
      .coarse_d_out = half ? room_for_rows(DType::float32, coarse_shape, context) : coarse.d_out,
      .coarse_terms = room_for_terms(coarse.attention, context)};
  split_branches(problem, branches, context.stream);
  if (cleans_q) fine.attention.q = branches.fine_q;
  if (!kept) redo_lost_tiles(fine, branches.lost_counts, branches.fine_terms, call);

  const Gains gains =
      half ? apply_gains(branches.coarse_d_out, coarse, branches.coarse_terms, context) : Gains{};
  backward::sm80::kRoundedScores.run({coarse, branches.coarse_terms}, call);
  run(call.routes.backward, {fine, branches.fine_terms}, call);

  const auto join = [&](Rows InputGradients::* of, const Tiling& tiling, const RowsShape& shape) {
    add_mean_gradients(fine.gradients.*of, coarse.gradients.*of, gains, tiling,
                       problem.gradients.*of, shape, context.stream);
  };
  join(&InputGradients::q, video.queries, attention.q_shape());
  join(&InputGradients::k, video.keys, attention.k_shape());
  join(&InputGradients::v, video.keys, attention.v_shape());
}

void launch(const VideoBackwardProblem& problem, const Call& call) {
  const Context& context = call.context;
  const RowsShape out_shape = problem.video.attention.out_shape();
  const ResultGradients results(problem.gradients, problem.video.attention, context);
  const ResultRows d_gate(problem.d_gate, out_shape, context);
  VideoBackwardProblem aligned = problem;
  aligned.gradients = results.rows();
  aligned.d_gate = d_gate.rows();
  align_inputs(aligned.video.attention, aligned.d_out, context);
  for (Rows* rows : {&aligned.video.gate, &aligned.video.fine}) {
    if (rows->data != nullptr) *rows = mappable(*rows, out_shape, context);
  }

  run_passes(aligned, call.unaudited());
  results.deliver(context);
  d_gate.deliver(context);
  audit::launch(problem.video, {call.log, audit::Start::late, call.target.num_sms, context.stream});
}

}  // namespace

const Route<VideoBackwardProblem> kBackward{
    "video/backward", Needs::blocks | Needs::lse | Needs::deterministic, nullptr, launch};

}  // namespace foveal::gpu::video
