#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/memory.cuh"
#include "core/half.h"
#include "kernels/backward/sm80/item.cuh"
#include "kernels/backward/sm80/params.h"
#include "kernels/backward/sm80/steps.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {

inline constexpr int kStages = 2;

// Both head sizes are padded with zeros to Width.
template <class Element, int Width, Pass ThePass>
struct Config {
  using T = Element;
  static constexpr int kWidth = Width;
  static constexpr bool kOwnsKeys = ThePass != Pass::kQueries;
  static constexpr bool kFindsScored = ThePass != Pass::kValues;
  static constexpr bool kFindsValued = ThePass == Pass::kKeysAndValues || ThePass == Pass::kValues;

  // Whether a sweep can fail: on a large LSE, or on a dS that is too large for fp16.
  static constexpr bool kMayOverflow = kFindsScored && std::is_same_v<T, Half>;
  static constexpr bool kMayFail = kMayOverflow || !kOwnsKeys;

  // Registers hold the results and both owned operands, or at this width only one.
  static constexpr bool kParksValued = kFindsScored && Width > 128;
  // How many of a plain step's rows the remaining registers take at once.
  static constexpr int kPlainRows = Width == 128 && kFindsValued ? 16 : kStepRows;
  static constexpr int kBlocksPerSm = Width == 64 ? 3 : 2;
};

template <class C>
struct Stage {
  using Tile = tile::SharedTile<typename C::T, kStepRows, C::kWidth>;
  Tile scored;
  Tile valued;
};

template <class C>
struct Storage {
  Stage<C> stages[kStages];
  // Each thread's own part of an operand.
  arch::Bytes16 parked[C::kParksValued ? C::kWidth / 16 : 1][C::kParksValued ? kThreads : 1];
  PaddedTerm terms[kStages][C::kOwnsKeys ? kStepRows : 1];
  StepList list;
  // Read from here, these take no registers in the loop.
  Item item;
  bool votes[kThreads / tile::kWarpThreads];
  const typename C::T* scored_rows;  // the sequence's first streamed ones
  const typename C::T* valued_rows;
};

}  // namespace foveal::gpu::backward::sm80
