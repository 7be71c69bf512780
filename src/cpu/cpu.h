// The CPU back end, as dispatch sees it. A problem has something to write.
#pragma once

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

namespace foveal::cpu {

void attention(const AttentionProblem& problem);
void merge(const MergeProblem& problem);
void video_sparse_attention(const VideoProblem& problem);
void attention_backward(const BackwardProblem& problem);
void video_sparse_attention_backward(const VideoBackwardProblem& problem);
void quantize(const QuantizeProblem& problem);
void delta_rule(const DeltaProblem& problem);
void delta_rule_backward(const DeltaBackwardProblem& problem);
void paged_attention(const PagedProblem& problem);
void select_blocks(const SelectProblem& problem);
void select_tokens(const TokenProblem& problem);  // and `score_tokens`
void append_kv(const AppendProblem& problem);
void extend_cache(const ExtendProblem& problem);
void latent_attention(const LatentProblem& problem);
void append_latent(const AppendLatentProblem& problem);
void short_conv(const ShortConvProblem& problem);
void short_conv_backward(const ShortConvBackwardProblem& problem);

// `attention` and `attention_backward` take head sizes that are multiples of 8. These pad others.
void attention_at_any_head_size(const AttentionProblem& problem);
void attention_backward_at_any_head_size(const BackwardProblem& problem);

// The name of the one that calls use.
const char* instruction_set();

}  // namespace foveal::cpu
