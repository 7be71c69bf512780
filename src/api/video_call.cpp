#include "api/video_call.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "api/attention_inputs.h"
#include "api/block_mask.h"
#include "api/index_values.h"
#include "core/fail.h"
#include "core/tiling.h"

namespace foveal::api {
namespace {

constexpr int kMaxGpuHeadSize = 128;

// It stops at kMaxTokens, and is 0 if an extent is not positive.
int volume_of(const VideoShape& shape) {
  std::int64_t volume = 1;
  for (const std::int64_t extent : shape) {
    volume = std::min<std::int64_t>(volume * std::clamp<std::int64_t>(extent, 0, kMaxTokens),
                                    kMaxTokens);
  }
  return static_cast<int>(volume);
}

int tile_volume(const VideoShape& tile) {
  const int volume = volume_of(tile);
  if (volume != 64 && volume != 128 && volume != 256) {
    fail(ErrorKind::value, "tile is ", Axes{tile},
         ", but must have positive sides, and hold 64, 128 or 256 tokens");
  }
  return volume;
}

Tiling raster_tiling(const VideoShape& grid, const VideoShape& tile, const Argument& tokens) {
  const int length = tokens.count(1, "tokens");
  if (length == 0 || volume_of(grid) != length) {
    fail(ErrorKind::value, "grid is ", Axes{grid}, ", but must have positive sides, and hold ",
         tokens.name(), "'s ", length, " tokens");
  }
  const int volume = tile_volume(tile);
  const auto axis = [&](std::size_t index) {
    return TiledAxis(static_cast<int>(grid[index]), static_cast<int>(tile[index]));
  };
  Tiling tiling{.volume = volume, .time = axis(0), .height = axis(1), .width = axis(2)};
  tiling.count =
      tiling.time.tiles.value() * tiling.height.tiles.value() * tiling.width.tiles.value();
  if (tiling.count >= kMaxTokens / volume) {
    fail(ErrorKind::value, "grid is ", Axes{grid}, ", which makes ", tiling.count, " tiles of ",
         Axes{tile}, ", but must make fewer than ", kMaxTokens / volume);
  }
  return tiling;
}

Tiling padded_tiling(const char* name, const std::optional<Tensor>& sizes, const VideoShape& tile,
                     const Argument& tokens, const Outputs& outputs) {
  if (!sizes) {
    fail(ErrorKind::value, name, " is absent, but must be given when grid is not: pass grid for ",
         "tokens in raster order, or q_block_sizes and kv_block_sizes for padded tiles");
  }
  const int volume = tile_volume(tile);
  const int length = tokens.count(1, "tokens");
  if (length == 0 || length % volume != 0) {
    fail(ErrorKind::value, tokens.name(), " has ", length,
         " tokens, but without grid must have one or more whole tiles of ", volume);
  }
  const Argument argument = outputs.input({name}, *sizes, kIndexTypes);
  argument.require_shape({length / volume}, "one size for each tile");
  return {.volume = volume, .count = length / volume, .sizes = argument.index_vector()};
}

void set_tilings(VideoProblem& problem, const VideoSparseAttentionArgs& args, const Argument& q,
                 const Argument& k, const Outputs& outputs) {
  if (!args.grid) {
    problem.queries = padded_tiling("q_block_sizes", args.q_block_sizes, args.tile, q, outputs);
    problem.keys = padded_tiling("kv_block_sizes", args.kv_block_sizes, args.tile, k, outputs);
  } else if (args.q_block_sizes || args.kv_block_sizes) {
    fail(ErrorKind::value, args.q_block_sizes ? "q_block_sizes" : "kv_block_sizes",
         " is given with grid, but goes only with padded tiles: the grid fixes every size");
  } else {
    problem.queries = raster_tiling(*args.grid, args.tile, q);
    problem.keys = raster_tiling(*args.grid, args.tile, k);
  }
  problem.attention.blocks = {.block_rows = problem.queries.volume,
                              .block_keys = problem.keys.volume,
                              .rows = problem.queries.count,
                              .columns = problem.keys.count};
}

void set_selection(VideoProblem& problem, const VideoSparseAttentionArgs& args,
                   const std::optional<Argument>& selected, const Outputs& outputs) {
  AttentionProblem& attention = problem.attention;
  if (args.topk.has_value() == args.blocks.has_value()) {
    fail(ErrorKind::value, args.topk ? "both topk and blocks are" : "neither topk nor blocks is",
         " given, but the call needs one of them");
  }
  if (args.blocks) {
    if (selected) fail(ErrorKind::value, "selected is given with blocks, but goes only with topk");
    set_lists(attention.blocks, outputs.input({"blocks"}, *args.blocks, kIndexTypes), attention);
    return;
  }
  const std::int64_t topk = args.topk.value_or(0);
  if (topk < 0) fail(ErrorKind::value, "topk is ", topk, ", but must be 0 or more");
  problem.selects = true;
  problem.topk = static_cast<int>(std::min<std::int64_t>(topk, problem.keys.count));
  if (!selected) return;
  selected->require_shape({attention.batch, attention.heads, problem.queries.count, problem.topk},
                          "[B, H, query tiles, the lesser of topk and the key tiles]");
  const Rows lists = selected->rows(true);  // whose middle axes are (token, head)
  problem.selected = selected->empty() ? nullptr : static_cast<std::int32_t*>(lists.data);
  problem.selected_strides = {
      .batch = lists.strides.batch, .token = lists.strides.head, .head = lists.strides.token};
}

Rows gate_of(const Argument& gate, const Argument& q) {
  gate.require_dtype_of(q);
  const auto& shape = q.tensor().shape;
  const auto [batch, token, head, channel] =
      gate.broadcast_strides({shape[0], shape[1], shape[2], shape[3]}, "[B, Lq, H, D]");
  if (channel != 1 && !gate.empty()) {
    fail(ErrorKind::value, "gate has shape ", gate.shape(), " and strides ", gate.strides(),
         ", but its last axis must be ", shape[3], " contiguous channels");
  }
  return {gate.tensor().data, gate.tensor().dtype, {batch, token, head}};
}

void check_index_values(const VideoProblem& problem, const VideoSparseAttentionArgs& args,
                        const IndexReader& reader) {
  const auto check_sizes = [&](const char* name, const Tiling& tiling) {
    reader.vector(name, tiling.sizes, tiling.count)
        .require_sizes(tiling.volume, "the tokens in a tile");
  };
  check_sizes("q_block_sizes", problem.queries);
  check_sizes("kv_block_sizes", problem.keys);
  if (args.blocks) {
    check_list_values("blocks", *args.blocks, nullptr, problem.attention.blocks, reader);
  }
}

void require_gpu_support(const Argument& q) {
  require_half_precision_on_gpu(q);
  if (q.head_size() > kMaxGpuHeadSize) {
    fail(ErrorKind::not_implemented, "q has head size ", q.head_size(),
         ", but on a GPU video_sparse_attention takes at most ", kMaxGpuHeadSize);
  }
}

}  // namespace

VideoCall::VideoCall(const VideoSparseAttentionArgs& args, VideoProblem& problem)
    : q({"q"}, args.q, kFloatTypes),
      k({"k"}, args.k, kFloatTypes),
      v({"v"}, args.v, kFloatTypes),
      args_(&args),
      problem_(&problem) {
  q.require_rank(4, "[B, Lq, H, D]");
  k.require_rank(4, "[B, Lk, Hkv, D]");
  AttentionProblem& attention = problem.attention;
  set_inputs(attention, q, k, v);
  attention.head_dim = q.head_size();  // which is not padded
  v.require_shape(k.shape().values, "the same as k");
  attention.batch = q.count(0, "batch entries");
  if (args.k.shape[0] != attention.batch) {
    fail(ErrorKind::value, "k has a batch of ", args.k.shape[0], ", but must have ",
         attention.batch, ", as q has");
  }
  attention.options.scale = checked_scale(std::nullopt, attention.head_dim);
}

Argument VideoCall::fine(const Tensor& tensor) const {
  Argument argument({"fine"}, tensor, kFloatTypes);
  argument.require_shape(q.shape().values, "the same as out");
  argument.require_dtype_of(q);
  return argument;
}

Backend VideoCall::finish(const Outputs& outputs, const std::optional<Argument>& selected,
                          const Context& context) const {
  const VideoSparseAttentionArgs& args = *args_;
  VideoProblem& problem = *problem_;
  Argument({"out"}, args.out, kFloatTypes).require_dtype_of(q);
  for (const Argument* input : {&q, &k, &v}) outputs.check_input(*input);

  set_tilings(problem, args, q, k, outputs);
  set_selection(problem, args, selected, outputs);
  if (args.gate) problem.gate = gate_of(outputs.input({"gate"}, *args.gate, kFloatTypes), q);

  const Backend backend = backend_for(q);
  if (backend == Backend::gpu) require_gpu_support(q);
  if (checks_index_values(backend)) {
    check_index_values(problem, args, {backend, problem.attention.device, context});
  }
  return backend;
}

}  // namespace foveal::api
