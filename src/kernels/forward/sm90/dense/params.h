// What the host hands to the dense kernel.
#pragma once

#include <cstdint>

#include "arch/runtime.h"
#include "arch/sm90/tensor_map.h"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "kernels/common/audit/sequences.h"
#include "kernels/common/fp8/sm90/transpose.h"
#include "kernels/forward/sm90/dense/pages.h"
#include "kernels/plan/work.h"
#include "tile/key_bits.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::dense {

// Uneven items run longest first for this many last rounds of the grid; see scheduler.cuh.
inline constexpr int kTailWaves = 3;

// How a call is cut into work items. A warpgroup's row r is token r / packed_heads and head
// r % packed_heads, so query heads that share a KV head also share its tiles.
struct Plan {
  int config_idx = 0;
  int packed_heads = 1;
  int warpgroup_tokens = 0;
  int block_tokens = 0;
  int splits = 1;        // parts of the key range, merged by a second kernel
  int blocks = 1;        // in the grid
  int most_items = 0;    // with offsets that rise; those that fall must not make the kernel run on
  bool uneven = false;   // items differ in cost, so their order matters
  bool dynamic = false;  // blocks draw items from a counter, instead of being dealt them
  double time = 0;       // see workload.h
};

// How many of `units`, each of `query_tiles` items, go in the interleaved tail.
constexpr int count_tail_units(const Plan& plan, int units, int query_tiles) {
  return plan::tail_units(plan.uneven, kTailWaves * plan.blocks, units, query_tiles);
}

struct Params {
  arch::TensorMap q_map;  // [channel, head, token, batch]
  arch::TensorMap k_map;  // see key_map.h
  arch::TensorMap v_map;  // unless V is FP8
  // For a staged output; see clipping_map.h.
  arch::TensorMap out_map;

  AttentionProblem problem;  // its outputs are partial states if a merge follows
  Plan plan;
  Divisor group_heads;  // heads / kv_heads
  Divisor head_groups;  // heads / packed_heads
  Divisor splits;
  // See scheduler.cuh. These two are for a batch that is not packed.
  Divisor query_tiles;
  Divisor tail_units;
  int first_query_tile = 0;   // of the band that this launch covers; see block_digest.h
  bool ragged_batch = false;  // whether any lengths or offsets are on the device
  tile::LogitScale scale{};
  bool staged_output = false;
  bool exact_maximum = false;
  bool lazy_references = false;  // see lazy_softmax.cuh
  bool has_row_outputs = false;  // the LSE or the statistics
  tile::MaskSummary mask_summary{};
  TransposedValues values{};               // FP8's V
  std::uint32_t* tickets_drawn = nullptr;  // null if items are dealt out in rotation
  int packed_sequences = 0;                // with those for rows of no sequence, unless paged
  Pages pages{};
  audit::Sequences audited{};
  audit::Log pattern_log{};
};

// Defined in launch_instance.cuh, and compiled once for each entry of kConfigs.
template <int ConfigIdx>
void launch_instance(const Params& params, void* stream);

}  // namespace foveal::gpu::dense
