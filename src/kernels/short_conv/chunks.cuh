// A thread's chunks of rows: their elements, and a ring through which they arrive early.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "core/short_conv_problem.h"
#include "foveal/tensor.h"
#include "kernels/short_conv/params.h"
#include "tile/fragments.cuh"

namespace foveal::gpu::conv {

using Chunk = arch::Bytes16;

template <class T>
inline constexpr int kChunkChannels = kChunkBytes / sizeof(T);

template <class T>
using Values = float[kChunkChannels<T>];

// Calls `function(T{})`.
template <class Function>
void with_element_type(DType dtype, const Function& function) {
  if (dtype == DType::float32) return function(float{});
  if (dtype == DType::float16) return function(Half{});
  function(BFloat16{});
}

template <class T>
FOVEAL_DEVICE float element_of(const Chunk& chunk, int index) {
  if constexpr (std::is_same_v<T, float>) {
    return arch::float_from_bits(chunk.words[index]);
  } else {
    return tile::unpack<T>(chunk.words[index / 2], index % 2);
  }
}

template <class T>
FOVEAL_DEVICE Chunk rounded(const Values<T>& values) {
  Chunk chunk;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    if constexpr (std::is_same_v<T, float>) {
      chunk.words[word] = arch::float_bits(values[word]);
    } else {
      chunk.words[word] = arch::pack<T>(values[2 * word], values[2 * word + 1]);
    }
  }
  return chunk;
}

template <class T>
FOVEAL_DEVICE T* address_in(const ChannelRows& rows, int entry, int row, int channel) {
  return static_cast<T*>(rows.data) + rows.offset(entry, row, channel);
}

FOVEAL_DEVICE Chunk load_chunk(const void* address) { return *static_cast<const Chunk*>(address); }

FOVEAL_DEVICE float sigmoid(float x) { return arch::reciprocal(1 + arch::exp2(x * -kLog2E)); }

template <int Inputs, int Depth>
struct Ring {
  static_assert(Depth > 1 && (Depth & (Depth - 1)) == 0);

  Chunk slots[Depth][Inputs][kThreads];
};

// Reads consecutive rows of some inputs. Each thread copies to slots of its own, so there is no
// barrier. Loads into registers would cost as many registers, and wait for each other.
template <class T, int Inputs, int Depth>
class RowStream {
 public:
  struct Source {
    const T* first;
    std::int64_t row_stride;
  };

  // All `count` rows must be taken before the ring is used again.
  FOVEAL_DEVICE RowStream(Ring<Inputs, Depth>& ring, const Source (&sources)[Inputs], int count)
      : own_slots_(&ring.slots[0][0][arch::thread_index()]), count_(count) {
#pragma unroll
    for (int input = 0; input < Inputs; ++input) sources_[input] = sources[input];
#pragma unroll
    for (int row = 0; row < Depth - 1; ++row) fetch(row);
  }

  FOVEAL_DEVICE void take(Chunk (&chunks)[Inputs]) {
    fetch(taken_ + Depth - 1);
    arch::wait_for_copies<Depth - 1>();
#pragma unroll
    for (int input = 0; input < Inputs; ++input) {
      chunks[input] = arch::load_shared(slot(taken_, input));
    }
    ++taken_;
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE Chunk* slot(int row, int input) const {
    return own_slots_ + ((row & (Depth - 1)) * Inputs + input) * kThreads;
  }

  FOVEAL_DEVICE void fetch(int row) {
    if (row < count_) {
#pragma unroll
      for (int input = 0; input < Inputs; ++input) {
        arch::copy_async(slot(row, input), sources_[input].first);
        sources_[input].first += sources_[input].row_stride;
      }
    }
    arch::commit_copies();
  }

  Chunk* own_slots_;
  Source sources_[Inputs];
  int count_;
  int taken_ = 0;
};

}  // namespace foveal::gpu::conv
