// A preparing warp: loads every fifth chunk into its own slot, and prepares it there.
#pragma once

#include <cstdint>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/barrier.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/preparation.cuh"
#include "kernels/delta/chunked/sm80/storage.cuh"
#include "tile/copy_rows.cuh"
#include "tile/ring.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked::sm80 {

template <class Shared>
class Preparer {
 public:
  FOVEAL_DEVICE Preparer(const DeltaProblem& problem, Shared& shared, const Item& item)
      : problem_(problem),
        shared_(shared),
        item_(item),
        key_head_(problem.key_head(item.head)),
        preparation_(problem, shared, item) {}

  FOVEAL_DEVICE void run(int slot) const {
    tile::RingCursor<kSlots> at{slot, 0};
#pragma unroll 1
    for (int chunk = slot; chunk < item_.chunks(); chunk += kSlots, at.lap_parity ^= 1) {
      const TokenRange tokens = item_.chunk(chunk);
      const TokenNumbers numbers = preparation_.load_numbers(tokens);
      shared_.ring.wait_empty(at);
      load_tiles(shared_.tiles[slot], tokens);
      arch::commit_copies();
      prefetch(tokens, item_.chunk(chunk + kSlots));
      arch::wait_for_copies<0>();
      arch::sync_warp();
      preparation_.prepare(slot, tokens.count, numbers);
      arch::sync_warp();
      if (tile::lane_index() == 0) arch::arrive(shared_.ring.full[slot]);
    }
  }

 private:
  template <class Element>
  [[nodiscard]] FOVEAL_DEVICE const Element* row(const Rows& rows, int token, int head) const {
    return static_cast<const Element*>(rows.data) +
           rows.strides.offset(problem_.batch_of(item_.sequence), token, head);
  }

  template <class Element, int TileRows>
  FOVEAL_DEVICE void load(tile::SharedTile<Element, TileRows, Shared::kKeyDim>& target,
                          int first_row, const Rows& rows, int head, TokenRange tokens) const {
    tile::copy_rows_in_warp<kChunkTokens>(target, first_row, row<Element>(rows, tokens.first, head),
                                          rows.strides.token, tokens.count, problem_.key_dim);
  }

  FOVEAL_DEVICE void load_tiles(typename Shared::Tiles& tiles, TokenRange tokens) const {
    if constexpr (Shared::kPerChannel) {
      if (problem_.g.dtype == DType::float32) {
        load(tiles.wide_gates, 0, problem_.g, item_.head, tokens);
      } else {
        load(tiles.end_keys[0], 0, problem_.g, item_.head, tokens);
      }
      load(tiles.readers, kChunkTokens, problem_.k, key_head_, tokens);
    } else {
      load(tiles.end_keys[0], 0, problem_.k, key_head_, tokens);
    }
    if (item_.has_output) load(tiles.readers, 0, problem_.q, key_head_, tokens);
  }

  // Two lanes take a token, a line of 128 bytes each at a time.
  template <class Element, int Lines = 2>
  FOVEAL_DEVICE void prefetch_rows(const Rows& rows, int head, TokenRange tokens, int begin,
                                   int end) const {
    constexpr int kLineElements = 128 / sizeof(Element);
    const int token = tile::lane_index() / 2;
    const Element* const elements = row<Element>(rows, tokens.first + token, head);
#pragma unroll
    for (int line = 0; line < Lines; line += 2) {
      const int channel = begin + (line + tile::lane_index() % 2) * kLineElements;
      if (token < tokens.count && channel < end) arch::prefetch_global(elements + channel);
    }
  }

  // A slot is idle while it loads, so what it takes next waits in L2. So do this chunk's values.
  FOVEAL_DEVICE void prefetch(TokenRange tokens, TokenRange next) const {
    using Narrow = std::uint16_t;
    const int keys = problem_.key_dim;
    if (!item_.finds_transition) {
      prefetch_rows<Narrow>(problem_.v, item_.head, tokens, item_.first_value,
                            item_.first_value + item_.values);
    }
    if (item_.has_output) prefetch_rows<Narrow>(problem_.q, key_head_, next, 0, keys);
    prefetch_rows<Narrow>(problem_.k, key_head_, next, 0, keys);
    if constexpr (Shared::kPerChannel) {
      if (problem_.g.dtype == DType::float32) {
        prefetch_rows<float, 4>(problem_.g, item_.head, next, 0, keys);
      } else {
        prefetch_rows<Narrow>(problem_.g, item_.head, next, 0, keys);
      }
    }
  }

  const DeltaProblem& problem_;
  Shared& shared_;
  const Item& item_;
  int key_head_;
  Preparation<Shared> preparation_;
};

}  // namespace foveal::gpu::delta::chunked::sm80
