// The GPU back end of a build without CUDA: it serves no device.
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/extend_problem.h"
#include "core/merge_problem.h"
#include "core/paged_problem.h"
#include "core/quantize_problem.h"
#include "core/short_conv_problem.h"
#include "core/token_problem.h"
#include "core/video_problem.h"
#include "core/views.h"
#include "foveal/context.h"
#include "foveal/error.h"
#include "foveal/tensor.h"
#include "kernels/gpu.h"

namespace foveal::gpu {
namespace {

[[noreturn]] void refuse() {
  throw Error(ErrorKind::not_implemented,
              "this build of foveal has no GPU back end; rebuild it with nvcc on the PATH");
}

}  // namespace

bool serves(Device /*device*/) { return false; }

std::vector<std::int64_t> read_indices(const IndexVector& /*indices*/, int /*count*/,
                                       Device /*device*/, const Context& /*context*/) {
  refuse();
}

void raise_pending_errors(std::optional<Device> /*device*/) {}

void attention(const AttentionProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void merge(const MergeProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void video_sparse_attention(const VideoProblem& /*problem*/, const Context& /*context*/) {
  refuse();
}
void attention_backward(const BackwardProblem& /*problem*/, const Context& /*context*/) {
  refuse();
}
void video_sparse_attention_backward(const VideoBackwardProblem& /*problem*/,
                                     const Context& /*context*/) {
  refuse();
}
void quantize(const QuantizeProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void delta_rule(const DeltaProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void delta_rule_backward(const DeltaBackwardProblem& /*problem*/, const Context& /*context*/) {
  refuse();
}
void paged_attention(const PagedProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void select_blocks(const SelectProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void append_kv(const AppendProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void select_tokens(const TokenProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void extend_cache(const ExtendProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void latent_attention(const LatentProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void append_latent(const AppendLatentProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void short_conv(const ShortConvProblem& /*problem*/, const Context& /*context*/) { refuse(); }
void short_conv_backward(const ShortConvBackwardProblem& /*problem*/, const Context& /*context*/) {
  refuse();
}

std::vector<std::string> kernel_names() { return {}; }
std::vector<std::string> describe_devices() { return {}; }

}  // namespace foveal::gpu
