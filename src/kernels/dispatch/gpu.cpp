#include "kernels/gpu.h"

#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "arch/architectures.h"
#include "arch/runtime.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/block_pattern.h"
#include "core/delta_problem.h"
#include "core/merge_problem.h"
#include "core/paged_problem.h"
#include "core/quantize_problem.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "foveal/tensor.h"
#include "kernels/backward/launch.h"
#include "kernels/common/audit/launch.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/pending.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/fp8/quantize.h"
#include "kernels/common/merge.h"
#include "kernels/common/target.h"
#include "kernels/delta/chunked/launch.h"
#include "kernels/delta/recurrent/launch.h"
#include "kernels/dispatch/devices.h"
#include "kernels/forward/sm80/launch.h"
#include "kernels/forward/sm80/plan.h"
#include "kernels/forward/sm90/block_sparse/launch.h"
#include "kernels/forward/sm90/dense/config.h"
#include "kernels/forward/sm90/dense/instances.h"
#include "kernels/forward/sm90/dense/launch.h"
#include "kernels/forward/sm90/dense/plan.h"
#include "kernels/indexer/launch.h"
#include "kernels/paged/append.h"
#include "kernels/paged/launch.h"
#include "kernels/video/backward/launch.h"

namespace foveal::gpu {
namespace {

using audit::Operation;

// About how many times as fast the dense kernel is as the portable one.
constexpr double kHopperSpeed = 2.1;

template <class Index>
std::vector<std::int64_t> read_strided(const Index* data, std::int64_t stride, int count,
                                       void* stream) {
  if (count == 0) return {};
  const std::int64_t reach = stride * (count - 1);
  const std::int64_t lowest = reach < 0 ? reach : 0;
  std::vector<Index> span(std::abs(reach) + 1);
  arch::copy_to_host(span.data(), data + lowest, span.size() * sizeof(Index), stream);
  std::vector<std::int64_t> values(count);
  for (int i = 0; i < count; ++i) values[i] = span[i * stride - lowest];
  return values;
}

// One call's stay on a device. It starts by raising what earlier calls have recorded there.
class Call {
 public:
  // `argument` names a tensor that is on the device.
  Call(Device device, const char* argument, const Context& context)
      : target(target_of(device, argument)),
        guard_(device.index),
        device_(device.index),
        stream_(context.stream) {
    audit::raise_recorded(device_);
  }

  [[nodiscard]] audit::Log log(Operation operation, bool has_indices = true) const {
    return has_indices ? audit::open_log(device_, operation, stream_) : audit::Log{};
  }

  template <class Problem>
  void launch_audit(const Problem& problem, const audit::Log& log, audit::Start start) const {
    audit::launch(problem, {log, start, target.num_sms, stream_});
  }

  Target target;

 private:
  arch::DeviceGuard guard_;
  int device_;
  void* stream_;
};

bool has_indices(const AttentionProblem& problem) {
  const BlockPattern& pattern = problem.blocks;
  return problem.is_ragged() || pattern.indices.present() || pattern.counts.present() ||
         pattern.indptr.present() || pattern.key_sizes.present();
}

bool has_indices(const VideoProblem& problem) {
  return !problem.queries.is_raster() || has_indices(problem.attention);
}

bool has_indices(const DeltaProblem& problem) {
  return problem.packed() || problem.state_slots.present() || problem.step_slots.present() ||
         problem.accepted_tokens.present();
}

void launch_attention(const AttentionProblem& problem, const audit::Sequences& audited,
                      const Target& target, const Context& context) {
  if (!target.hopper) return forward::sm80::launch(problem, audited, target.num_sms, context);
  const dense::Plan plan = dense::make_plan(problem, dense::choose_config(problem), target.num_sms);
  if (problem.blocks.present()) {
    const int tile_keys = dense::kConfigs.at(plan.config_idx).tile_keys;
    if (block_sparse::suits(problem, plan.block_tokens, tile_keys, target.num_sms))
      return block_sparse::launch(problem, target.num_sms, context);
    // The portable kernel gathers what the block-sparse one cannot, such as inner masks.
    if (forward::sm80::gathers_faster(problem, {plan.block_tokens, tile_keys, kHopperSpeed}))
      return forward::sm80::launch_gathered(problem, target.num_sms, context);
  }
  dense::launch(problem, plan, context, {}, audited);
}

}  // namespace

bool serves(Device device) { return arch::addressable(device); }

std::vector<std::int64_t> read_indices(const IndexVector& indices, int count, Device device,
                                       const Context& context) {
  const arch::DeviceGuard guard(device.index);
  return indices.narrow != nullptr
             ? read_strided(indices.narrow, indices.stride, count, context.stream)
             : read_strided(indices.wide, indices.stride, count, context.stream);
}

void raise_pending_errors(std::optional<Device> device) {
  for (const int index : device ? std::vector{device->index} : audit::devices_with_logs()) {
    const arch::DeviceGuard guard(index);
    arch::wait_for_device();
    audit::raise_recorded(index);
  }
}

void attention(const AttentionProblem& problem, const Context& context) {
  const Call call(problem.device, "q", context);
  const audit::Log log =
      call.log(problem.outputs.normalized() ? Operation::attention : Operation::attention_state,
               has_indices(problem));
  if (!problem.blocks.present())
    return launch_attention(problem, audit::sequences_of(problem, log), call.target, context);
  launch_attention(problem, {}, call.target, context);
  call.launch_audit(problem, log, audit::Start::early);
}

void merge(const MergeProblem& problem, const Context& context) {
  const Call call(problem.device, "states", context);
  launch_merge(problem, context);
}

void video_sparse_attention(const VideoProblem& problem, const Context& context) {
  const Call call(problem.attention.device, "q", context);
  const audit::Log log = call.log(Operation::video_sparse_attention, has_indices(problem));
  const auto launch = call.target.hopper ? block_sparse::launch_video : forward::sm80::launch_video;
  launch(problem, call.target.num_sms, context);
  call.launch_audit(problem, log, audit::Start::early);
}

void attention_backward(const BackwardProblem& problem, const Context& context) {
  const Call call(problem.attention.device, "q", context);
  AttentionProblem audited = problem.attention;
  // Queries without heads come as no queries, whatever their offsets say.
  if (audited.q_tokens == 0) audited.cu_seqlens_q = audited.q_lens = {};
  const audit::Log log = call.log(Operation::attention_backward, has_indices(audited));
  backward::launch(problem, call.target, context);
  call.launch_audit(audited, log, audit::Start::late);
}

void video_sparse_attention_backward(const VideoBackwardProblem& problem, const Context& context) {
  const Call call(problem.video.attention.device, "q", context);
  const audit::Log log =
      call.log(Operation::video_sparse_attention_backward, has_indices(problem.video));
  video::launch_backward(problem, call.target, context);
  call.launch_audit(problem.video, log, audit::Start::late);
}

void quantize(const QuantizeProblem& problem, const Context& context) {
  const Call call(problem.device, "x", context);
  launch_quantize(problem, call.target.num_sms, context);
}

void delta_rule(const DeltaProblem& problem, const Context& context) {
  const Call call(problem.device, "q", context);
  const audit::Log log = call.log(Operation::delta_rule, has_indices(problem));
  if (!delta::chunked::suits(problem)) return delta::launch_recurrent(problem, log, context);
  delta::chunked::launch(problem, call.target, context);
  call.launch_audit(problem, log, audit::Start::early);
}

void paged_attention(const PagedProblem& problem, const Context& context) {
  const Call call(problem.device, "q", context);
  paged::launch(problem, call.target, call.log(Operation::paged_attention), context);
}

void select_blocks(const SelectProblem& problem, const Context& context) {
  const bool scores = problem.q.data != nullptr;
  const Call call(problem.device, scores ? "index_q" : "scores", context);
  indexer::launch(problem, call.target,
                  call.log(scores ? Operation::select_blocks : Operation::rank_blocks), context);
}

void append_kv(const AppendProblem& problem, const Context& context) {
  const Call call(problem.device, "k", context);
  paged::launch_append(problem, call.log(Operation::append_kv), context);
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  if (has_hopper_kernels()) {
    for (const dense::Config& config : dense::kConfigs) {
      if (config.unions) continue;  // a part of prefill with lists
      names.push_back(std::string("sm_90a dense attention, ") +
                      (config.fp8 ? "FP8" : "bf16 and fp16") + ", heads up to " +
                      std::to_string(config.head_dim) + "/" + std::to_string(config.value_dim) +
                      ", tiles of " + std::to_string(64 * config.warpgroups) + " x " +
                      std::to_string(config.tile_keys));
    }
    names.emplace_back("sm_90a block-sparse attention, bf16, fp16 and FP8, heads up to 128");
    names.emplace_back("sm_90a paged prefill with lists, 16-bit and FP8 caches, heads up to 128");
    names.emplace_back("sm_90a paged decode with lists, 16-bit caches, heads up to 128");
    names.emplace_back("sm_90a backward passes, bf16 and fp16, heads up to 256");
    names.emplace_back("sm_90a block selection, bf16 and fp16, heads up to 256");
    names.emplace_back("sm_90a chunked delta rule, bf16 and fp16, key heads up to 128");
  }
  names.push_back("the portable kernels are compiled for " +
                  std::string(arch::compiled_architectures()));
  names.emplace_back(
      "portable dense, block-sparse and paged attention, bf16, fp16 and FP8, heads up to 256");
  names.emplace_back("portable video pooling and selection, bf16 and fp16, heads up to 128");
  names.emplace_back("portable block selection, fp32, bf16 and fp16, heads up to 256");
  names.emplace_back("portable paged prefill with lists, 16-bit and FP8 caches, heads up to 128");
  names.emplace_back("portable paged decode and append, 16-bit and FP8 caches, heads up to 256");
  names.emplace_back("portable backward passes, bf16 and fp16, heads up to 256");
  names.emplace_back("portable merge");
  names.emplace_back("portable quantize");
  names.emplace_back("portable chunked delta rule, bf16 and fp16, key heads up to 128");
  names.emplace_back("portable recurrent delta rule, fp32, bf16 and fp16, heads up to 256");
  return names;
}

}  // namespace foveal::gpu
