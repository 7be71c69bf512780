#include "kernels/gpu.h"

#include <algorithm>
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
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/extend_problem.h"
#include "core/head_padding.h"
#include "core/latent_problem.h"
#include "core/merge_problem.h"
#include "core/paged_problem.h"
#include "core/quantize_problem.h"
#include "core/short_conv_problem.h"
#include "core/token_problem.h"
#include "core/trace.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "foveal/tensor.h"
#include "kernels/backward/launch.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/log.h"
#include "kernels/common/audit/pending.h"
#include "kernels/common/fp8/quantize.h"
#include "kernels/common/merge.h"
#include "kernels/common/pad_rows.h"
#include "kernels/common/route.h"
#include "kernels/common/scratch.h"
#include "kernels/common/target.h"
#include "kernels/delta/backward/launch.h"
#include "kernels/dispatch/devices.h"
#include "kernels/dispatch/routes.h"
#include "kernels/indexer/tokens/launch.h"
#include "kernels/latent/launch.h"
#include "kernels/paged/append.h"
#include "kernels/paged/extend.h"
#include "kernels/paged/launch.h"
#include "kernels/short_conv/launch.h"
#include "kernels/video/launch.h"

namespace foveal::gpu {
namespace {

using audit::Operation;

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
class Stay {
 public:
  // `argument` names a tensor that is on the device.
  Stay(Device device, const char* argument, const Context& context)
      : target_(target_of(device, argument)),
        guard_(device.index),
        device_(device.index),
        context_(&context) {
    audit::raise_recorded(device_);
  }

  [[nodiscard]] const Target& target() const { return target_; }

  [[nodiscard]] Call call(Operation operation, bool has_indices = true) const {
    return {target_, target_.hopper ? hopper_routes(general_kernels_forced()) : portable_routes(),
            *context_,
            has_indices ? audit::open_log(device_, operation, context_->stream) : audit::Log{}};
  }

 private:
  Target target_;
  arch::DeviceGuard guard_;
  int device_;
  const Context* context_;
};

struct DeviceRows {
  const Context* context;

  [[nodiscard]] Rows allocate(DType dtype, const RowsShape& shape) const {
    return scratch_rows(*context, dtype, shape);
  }

  void copy(const Rows& source, const Rows& target, const RowsShape& shape, int width) const {
    const trace::RouteScope scope("padding");
    pad_rows(source, target, shape, width, *context);
  }
};

// `dtype` is that of the inputs.
template <class Problem, class Launch>
void run_padded(const Problem& problem, DType dtype, const Context& context, const Launch& launch) {
  const DeviceRows memory{&context};
  HeadPadding(memory, kRowAlignment / size_of(dtype)).run(problem, launch);
}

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
  const Stay stay(problem.device, "q", context);
  const Call call =
      stay.call(problem.outputs.normalized() ? Operation::attention : Operation::attention_state,
                has_indices(problem));
  run_padded(problem, problem.q.dtype, context,
             [&](const AttentionProblem& padded) { run(call.routes.attention, padded, call); });
}

void merge(const MergeProblem& problem, const Context& context) {
  const Stay stay(problem.device, "states", context);
  const trace::RouteScope scope("merge");
  launch_merge(problem, context);
}

void video_sparse_attention(const VideoProblem& problem, const Context& context) {
  const Stay stay(problem.attention.device, "q", context);
  video::kForward.run(problem, stay.call(Operation::video_sparse_attention, has_indices(problem)));
}

void attention_backward(const BackwardProblem& problem, const Context& context) {
  const Stay stay(problem.attention.device, "q", context);
  const Call call = stay.call(Operation::attention_backward, has_indices(problem.attention));
  run_padded(problem, problem.attention.q.dtype, context,
             [&](const BackwardProblem& padded) { backward::launch(padded, call); });
}

void video_sparse_attention_backward(const VideoBackwardProblem& problem, const Context& context) {
  const Stay stay(problem.video.attention.device, "q", context);
  video::kBackward.run(
      problem, stay.call(Operation::video_sparse_attention_backward, has_indices(problem.video)));
}

void quantize(const QuantizeProblem& problem, const Context& context) {
  const Stay stay(problem.device, "x", context);
  const trace::RouteScope scope("quantize");
  launch_quantize(problem, stay.target().num_sms, context);
}

void delta_rule(const DeltaProblem& problem, const Context& context) {
  const Stay stay(problem.device, "q", context);
  const Call call = stay.call(Operation::delta_rule, has_indices(problem));
  run(call.routes.delta, problem, call);
}

void delta_rule_backward(const DeltaBackwardProblem& problem, const Context& context) {
  const Stay stay(problem.forward.device, "q", context);
  delta::backward::launch(problem,
                          stay.call(Operation::delta_rule_backward, has_indices(problem.forward)));
}

void paged_attention(const PagedProblem& problem, const Context& context) {
  const Stay stay(problem.device, "q", context);
  paged::launch(problem, stay.call(Operation::paged_attention));
}

void select_blocks(const SelectProblem& problem, const Context& context) {
  const bool scores = problem.q.data != nullptr;
  const Stay stay(problem.device, scores ? "index_q" : "scores", context);
  const Call call = stay.call(scores ? Operation::select_blocks : Operation::rank_blocks);
  run(call.routes.indexer, problem, call);
}

void select_tokens(const TokenProblem& problem, const Context& context) {
  const Stay stay(problem.device, "index_q", context);
  run(stay.target().hopper ? hopper_token_routes() : portable_token_routes(),
      indexer::tokens::Problem{problem},
      stay.call(problem.spans.present() ? Operation::score_tokens : Operation::select_tokens));
}

void append_kv(const AppendProblem& problem, const Context& context) {
  const Stay stay(problem.device, "k", context);
  const trace::RouteScope scope("paged/append");
  paged::launch_append(problem, stay.call(Operation::append_kv).log, context);
}

void extend_cache(const ExtendProblem& problem, const Context& context) {
  const Stay stay(problem.device, "q", context);
  const trace::RouteScope scope("paged/extend");
  paged::launch_extend(problem, stay.target().num_sms, context);
}

void latent_attention(const LatentProblem& problem, const Context& context) {
  const Stay stay(problem.device, "q", context);
  latent::launch(problem, stay.target(), stay.target().hopper ? hopper_latent_choice() : nullptr,
                 stay.call(Operation::latent_attention).log, context);
}

void append_latent(const AppendLatentProblem& problem, const Context& context) {
  const Stay stay(problem.places.device, "x", context);
  const trace::RouteScope scope("latent/append");
  latent::launch_append(problem, stay.call(Operation::append_latent).log, context);
}

void short_conv(const ShortConvProblem& problem, const Context& context) {
  const Stay stay(problem.device, "x", context);
  const trace::RouteScope scope("short_conv");
  const bool indexed = problem.packed() || problem.state_slots.present();
  conv::launch(problem, stay.target(), stay.call(Operation::short_conv, indexed).log, context);
}

void short_conv_backward(const ShortConvBackwardProblem& problem, const Context& context) {
  const Stay stay(problem.conv.device, "x", context);
  const trace::RouteScope scope("short_conv/backward");
  conv::launch(problem, stay.target(),
               stay.call(Operation::short_conv_backward, problem.conv.packed()).log, context);
}

std::vector<std::string> kernel_names() {
  std::vector<std::string> names;
  const auto add = [&](const auto& route) {
    const std::string name = route.name;
    const auto is_known = [&](const std::string& known) { return known.starts_with(name + ":"); };
    if (std::ranges::any_of(names, is_known)) return;
    std::string line = name + ":";
    for (Needs rest = route.covers; rest != Needs::none; rest = without(rest, first_of(rest)))
      line += (rest == route.covers ? " " : ", ") + std::string(name_of(rest));
    names.push_back(line);
  };
  const auto add_tables = [&](const auto&... tables) {
    (std::ranges::for_each(tables, [&](const auto* route) { add(*route); }), ...);
  };
  for (const Routes* routes :
       {has_hopper_kernels() ? &hopper_routes() : &portable_routes(), &portable_routes()})
    add_tables(routes->attention, routes->backward, routes->paged, routes->indexer, routes->delta,
               routes->delta_backward);
  add_tables(has_hopper_kernels() ? hopper_token_routes() : portable_token_routes());
  add(video::kForward);
  add(video::kBackward);
  std::ranges::sort(names);
  names.push_back("the sm80 routes are compiled for " +
                  std::string(arch::compiled_architectures()));
  return names;
}

}  // namespace foveal::gpu
