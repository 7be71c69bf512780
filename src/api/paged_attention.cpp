#include <optional>

#include "api/argument.h"
#include "api/attention_inputs.h"
#include "api/dispatch.h"
#include "api/index_values.h"
#include "api/outputs.h"
#include "api/paged_indices.h"
#include "api/paged_inputs.h"
#include "core/fail.h"
#include "core/paged_problem.h"
#include "cpu/cpu.h"
#include "foveal/paged.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

Cache cache_of(const Argument& data, const char* scale_name, const std::optional<Tensor>& scale,
               Backend backend, const Outputs& outputs) {
  outputs.check_input(data);
  Cache cache{.rows = cache_rows(data, backend)};
  if (scale) {
    const RowScalars scalars = cache_scale(outputs.input({scale_name}, *scale, kFloat32Only), data);
    cache.scale = {scalars.data, scalars.strides};
  }
  return cache;
}

BlockLists lists_of(const Argument& blocks, const PagedProblem& problem) {
  blocks.require_rank(3, "[T, Hkv, topk]");
  const int length = blocks.count(2, "entries in a list");
  blocks.require_shape({problem.batch.tokens, problem.kv_heads, length},
                       "a list for each token and KV head");
  if (length == 0) {
    fail(ErrorKind::value, "blocks has shape ", blocks.shape(),
         ", but a list must have at least one entry, which may be -1");
  }
  BlockLists lists{.entries = blocks.index_vector(),
                   .strides = {.token = blocks.stride(0), .head = blocks.stride(1)},
                   .length = length};
  lists.entries.stride = blocks.tensor().strides[2];
  return lists;
}

void run(const PagedAttentionArgs& args, const Context& context) {
  const Argument q({"q"}, args.q, kFloatTypes);
  const Argument k_cache({"k_cache"}, args.k_cache, kInputTypes);
  const Argument v_cache({"v_cache"}, args.v_cache, kInputTypes);
  q.require_rank(3, "[T, H, D]");
  require_caches_for(q, k_cache, v_cache);
  require_whole_groups(q, k_cache);
  const Backend backend = backend_for(q);
  if (backend == Backend::gpu) require_gpu_tokens(q);

  PagedProblem problem{.device = args.q.device,
                       .heads = q.count(1, "heads"),
                       .kv_heads = k_cache.count(2, "heads"),
                       .head_dim = q.head_size(),
                       .q = q.rows(false),
                       .options = {.scale = checked_scale(args.scale, q.head_size()),
                                   .softcap = checked_softcap(args.softcap),
                                   .window_left = checked_window(args.window).left,
                                   .window_right = 0},
                       .writes_padding = !args.keep_padding};
  Outputs outputs(q);
  problem.outputs = outputs.add_softmax(q.shape().values, &args.out, pointer_to(args.lse), nullptr);
  Argument({"out"}, args.out, kFloatTypes).require_dtype_of(q);
  outputs.check_input(q);
  problem.k = cache_of(k_cache, "k_scale", args.k_scale, backend, outputs);
  problem.v = cache_of(v_cache, "v_scale", args.v_scale, backend, outputs);
  problem.batch = batch_of(args.rows, args.block_table, args.seq_lens, q, k_cache, outputs);
  problem.options.sinks = outputs.sinks(args.sinks, problem.heads);
  problem.options.alibi =
      checked_slopes(args.alibi_slopes, problem.batch.requests, problem.heads, outputs);
  if (args.blocks) {
    require_list_pages(k_cache, "when blocks is given");
    problem.lists = lists_of(outputs.input({"blocks"}, *args.blocks, kIndexTypes), problem);
    problem.lists.stops_at_live_count = args.stop_at_live_count;
  }

  if (q.empty()) return;
  if (checks_index_values(backend)) {
    check_index_values(problem, args, {backend, problem.device, context});
  }
  if (backend == Backend::gpu) {
    gpu::paged_attention(problem, context);
  } else {
    cpu::paged_attention(problem);
  }
}

}  // namespace
}  // namespace api

void paged_attention(const PagedAttentionArgs& args, const Context& context) {
  api::run(args, context);
}

}  // namespace foveal
