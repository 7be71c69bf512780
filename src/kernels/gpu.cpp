#include "kernels/gpu.h"

#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include "arch/architectures.h"
#include "arch/runtime.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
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
#include "kernels/backward/video/launch.h"
#include "kernels/delta/chunked/launch.h"
#include "kernels/delta/recurrent.h"
#include "kernels/dense/config.h"
#include "kernels/dense/instances.h"
#include "kernels/dense/launch.h"
#include "kernels/dense/plan.h"
#include "kernels/devices.h"
#include "kernels/fp8/quantize.h"
#include "kernels/merge/merge.h"
#include "kernels/paged/append.h"
#include "kernels/paged/launch.h"
#include "kernels/paged/select/launch.h"
#include "kernels/portable/launch.h"
#include "kernels/portable/plan.h"
#include "kernels/sparse/launch.h"
#include "kernels/target.h"

namespace foveal::gpu {
namespace {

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

}  // namespace

bool serves(Device device) { return arch::addressable(device); }

std::vector<std::int64_t> read_indices(const IndexVector& indices, int count, Device device,
                                       const Context& context) {
  const arch::DeviceGuard guard(device.index);
  return indices.narrow != nullptr
             ? read_strided(indices.narrow, indices.stride, count, context.stream)
             : read_strided(indices.wide, indices.stride, count, context.stream);
}

void attention(const AttentionProblem& problem, const Context& context) {
  const Target target = target_of(problem.device, "q");
  const arch::DeviceGuard guard(problem.device.index);
  if (!target.hopper) return portable::launch(problem, target.multiprocessors, context);
  const dense::Plan plan =
      dense::make_plan(problem, dense::choose_config(problem), target.multiprocessors);
  if (problem.blocks.present()) {
    const int tile_keys = dense::kConfigs.at(plan.config_idx).tile_keys;
    if (sparse::suits(problem, plan.block_tokens, tile_keys, target.multiprocessors))
      return sparse::launch(problem, target.multiprocessors, context);
    // The portable kernel gathers what the block-sparse one cannot, such as inner masks.
    if (portable::gathers_faster(problem, {plan.block_tokens, tile_keys, kHopperSpeed}))
      return portable::launch_gathered(problem, target.multiprocessors, context);
  }
  dense::launch(problem, plan, context);
}

void merge(const MergeProblem& problem, const Context& context) {
  target_of(problem.device, "states");
  const arch::DeviceGuard guard(problem.device.index);
  launch_merge(problem, context);
}

void video_sparse_attention(const VideoProblem& problem, const Context& context) {
  const Target target = target_of(problem.attention.device, "q");
  const arch::DeviceGuard guard(problem.attention.device.index);
  if (!target.hopper) return portable::launch_video(problem, target.multiprocessors, context);
  sparse::launch_video(problem, target.multiprocessors, context);
}

void attention_backward(const BackwardProblem& problem, const Context& context) {
  const Target target = target_of(problem.attention.device, "q");
  const arch::DeviceGuard guard(problem.attention.device.index);
  backward::launch(problem, target, context);
}

void video_sparse_attention_backward(const VideoBackwardProblem& problem, const Context& context) {
  const Device device = problem.video.attention.device;
  const Target target = target_of(device, "q");
  const arch::DeviceGuard guard(device.index);
  backward::launch_video(problem, target, context);
}

void quantize(const QuantizeProblem& problem, const Context& context) {
  const Target target = target_of(problem.device, "x");
  const arch::DeviceGuard guard(problem.device.index);
  launch_quantize(problem, target.multiprocessors, context);
}

void delta_rule(const DeltaProblem& problem, const Context& context) {
  const Target target = target_of(problem.device, "q");
  const arch::DeviceGuard guard(problem.device.index);
  if (delta::chunked::suits(problem)) {
    delta::chunked::launch(problem, target, context);
  } else {
    delta::launch_recurrent(problem, context);
  }
}

void paged_attention(const PagedProblem& problem, const Context& context) {
  const Target target = target_of(problem.device, "q");
  const arch::DeviceGuard guard(problem.device.index);
  paged::launch(problem, target, context);
}

void select_blocks(const SelectProblem& problem, const Context& context) {
  const Target target = target_of(problem.device, problem.q.data != nullptr ? "index_q" : "scores");
  const arch::DeviceGuard guard(problem.device.index);
  paged::select::launch(problem, target, context);
}

void append_kv(const AppendProblem& problem, const Context& context) {
  target_of(problem.device, "k");
  const arch::DeviceGuard guard(problem.device.index);
  paged::launch_append(problem, context);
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
