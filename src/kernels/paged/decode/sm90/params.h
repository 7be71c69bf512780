// A cluster takes one token and one KV head. Its blocks take turns at the entries of the list, and
// each warp of a block has a quarter of the entry's page, which is a step.
#pragma once

#include <cstdint>

#include "arch/sm90/tensor_map.h"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/common/audit/log.h"
#include "tile/logit_scale.h"

namespace foveal::gpu::paged::decode::sm90 {

inline constexpr int kWarps = 4;
inline constexpr int kBlocksPerSm = 2;  // if each warp has one slot
inline constexpr int kStepKeys = kListBlockKeys / kWarps;
inline constexpr int kMostEntries = 32;  // a lane for each
inline constexpr int kMostRows = 16;
inline constexpr int kSmallHead = 64;
inline constexpr int kLargeHead = 128;
inline constexpr int kMostSlots = 2;  // of a warp; each holds a step

// What leads to the first copy is together, and narrow: it comes from DRAM, and so does the code
// that reads it.
struct Lookup {
  const std::int32_t* lengths;
  const std::int32_t* lists;
  const std::int32_t* table;
  unsigned length_stride;
  unsigned list_token_stride;
  unsigned list_head_stride;
  unsigned entry_stride;
  unsigned table_stride;
  unsigned column_stride;
  int entries;
  int columns;
  int pages;
  int window_left;
  bool stops_at_live_count;
};

struct Params {
  Lookup lookup;
  int cluster_shift;  // a cluster has 2^this blocks
  int slots;
  Divisor kv_heads;
  int group;
  int head_dim;
  tile::LogitScale scale;
  Rows q;
  Rows out;
  RowScalars lse;
  FloatVector sinks;
  audit::Log log;
  // Their axes are [channel, slot, head, page]. A box is 64 channels of a step.
  arch::TensorMap k_map;
  arch::TensorMap v_map;
};

void launch_kernel(const Params& params, int blocks, void* stream);

}  // namespace foveal::gpu::paged::decode::sm90
