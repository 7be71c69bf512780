// The seam between planning, which is compiled once, and simd/, which is compiled for each
// instruction set. Only plain data crosses it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/backward_problem.h"
#include "core/delta_backward_problem.h"
#include "core/delta_problem.h"
#include "core/delta_scans.h"
#include "core/merge_problem.h"
#include "core/paged_problem.h"
#include "core/quantize_problem.h"
#include "core/short_conv_problem.h"
#include "core/token_problem.h"
#include "core/video_problem.h"
#include "cpu/short_conv_task.h"

namespace foveal::cpu {

// A task takes 1, 2 or 4 times the least number of rows, which holds whole panels at any width.
inline constexpr int kMinTaskRows = 48;
inline constexpr int kMaxTaskRows = 4 * kMinTaskRows;

inline constexpr int kMaxLanes = 16;

struct RowIndex {
  int batch;
  int token;
  int head;
};

// Which keys each query of a task sees. For the task's i-th query, that is bit i % kWordBits of the
// key's word in plane i / kWordBits. A plane ends with kMaxLanes spare words.
struct VisibleKeys {
  static constexpr int kWordBits = 32;

  const std::uint32_t* words = nullptr;  // null if the window alone decides
  std::int64_t plane_stride = 0;
};

// Where a sequence's keys lie in a paged cache, whose pages take the place of batch entries.
struct Paging {
  const int* pages = nullptr;  // null if the keys are not paged
  Divisor page_slots{};
  Scales k_scale{};  // those that vary by key; the problem has any others
  Scales v_scale{};
};

// Some rows of one sequence against some keys of one KV head. A group of query heads that share the
// KV head is interleaved: row r is query r / group and head first_head + r % group.
struct AttentionTask {
  Sequence sequence;
  int sequence_idx;
  int first_head;
  int group;
  std::int64_t first_row;
  int row_count;
  std::int64_t peer_rows;  // these and all that might have shared their task; it picks the kernel
  TokenRange keys;

  // Queries and keys are the sequence's tokens, counted from its first, unless a list here says
  // which token each is. Under a window, the keys' list ascends.
  const int* query_tokens = nullptr;
  const int* key_tokens = nullptr;
  VisibleKeys visible{};
  Paging paging{};

  SoftmaxOutputs outputs;  // at query 0
  FloatVector sinks{};
};

// fp32 sums of d_k and d_v for some of a sequence's keys, in one KV head. A key's row has d_k and
// then d_v, each padded to a multiple of kMaxLanes.
struct KeySums {
  float* data;
  int first_token;
  int values_at;  // where d_v starts in a row
  std::int64_t pitch;
};

// fp32 sums of the logits' gradients, from a task's first row and its sequence's first key.
struct MaskSums {
  float* data = nullptr;
  std::int64_t query_stride = 0;
  int key_stride = 0;
};

// It writes its rows of d_q, and adds their share of d_k and d_v to `sums`. With `mask_sums` it
// only adds to those.
struct BackwardTask {
  AttentionTask attention;  // of its outputs, only `out` is needed, and that is read
  Rows d_q{};               // at query 0
  KeySums sums{};
  MaskSums mask_sums{};
};

// Some tokens of one head of a video.
struct TileTokens {
  int batch;
  int head;
  const int* tokens;
  int count;
};

// One query tile's mean against those of all key tiles. Each mean has head_dim adjacent numbers.
struct CoarseTask {
  const float* query_mean;
  const float* key_means;
  const float* value_means;
  const int* key_sizes;
  float* scores;  // one for each key tile
  float* out;
};

// Some tokens of one batch entry, with all their heads.
struct QuantizeTask {
  int batch;
  TokenRange tokens;
};

struct ScoreRow {
  int token = 0;
  int head = 0;
  int end_key = 0;
  float* scores = nullptr;  // one for each block that starts before `end_key`
};

// Some rows of one request, whose `end_key` never falls, against some of its blocks.
struct ScoreTask {
  const ScoreRow* rows;
  int row_count;
  TokenRange blocks;
  const int* pages;
};

// One token against some keys, each at a page and slot of the cache.
struct TokenTask {
  int token;
  const RowIndex* places;
  int count;
  float* scores;
};

// A delta-rule task starts at a multiple of this many rows: whole panels at any width.
inline constexpr int kDeltaRowStep = 32;

struct DeltaSequence {
  int batch;
  TokenRange tokens;
  SequenceSlots slots;
  std::int64_t first_chunk;  // its first entry in chunk_states, or its first checkpoint
  const int* step_slots;     // null if it saves no steps
};

// Some rows (value channels) of one head's state, over a whole sequence.
struct DeltaTask {
  DeltaSequence sequence;
  int head;
  int key_head;
  int first_row;
  int row_count;
};

// One chunk of a sequence, in one key head and all its value heads.
struct DeltaChunkTask {
  DeltaSequence sequence;
  int chunk;
  int key_head;
  // Its terms of the parameters' gradients: [value head, channel of g]. Each is null if not wanted.
  float* a_log_terms;
  float* dt_bias_terms;
};

struct Kernels {
  const char* instruction_set;

  // `attend` needs this much memory of its own, which must be initialised, to anything.
  std::size_t workspace_bytes;
  void (*attend)(const AttentionProblem& problem, const AttentionTask& task, void* workspace);

  std::size_t backward_workspace_bytes;
  void (*attend_backward)(const BackwardProblem& problem, const BackwardTask& task,
                          void* workspace);
  float (*sink_gradient)(const BackwardProblem& problem, int head);
  void (*store_mask_row)(const MaskGradient& d_mask, RowIndex row, int keys, const float* source);

  // Between a tensor's row and fp32 numbers, which have room for a multiple of kMaxLanes.
  void (*load_row)(const Rows& rows, RowIndex row, int width, float* target);
  void (*store_row)(const Rows& rows, RowIndex row, int width, const float* source);

  // Rows are numbered in [batch, token, head] order.
  void (*merge_rows)(const MergeProblem& problem, const StateStack* stacks, std::size_t stack_count,
                     std::int64_t first_row, std::int64_t end_row);

  void (*pool_tile)(const Rows& rows, int width, const TileTokens& tile, float* mean);
  void (*attend_coarse)(const VideoProblem& problem, const CoarseTask& task);

  // Writes gate * coarse + fine. `fine` has a row for each token, and `coarse` one for all.
  void (*join_branches)(const VideoProblem& problem, const TileTokens& tile, const float* coarse,
                        const float* fine);

  // Writes each head's largest finite |x|.
  void (*find_largest)(const QuantizeProblem& problem, const QuantizeTask& task, float* largest);
  void (*quantize)(const QuantizeProblem& problem, const QuantizeTask& task);

  void (*short_conv)(const ShortConvProblem& problem, const ConvTask& task);
  // The first adds to the task's own `sums`, and the second totals those of a strip's runs.
  void (*short_conv_backward)(const ShortConvBackwardProblem& problem, const ConvTask& task,
                              ConvTerms& sums);
  void (*store_conv_sums)(const ShortConvBackwardProblem& problem, const ConvStrip& strip,
                          const ConvTerms* sums, int runs);

  std::size_t score_workspace_bytes;
  void (*score_blocks)(const SelectProblem& problem, const ScoreTask& task, void* workspace);

  std::size_t token_workspace_bytes;
  void (*score_tokens)(const TokenProblem& problem, const TokenTask& task, void* workspace);

  std::size_t delta_workspace_bytes;
  void (*delta_rule)(const DeltaProblem& problem, const DeltaTask& task, void* workspace);

  // The two steps of core/delta_scans.h.
  std::size_t delta_backward_workspace_bytes;
  void (*delta_scans)(const DeltaBackwardProblem& problem, const DeltaScans& scans,
                      const DeltaTask& task, void* workspace);
  void (*delta_gradients)(const DeltaBackwardProblem& problem, const DeltaScans& scans,
                          const DeltaChunkTask& task, void* workspace);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

// The widest that this processor runs, unless FOVEAL_CPU_ISA names another.
const Kernels& chosen_kernels();

}  // namespace foveal::cpu
