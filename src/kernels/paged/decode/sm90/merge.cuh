// Joins the warps' partial rows, and then the blocks', in a fixed order. Row r ends in the block
// whose rank is r modulo the cluster's size.
#pragma once

#include <cstdint>

#include "arch/sm80/barrier.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/cluster.cuh"
#include "core/arithmetic.h"
#include "kernels/paged/decode/sm90/params.h"
#include "kernels/paged/decode/sm90/storage.cuh"
#include "tile/elements.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::decode::sm90 {

inline constexpr int kRowThreads = kWarps * tile::kWarpThreads / kMostRows;

// A thread's part of a row: four channels from every 32.
template <int HeadDim>
class RowShare {
 public:
  // `count` is a power of two, and `stride` is in bytes.
  FOVEAL_DEVICE void join(const PartialRow<HeadDim>* first, int stride, int count) {
    *this = {};
#pragma unroll 1
    for (int done = 0; done < count; done += kPartsAtOnce) {
      const PartialRow<HeadDim>* parts[kPartsAtOnce];
      tile::Statistics statistics[1 + kPartsAtOnce] = {total_};
#pragma unroll
      for (int i = 0; i < kPartsAtOnce; ++i) {
        parts[i] = reinterpret_cast<const PartialRow<HeadDim>*>(
            reinterpret_cast<const char*>(first) + ((done + i) & (count - 1)) * stride);
        const Statistics stored = parts[i]->statistics;
        statistics[1 + i] = {i < count ? stored.reference : -kInfinity, stored.sum};
      }
      total_ = tile::join<tile::LogBase::kE, 1 + kPartsAtOnce>(
          [&](int i) { return statistics[i]; },
          [&](int i, float weight) { i == 0 ? scale(weight) : add(*parts[i - 1], weight); });
    }
  }

  static constexpr int kSentBytes = HeadDim * sizeof(float) + sizeof(Statistics);

  FOVEAL_DEVICE void send(int rank, PartialRow<HeadDim>& target, arch::Barrier& barrier) const {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      arch::Bytes16 bits;
#pragma unroll
      for (int i = 0; i < 4; ++i) bits.words[i] = arch::float_bits(values_[quad][i]);
      arch::send_to_block(rank, target.values + channel(quad), bits, barrier);
    }
    if (channel(0) == 0) {
      arch::send_to_block(rank, &target.statistics,
                          {{arch::float_bits(total_.reference), arch::float_bits(total_.sum)}},
                          barrier);
    }
  }

  // Unless `stores`, it only goes through its instructions.
  template <class T>
  FOVEAL_DEVICE void finish(const Params& params, int token, int head, bool stores) {
    tile::RowResult result{.reference = total_.reference, .sum = total_.sum};
    if (params.sinks.data != nullptr) result.add_sink(params.sinks, head);
    result.normalize();
    scale(result.factor);
    auto* const row =
        static_cast<std::uint16_t*>(params.out.data) + params.out.strides.offset(0, token, head);
    const int channels = stores ? params.head_dim : 0;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const tile::Vector<std::uint32_t, 2> words{
          {arch::pack<T>(values_[quad][0], values_[quad][1]),
           arch::pack<T>(values_[quad][2], values_[quad][3])}};
      if (channel(quad) < channels)
        tile::store_vector(reinterpret_cast<std::uint32_t*>(row + channel(quad)), words);
    }
    if (stores && channel(0) == 0) result.store({.lse = params.lse}, 0, token, head);
  }

 private:
  static constexpr int kQuads = HeadDim / (4 * kRowThreads);
  static constexpr int kPartsAtOnce = 4;

  FOVEAL_DEVICE static int channel(int quad) {
    return 4 * (quad * kRowThreads + arch::thread_index() % kRowThreads);
  }

  FOVEAL_DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) values_[i / 4][i % 4] *= factor;
  }

  FOVEAL_DEVICE void add(const PartialRow<HeadDim>& part, float weight) {
    const float* const own = part.values + channel(0);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto loaded = tile::load_vector<4>(own + 4 * quad * kRowThreads);
#pragma unroll
      for (int i = 0; i < 4; ++i) values_[quad][i] += weight * loaded.elements[i];
    }
  }

  tile::Statistics total_;
  float values_[kQuads][4] = {};
};

// What a block's inbox receives.
template <int HeadDim>
FOVEAL_DEVICE int inbox_bytes(const Params& params, const Role& role) {
  const int parts = (params.group - role.rank + role.cluster_blocks - 1) & -role.cluster_blocks;
  return parts * RowShare<HeadDim>::kSentBytes;
}

// The warps' results are in their slots. The scout joins its own with themselves.
template <class T, int HeadDim>
FOVEAL_DEVICE void merge_rows(const Params& params, const Role& role, Storage<HeadDim>& storage) {
  const bool works = !role.scouts();
  const int row = arch::thread_index() / kRowThreads % kMostRows;
  const int last_rank = role.cluster_blocks - 1;
  if (last_rank > 0) arch::wait_for_cluster();
  if (row >= params.group) return;

  const PartialRow<HeadDim>* parts = storage.slots_of(works ? 0 : kWarps, params.slots)->rows + row;
  int stride = works ? params.slots * sizeof(Slot<HeadDim>) : 0;
  int count = kWarps;
  RowShare<HeadDim> share;
  // A loop, so that both joins are the same instructions.
#pragma unroll 1
  for (int blocks = role.cluster_blocks;; blocks = 1) {
    share.join(parts, stride, count);
    if (blocks == 1 || !works) break;
    PartialRow<HeadDim>* const inbox = storage.inbox + (row & ~last_rank);
    share.send(row & last_rank, inbox[role.rank], storage.inbox_full);
    if ((row & last_rank) != role.rank) return;
    arch::wait(storage.inbox_full, 0);
    parts = inbox;
    stride = sizeof(PartialRow<HeadDim>);
    count = blocks;
  }
  share.template finish<T>(params, role.token, role.kv_head * params.group + row, works);
}

}  // namespace foveal::gpu::paged::decode::sm90
