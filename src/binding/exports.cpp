#include "binding/exports.h"

#include <tvm/ffi/c_api.h>

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "binding/arguments.h"
#include "binding/caller_context.h"
#include "binding/errors.h"
#include "foveal/attention.h"
#include "foveal/backward.h"
#include "foveal/delta_rule.h"
#include "foveal/error.h"
#include "foveal/info.h"
#include "foveal/pending_errors.h"
#include "foveal/quantize.h"
#include "foveal/tensor.h"
#include "foveal/video.h"

namespace foveal::binding {
namespace {

std::optional<RowStatistics> read_statistics(Arguments& arguments) {
  const auto row_max = arguments.optional_tensor("row_max");
  const auto row_sum = arguments.optional_tensor("row_sum");
  if (row_max && row_sum) return RowStatistics{*row_max, *row_sum};
  if (row_max || row_sum) throw Error(ErrorKind::value, "row_max and row_sum go together");
  return std::nullopt;
}

std::optional<BlockMask> read_block_mask(Arguments& arguments) {
  const auto block = arguments.optional_integers<2>("block");
  if (!block) return std::nullopt;
  BlockMask mask{.block_rows = block->front(), .block_keys = block->back()};
  mask.shape = arguments.optional_integers<2>("shape");
  mask.kv_blocks = arguments.optional_integer("kv_blocks");
  mask.keep = arguments.optional_tensor("keep");
  mask.indices = arguments.optional_tensor("indices");
  mask.counts = arguments.optional_tensor("counts");
  mask.indptr = arguments.optional_tensor("indptr");
  mask.inner = arguments.optional_tensor("inner");
  mask.kv_block_sizes = arguments.optional_tensor("kv_block_sizes");
  mask.inner_indices = arguments.optional_tensor("inner_indices");
  return mask;
}

// From q to the sinks.
AttentionArgs read_attention(Arguments& arguments) {
  AttentionArgs args{.q = arguments.tensor("q"),
                     .k = arguments.tensor("k"),
                     .v = arguments.tensor("v"),
                     .out = arguments.tensor("out")};
  args.causal = arguments.flag("causal");
  args.window.left = arguments.optional_integer("window's left side").value_or(-1);
  args.window.right = arguments.optional_integer("window's right side").value_or(-1);
  args.q_offset = arguments.optional_integer("q_offset");
  args.scale = arguments.optional_number("scale");
  args.softcap = arguments.optional_number("softcap").value_or(0);
  args.lse = arguments.optional_tensor("lse");
  args.cu_seqlens_q = arguments.optional_tensor("cu_seqlens_q");
  args.cu_seqlens_k = arguments.optional_tensor("cu_seqlens_k");
  args.kv_lens = arguments.optional_tensor("kv_lens");
  args.q_lens = arguments.optional_tensor("q_lens");
  args.mask = arguments.optional_tensor("mask");
  args.sinks = arguments.optional_tensor("sinks");
  return args;
}

// From q to out.
VideoSparseAttentionArgs read_video_tensors(Arguments& arguments) {
  VideoSparseAttentionArgs args;
  args.q = arguments.tensor("q");
  args.k = arguments.tensor("k");
  args.v = arguments.tensor("v");
  args.q_block_sizes = arguments.optional_tensor("q_block_sizes");
  args.kv_block_sizes = arguments.optional_tensor("kv_block_sizes");
  args.blocks = arguments.optional_tensor("blocks");
  args.gate = arguments.optional_tensor("gate");
  args.out = arguments.tensor("out");
  return args;
}

void read_tiling(Arguments& arguments, VideoSparseAttentionArgs& args) {
  for (std::int64_t& side : args.tile) side = arguments.integer("tile");
  args.grid = arguments.optional_integers<3>("grid");
}

void video_sparse_attention(Arguments& arguments, TVMFFIAny& /*result*/) {
  VideoSparseAttentionArgs args = read_video_tensors(arguments);
  args.lse = arguments.optional_tensor("lse");
  args.selected = arguments.optional_tensor("selected");
  CallerContext caller(arguments, args.q.device);
  args.topk = arguments.optional_integer("topk");
  read_tiling(arguments, args);
  foveal::video_sparse_attention(args, caller.context());
}

void video_sparse_attention_backward(Arguments& arguments, TVMFFIAny& /*result*/) {
  VideoSparseAttentionArgs args = read_video_tensors(arguments);
  args.lse = arguments.optional_tensor("lse");
  const VideoGradients gradients{.d_out = arguments.tensor("d_out"),
                                 .d_q = arguments.tensor("d_q"),
                                 .d_k = arguments.tensor("d_k"),
                                 .d_v = arguments.tensor("d_v"),
                                 .d_gate = arguments.optional_tensor("d_gate"),
                                 .deterministic = arguments.flag("deterministic")};
  CallerContext caller(arguments, args.q.device);
  read_tiling(arguments, args);
  foveal::video_sparse_attention_backward(args, gradients, caller.context());
}

void attention_backward(Arguments& arguments, TVMFFIAny& /*result*/) {
  AttentionArgs args = read_attention(arguments);
  const AttentionGradients gradients{.d_out = arguments.tensor("d_out"),
                                     .d_lse = arguments.optional_tensor("d_lse"),
                                     .d_q = arguments.tensor("d_q"),
                                     .d_k = arguments.tensor("d_k"),
                                     .d_v = arguments.tensor("d_v"),
                                     .d_sinks = arguments.optional_tensor("d_sinks"),
                                     .deterministic = arguments.flag("deterministic"),
                                     .statistics = read_statistics(arguments)};
  CallerContext caller(arguments, args.q.device);
  args.block_mask = read_block_mask(arguments);
  foveal::attention_backward(args, gradients, caller.context());
}

void quantize(Arguments& arguments, TVMFFIAny& /*result*/) {
  QuantizeArgs args;
  args.x = arguments.tensor("x");
  args.scale = arguments.tensor("scale");
  args.out = arguments.tensor("out");
  CallerContext caller(arguments, args.x.device);
  args.find_scale = arguments.flag("find_scale");
  foveal::quantize(args, caller.context());
}

void merge(Arguments& arguments, TVMFFIAny& /*result*/) {
  std::vector<State> states;
  for (auto count = arguments.integer("count"); count > 0; --count) {
    states.push_back({.acc = arguments.tensor("acc"),
                      .row_max = arguments.tensor("row_max"),
                      .row_sum = arguments.optional_tensor("row_sum")});
  }
  MergeArgs args{.states = states};
  args.sinks = arguments.optional_tensor("sinks");
  args.out = arguments.optional_tensor("out");
  args.lse = arguments.optional_tensor("lse");
  args.statistics = read_statistics(arguments);
  CallerContext caller(arguments, states.empty() ? Device{} : states.front().acc.device);
  foveal::merge(args, caller.context());
}

void delta_rule(Arguments& arguments, TVMFFIAny& /*result*/) {
  DeltaRuleArgs args;
  args.q = arguments.tensor("q");
  args.k = arguments.tensor("k");
  args.v = arguments.tensor("v");
  args.g = arguments.tensor("g");
  args.beta = arguments.tensor("beta");
  args.decay.A_log = arguments.optional_tensor("A_log");
  args.decay.dt_bias = arguments.optional_tensor("dt_bias");
  args.cu_seqlens = arguments.optional_tensor("cu_seqlens");
  args.initial_state = arguments.optional_tensor("state");
  args.state_slots = arguments.optional_tensor("state_slots");
  args.step_slots = arguments.optional_tensor("step_slots");
  args.accepted_tokens = arguments.optional_tensor("accepted_tokens");
  args.out = arguments.tensor("out");
  args.final_state = arguments.optional_tensor("final_state");
  args.chunk_states = arguments.optional_tensor("chunk_states");
  args.step_states = arguments.optional_tensor("step_states");
  CallerContext caller(arguments, args.q.device);
  args.decay.kind = static_cast<DecayKind>(arguments.integer("decay"));
  args.decay.lower_bound = arguments.optional_number("lower_bound").value_or(0);
  args.scale = arguments.optional_number("scale");
  args.normalize_qk = arguments.flag("normalize_qk");
  args.sigmoid_beta = arguments.flag("sigmoid_beta");
  args.allow_neg_eigval = arguments.flag("allow_neg_eigval");
  foveal::delta_rule(args, caller.context());
}

// One "field=value" line for each value.
void info(Arguments& /*arguments*/, TVMFFIAny& result) {
  const Info facts = foveal::info();
  std::string text = "version=" + facts.version;
  text += facts.cuda ? "\ncuda=1" : "\ncuda=0";
  text += "\ncpu_instruction_set=" + facts.cpu_instruction_set;
  text += "\ncpu_threads=" + std::to_string(facts.cpu_threads);
  for (const auto& kernel : facts.kernels) text += "\nkernels=" + kernel;
  for (const auto& device : facts.devices) text += "\ndevices=" + device;
  const TVMFFIByteArray bytes{text.data(), text.size()};
  check(TVMFFIStringFromByteArray(&bytes, &result));
}

void set_cpu_threads(Arguments& arguments, TVMFFIAny& /*result*/) {
  const std::int64_t count = arguments.integer("count");
  foveal::set_cpu_threads(static_cast<int>(std::clamp<std::int64_t>(count, INT_MIN, INT_MAX)));
}

// For the CPU, a GPU with an index, or else every GPU.
void raise_pending_errors(Arguments& arguments, TVMFFIAny& /*result*/) {
  if (!arguments.flag("cuda")) return foveal::raise_pending_errors(Device{});
  const auto index = arguments.optional_integer("device");
  if (!index) return foveal::raise_pending_errors();
  foveal::raise_pending_errors(Device{
      DeviceKind::cuda, static_cast<int>(std::clamp<std::int64_t>(*index, INT_MIN, INT_MAX))});
}

// NumPy cannot export ml_dtypes' types, so Python exports the bits as unsigned integers, and has
// them relabelled with DLPack's code for the type.
void relabel(Arguments& arguments, TVMFFIAny& /*result*/) {
  DLDataType& type = arguments.dlpack_tensor("bits").dtype;
  type.code = static_cast<std::uint8_t>(arguments.integer("code"));
}

}  // namespace

// The rarer arguments come later, so that the usual call leaves them out.
void attention(Arguments& arguments, TVMFFIAny& /*result*/) {
  AttentionArgs args = read_attention(arguments);
  const auto statistics = read_statistics(arguments);
  CallerContext caller(arguments, args.q.device);
  args.q_scale = arguments.optional_tensor("q_scale");
  args.k_scale = arguments.optional_tensor("k_scale");
  args.v_scale = arguments.optional_tensor("v_scale");
  args.block_mask = read_block_mask(arguments);
  if (statistics) {
    foveal::attention_state(args, *statistics, caller.context());
  } else {
    foveal::attention(args, caller.context());
  }
}

FOVEAL_EXPORT(attention)
FOVEAL_EXPORT(video_sparse_attention)
FOVEAL_EXPORT(attention_backward)
FOVEAL_EXPORT(video_sparse_attention_backward)
FOVEAL_EXPORT(quantize)
FOVEAL_EXPORT(merge)
FOVEAL_EXPORT(delta_rule)
FOVEAL_EXPORT(info)
FOVEAL_EXPORT(set_cpu_threads)
FOVEAL_EXPORT(raise_pending_errors)
FOVEAL_EXPORT(relabel)

}  // namespace foveal::binding
