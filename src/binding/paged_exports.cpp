// The exports for a paged cache. Each reads its arrays, with the outputs last, then its options,
// and then the context.
#include <tvm/ffi/c_api.h>

#include <optional>

#include "binding/arguments.h"
#include "binding/caller_context.h"
#include "binding/exports.h"
#include "foveal/paged.h"

namespace foveal::binding {
namespace {

QueryRows read_rows(Arguments& arguments) {
  return {.cu_seqlens_q = arguments.optional_tensor("cu_seqlens_q"),
          .prefix_lens = arguments.optional_tensor("prefix_lens")};
}

Selection read_selection(Arguments& arguments) {
  return {.topk = arguments.integer("topk"),
          .init_blocks = arguments.integer("init_blocks"),
          .local_blocks = arguments.integer("local_blocks")};
}

// A buffer for a scale to be found takes the place of a given one.
bool read_found_scale(Arguments& arguments, const char* name, std::optional<Tensor>& scale) {
  const auto found = arguments.optional_tensor(name);
  if (found) scale = found;
  return found.has_value();
}

}  // namespace

void paged_attention(Arguments& arguments, TVMFFIAny& /*result*/) {
  PagedAttentionArgs args;
  args.q = arguments.tensor("q");
  args.k_cache = arguments.tensor("k_cache");
  args.v_cache = arguments.tensor("v_cache");
  args.block_table = arguments.tensor("block_table");
  args.seq_lens = arguments.tensor("seq_lens");
  args.rows = read_rows(arguments);
  args.blocks = arguments.optional_tensor("blocks");
  args.sinks = arguments.optional_tensor("sinks");
  args.k_scale = arguments.optional_tensor("k_scale");
  args.v_scale = arguments.optional_tensor("v_scale");
  args.out = arguments.tensor("out");
  args.lse = arguments.optional_tensor("lse");
  args.rows.request_tokens = arguments.integer("request_tokens");
  args.window.left = arguments.optional_integer("window's left side").value_or(-1);
  args.window.right = arguments.optional_integer("window's right side").value_or(-1);
  args.scale = arguments.optional_number("scale");
  args.softcap = arguments.optional_number("softcap").value_or(0);
  args.stop_at_live_count = arguments.flag("stop_at_live_count");
  args.keep_padding = arguments.flag("keep_padding");
  CallerContext caller(arguments, args.q.device);
  foveal::paged_attention(args, caller.context());
}

void select_blocks(Arguments& arguments, TVMFFIAny& /*result*/) {
  SelectBlocksArgs args{.index_q = arguments.tensor("index_q"),
                        .index_cache = arguments.tensor("index_cache"),
                        .block_table = arguments.tensor("block_table"),
                        .seq_lens = arguments.tensor("seq_lens"),
                        .rows = read_rows(arguments),
                        .out = arguments.optional_tensor("out"),
                        .scores = arguments.optional_tensor("scores")};
  args.rows.request_tokens = arguments.integer("request_tokens");
  args.selection = read_selection(arguments);
  args.force_scores = arguments.flag("force_scores");
  CallerContext caller(arguments, args.index_q.device);
  foveal::select_blocks(args, caller.context());
}

void rank_blocks(Arguments& arguments, TVMFFIAny& /*result*/) {
  RankBlocksArgs args;
  args.scores = arguments.tensor("scores");
  args.rows = read_rows(arguments);
  args.out = arguments.tensor("out");
  args.rows.request_tokens = arguments.integer("request_tokens");
  args.selection = read_selection(arguments);
  CallerContext caller(arguments, args.scores.device);
  foveal::rank_blocks(args, caller.context());
}

void append_kv(Arguments& arguments, TVMFFIAny& /*result*/) {
  AppendKvArgs args;
  args.k = arguments.tensor("k");
  args.v = arguments.tensor("v");
  args.slots = arguments.tensor("slots");
  args.k_scale = arguments.optional_tensor("k_scale");
  args.v_scale = arguments.optional_tensor("v_scale");
  args.k_cache = arguments.tensor("k_cache");
  args.v_cache = arguments.tensor("v_cache");
  args.find_k_scale = read_found_scale(arguments, "k_scale", args.k_scale);
  args.find_v_scale = read_found_scale(arguments, "v_scale", args.v_scale);
  CallerContext caller(arguments, args.k.device);
  foveal::append_kv(args, caller.context());
}

FOVEAL_EXPORT(paged_attention)
FOVEAL_EXPORT(select_blocks)
FOVEAL_EXPORT(rank_blocks)
FOVEAL_EXPORT(append_kv)

}  // namespace foveal::binding
