// This source is compiled for each instruction set. See vector.h for what it may call.
#include "cpu/kernels.h"

#include "cpu/simd/backward_rows.h"
#include "cpu/simd/block_scores.h"
#include "cpu/simd/delta_gradients.h"
#include "cpu/simd/delta_rows.h"
#include "cpu/simd/delta_scans.h"
#include "cpu/simd/few_rows.h"
#include "cpu/simd/many_rows.h"
#include "cpu/simd/merge_rows.h"
#include "cpu/simd/quantize_rows.h"
#include "cpu/simd/short_conv_rows.h"
#include "cpu/simd/task_rows.h"
#include "cpu/simd/token_scores.h"
#include "cpu/simd/video_tiles.h"
#include "cpu/thread_pool.h"

#define FOVEAL_QUOTED(text) #text
#define FOVEAL_NAME_OF(macro) FOVEAL_QUOTED(macro)

namespace foveal::cpu::FOVEAL_ISA {
namespace {

// Each task sets what it uses, so none of these has a constructor.
struct Workspace {
  TaskRows rows;
  FewRowsKernel few_rows;
  ManyRowsKernel many_rows;
};
static_assert(alignof(Workspace) <= kWorkspaceAlignment);

void attend(const AttentionProblem& problem, const AttentionTask& task, void* memory) {
  Workspace& workspace = *static_cast<Workspace*>(memory);
  TaskRows& rows = workspace.rows;
  rows.start(problem, task);
  if (rows.live_count() > 0 && task.keys.count > 0) {
    if (task.peer_rows <= FewRowsKernel::kMaxRows) {
      workspace.few_rows.run(rows);
    } else {
      workspace.many_rows.run(rows);
    }
  }
  rows.finish();
}

static_assert(alignof(BackwardKernel) <= kWorkspaceAlignment);

void attend_backward(const BackwardProblem& problem, const BackwardTask& task, void* memory) {
  static_cast<BackwardKernel*>(memory)->run(problem, task);
}

static_assert(alignof(BlockScoresKernel) <= kWorkspaceAlignment);

void score_blocks(const SelectProblem& problem, const ScoreTask& task, void* memory) {
  static_cast<BlockScoresKernel*>(memory)->run(problem, task);
}

static_assert(alignof(TokenScoresKernel) <= kWorkspaceAlignment);

void score_tokens(const TokenProblem& problem, const TokenTask& task, void* memory) {
  static_cast<TokenScoresKernel*>(memory)->run(problem, task);
}

static_assert(alignof(DeltaKernel) <= kWorkspaceAlignment);

void delta_rule(const DeltaProblem& problem, const DeltaTask& task, void* memory) {
  static_cast<DeltaKernel*>(memory)->run(problem, task);
}

union DeltaBackwardWorkspace {
  DeltaScansKernel scans;
  DeltaGradientsKernel gradients;
};
static_assert(alignof(DeltaBackwardWorkspace) <= kWorkspaceAlignment);

void delta_scans(const DeltaBackwardProblem& problem, const DeltaScans& scans,
                 const DeltaTask& task, void* memory) {
  static_cast<DeltaScansKernel*>(memory)->run(problem, scans, task);
}

void delta_gradients(const DeltaBackwardProblem& problem, const DeltaScans& scans,
                     const DeltaChunkTask& task, void* memory) {
  static_cast<DeltaGradientsKernel*>(memory)->run(problem, scans, task);
}

}  // namespace

constinit const Kernels kKernels{.instruction_set = FOVEAL_NAME_OF(FOVEAL_ISA),
                                 .workspace_bytes = sizeof(Workspace),
                                 .attend = attend,
                                 .backward_workspace_bytes = sizeof(BackwardKernel),
                                 .attend_backward = attend_backward,
                                 .sink_gradient = sink_gradient,
                                 .store_mask_row = store_mask_row,
                                 .load_row = convert_row,
                                 .store_row = store_row,
                                 .merge_rows = merge_rows,
                                 .pool_tile = pool_tile,
                                 .attend_coarse = attend_coarse,
                                 .join_branches = join_branches,
                                 .find_largest = find_largest,
                                 .quantize = quantize_rows,
                                 .short_conv = short_conv,
                                 .short_conv_backward = short_conv_backward,
                                 .store_conv_sums = store_conv_sums,
                                 .score_workspace_bytes = sizeof(BlockScoresKernel),
                                 .score_blocks = score_blocks,
                                 .token_workspace_bytes = sizeof(TokenScoresKernel),
                                 .score_tokens = score_tokens,
                                 .delta_workspace_bytes = sizeof(DeltaKernel),
                                 .delta_rule = delta_rule,
                                 .delta_backward_workspace_bytes = sizeof(DeltaBackwardWorkspace),
                                 .delta_scans = delta_scans,
                                 .delta_gradients = delta_gradients};

}  // namespace foveal::cpu::FOVEAL_ISA
