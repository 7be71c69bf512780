// The GPU back end, as dispatch sees it. A build without CUDA links `absent.cpp` in its place.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/extend_problem.h"
#include "core/latent_problem.h"
#include "core/merge_problem.h"
#include "core/paged_problem.h"
#include "core/quantize_problem.h"
#include "core/short_conv_problem.h"
#include "core/token_problem.h"
#include "core/video_problem.h"
#include "foveal/context.h"
#include "foveal/tensor.h"

namespace foveal::gpu {

// Whether this back end serves tensors on `device`.
bool serves(Device device);

// Copies index values back for checking. It waits for the stream.
std::vector<std::int64_t> read_indices(const IndexVector& indices, int count, Device device,
                                       const Context& context);

// As the public function.
void raise_pending_errors(std::optional<Device> device);

// Each throws, before any write, if the device has no kernel for the problem, or has recorded a bad
// index of an earlier call. It has the device record its own.
// Inputs are 16-bit or FP8, with head sizes up to 256. Routes see them padded to multiples of 16
// bytes; those of `merge` are multiples of 8. There is at least one output row.
void attention(const AttentionProblem& problem, const Context& context);
void merge(const MergeProblem& problem, const Context& context);

// Inputs are 16-bit, heads are at most 128 wide, and there are query tiles and key tiles.
void video_sparse_attention(const VideoProblem& problem, const Context& context);

// As their forward passes, but without FP8. There is something to write, and there are heads.
// `attention_backward` may get no sequence, no query or no key.
void attention_backward(const BackwardProblem& problem, const Context& context);
void video_sparse_attention_backward(const VideoBackwardProblem& problem, const Context& context);

// There are batch entries and heads. There are tokens too, unless scales are to be found.
void quantize(const QuantizeProblem& problem, const Context& context);

// Inputs are of any floating-point type, and there is an output row or a final state to write.
void delta_rule(const DeltaProblem& problem, const Context& context);

// There are heads. There may be no sequence or no token.
void delta_rule_backward(const DeltaBackwardProblem& problem, const Context& context);

// New tokens are 16-bit, or fp32 for the indexer, with heads that are multiples of 16. There is at
// least one row; there may be no request. A cache's rows are aligned to 16 bytes, and its strides
// are not negative: that of an axis with one entry is 0. It has a page, and a table has a column.
void paged_attention(const PagedProblem& problem, const Context& context);
void select_blocks(const SelectProblem& problem, const Context& context);
void append_kv(const AppendProblem& problem, const Context& context);

// Queries and new rows are 16-bit, and there is at least one.
void latent_attention(const LatentProblem& problem, const Context& context);
void append_latent(const AppendLatentProblem& problem, const Context& context);

// And `score_tokens`. Queries and keys are 16-bit or e4m3, and there is a token.
void select_tokens(const TokenProblem& problem, const Context& context);

// Tokens are 16-bit, and there is a sequence.
void extend_cache(const ExtendProblem& problem, const Context& context);

// There are channels. The forward pass has an output row or a final state to write.
void short_conv(const ShortConvProblem& problem, const Context& context);
void short_conv_backward(const ShortConvBackwardProblem& problem, const Context& context);

// For bug reports: each route with its options, and a line for each GPU (none without a driver).
std::vector<std::string> kernel_names();
std::vector<std::string> describe_devices();

}  // namespace foveal::gpu
