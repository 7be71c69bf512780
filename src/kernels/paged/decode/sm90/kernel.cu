// out = softmax(scale * Q K^T) V, for one token over the pages that its list names (see params.h).
//
// A small batch's time is a chain of trips to DRAM, for code as well as data. So four warps each
// find, copy and attend to their own steps, and meet only to merge. A fifth, the scout, runs ahead
// through the same code with no keys and waits for nothing, which fills the instruction caches.
//
//   barrier      arrives                      waits               protects
//   slot_full    a warp's copies              that warp           a slot's K, or its V
//   kResults     the four warps               the four warps      their partial rows
//   cluster's    every warp, at the start     every warp          inbox_full's initialisation
//   inbox_full   every block's partial rows   the rows' threads   the inbox
#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/cluster.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/streaming.cuh"
#include "arch/sm90/tma.cuh"
#include "core/geometry.h"
#include "core/half.h"
#include "kernels/paged/decode/sm90/merge.cuh"
#include "kernels/paged/decode/sm90/params.h"
#include "kernels/paged/decode/sm90/rows.cuh"
#include "kernels/paged/decode/sm90/steps.cuh"
#include "kernels/paged/decode/sm90/storage.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm90 {
namespace {

constexpr int kThreads = (kWarps + 1) * tile::kWarpThreads;
constexpr int kResults = 1;

template <int HeadDim>
FOVEAL_DEVICE void init_barriers(const Params& params, const Role& role,
                                 Storage<HeadDim>& storage) {
  if (arch::elect_one()) {
#pragma unroll
    for (int slot = 0; slot < kMostSlots; ++slot) {
      arch::init_barrier(storage.slot_full[role.warp][slot].k, 1);
      arch::init_barrier(storage.slot_full[role.warp][slot].v, 1);
    }
    if (role.warp == 0) {
      arch::init_barrier(storage.inbox_full, 1);
      arch::arrive_expecting(storage.inbox_full, inbox_bytes<HeadDim>(params, role));
    }
    arch::publish_barriers();
  }
  arch::sync_warp();
  if (role.cluster_blocks > 1) arch::arrive_at_cluster();
}

template <int HeadDim>
FOVEAL_DEVICE void copy_step(const Params& params, const Role& role, int page, Step<HeadDim>& step,
                             StepBarriers& full) {
  if (!arch::elect_one()) return;
  arch::arrive_expecting(full.k, sizeof(step.k));
  arch::arrive_expecting(full.v, sizeof(step.v));
  constexpr int kPanels = StepTile<HeadDim>::kPanels;
#pragma unroll
  for (int i = 0; i < 2 * kPanels; ++i) {
    const int panel = i % kPanels;
    arch::stream_box(
        (i < kPanels ? step.k : step.v).panel_row(panel, 0),
        i < kPanels ? params.k_map : params.v_map,
        {{panel * StepTile<HeadDim>::kPanelColumns, role.warp * kStepKeys, role.kv_head, page, 0}},
        i < kPanels ? full.k : full.v);
  }
}

template <class T, int HeadDim>
FOVEAL_KERNEL(kThreads, kBlocksPerSm)
void single_token_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  auto& storage = arch::shared_storage<Storage<HeadDim>>();
  const Role role(params);
  arch::wait_for_previous_kernel();
  const StepFinder finder(params.lookup, role);
  if (role.scouts() && arch::elect_one()) {
    arch::prefetch_tensor_map(params.k_map);
    arch::prefetch_tensor_map(params.v_map);
  }
  const LoadedQueries<HeadDim> queries(params, role);
  init_barriers(params, role, storage);
  Slot<HeadDim>* const slots = storage.slots_of(role.warp, params.slots);
  StepBarriers* const full = storage.slot_full[role.warp];

  const Steps steps = finder.find();
  std::uint32_t to_copy = steps.lanes;
  const auto fill = [&](int slot) {
    copy_step(params, role, arch::shuffle(steps.page, take_lane(to_copy)), slots[slot].step,
              full[slot]);
  };
#pragma unroll 1
  for (int slot = 0; slot < params.slots && to_copy != 0; ++slot) fill(slot);
  arch::allow_next_kernel();
  finder.audit(steps, params.log);  // while the first keys are on their way

  WarpRows<T, HeadDim> rows(queries, params.slots > 0 ? ~0U : 0);
  // The scout takes one step, in a phase that counts as complete.
  std::uint32_t to_attend = role.scouts() ? 1 : steps.lanes;
  int parity = role.scouts() ? 1 : 0;
#pragma unroll 1
  for (int slot = 0; to_attend != 0;) {
    const int lane = take_lane(to_attend);
    const Span keys{arch::shuffle(steps.keys.begin, lane), arch::shuffle(steps.keys.end, lane)};
    arch::wait(full[slot].k, parity);
    rows.attend(slots[slot].step, keys, params.scale, [&] { arch::wait(full[slot].v, parity); });
    if (to_copy != 0) arch::fence_async_proxy();  // or the next copy could overtake its loads
    arch::sync_warp();
    if (to_copy != 0) fill(slot);
    if (++slot == params.slots) {
      slot = 0;
      parity ^= 1;
    }
  }

  rows.store(slots->rows);
  arch::sync_warp();
  if (!role.scouts()) arch::named_barrier_sync(kResults, kWarps * tile::kWarpThreads);
  merge_rows<T>(params, role, storage);
}

template <class T, int HeadDim>
void launch_instance(const Params& params, int blocks, void* stream) {
  arch::launch_clusters<single_token_kernel<T, HeadDim>>(
      {.blocks = blocks,
       .threads = kThreads,
       .shared_bytes = Storage<HeadDim>::bytes(params.slots),
       .overlap_previous = true},
      1 << params.cluster_shift, stream, params);
}

template <class T>
void launch_type(const Params& params, int blocks, void* stream) {
  if (params.head_dim <= kSmallHead) {
    launch_instance<T, kSmallHead>(params, blocks, stream);
  } else {
    launch_instance<T, kLargeHead>(params, blocks, stream);
  }
}

}  // namespace

void launch_kernel(const Params& params, int blocks, void* stream) {
  if (params.q.dtype == BFloat16::kDType) {
    launch_type<BFloat16>(params, blocks, stream);
  } else {
    launch_type<Half>(params, blocks, stream);
  }
}

}  // namespace foveal::gpu::paged::decode::sm90
