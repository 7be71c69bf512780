// FP8 products need V with its keys adjacent, so a pre-pass rewrites it in scratch memory.
//
// A group is 16 consecutive keys of one sequence and KV head, counted from the sequence's first key
// and stored as [padded_value_dim][16] bytes. Byte 4 t + i of a channel's 16 is the group's key
// {2 t, 2 t + 1, 8 + 2 t, 9 + 2 t}[i]. Those are the columns of an accumulator that one thread
// holds, so the weights, packed in order, are operand A.
//
// Every byte is written. Channels past value_dim, keys past a sequence's count or outside every
// window, the padding of key blocks, and keys that `seen` leaves out are zero, and V is not read
// there.
#pragma once

#include <cstdint>

#include "core/attention_problem.h"
#include "core/tile_slots.h"
#include "foveal/context.h"
#include "kernels/masks/seen_keys.h"

namespace foveal::gpu {

inline constexpr int kGroupKeys = 16;

struct TransposedValues {
  const std::uint8_t* data = nullptr;
  std::int64_t batch_stride = 0;  // in groups
  std::int64_t head_stride = 0;
  int margin_groups = 0;  // of zeros, at `data`

  // Counted from `data`. The sequence's other groups follow it.
  [[nodiscard]] constexpr std::int64_t first_group(const AttentionProblem& problem,
                                                   int sequence_idx, const Sequence& sequence,
                                                   int kv_head) const {
    return margin_groups + kv_head * head_stride +
           (problem.cu_seqlens_k.present()
                ? first_packed_slot(sequence_idx, sequence.keys.first, int{kGroupKeys})
                : sequence.kv_batch * batch_stride);
  }
};

// Queues the pre-pass, which also zeroes `counter` unless that is null. The next kernel may be
// launched with `overlap_previous`. `problem.v` is aligned to 16 bytes (see `mappable`), and both
// head sizes are multiples of 16.
TransposedValues transpose_values(const AttentionProblem& problem, int padded_value_dim,
                                  int margin_groups, const Context& context,
                                  std::uint32_t* counter = nullptr, const SeenKeys& seen = {});

}  // namespace foveal::gpu
