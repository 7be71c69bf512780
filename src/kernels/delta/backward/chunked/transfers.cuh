// Moves a place's panels between global and shared memory. A thread has the same chunks of a tile
// in both directions, so it can load them anew as soon as it has stored them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/delta/backward/chunked/params.h"
#include "kernels/delta/backward/chunked/place.cuh"
#include "kernels/delta/backward/chunked/storage.cuh"
#include "tile/fragments.cuh"
#include "tile/shared_tile.cuh"

namespace foveal::gpu::delta::backward::chunked {

// Calls `visit(own_row, rows_on, chunk, global_address, present)` for this thread's share.
template <int Rows, int Chunks, class Visit>
FOVEAL_DEVICE void for_each_chunk(const Span span, int first_row, int first_chunk,
                                  const Visit& visit) {
  constexpr int kRowsAtOnce = kThreads / Chunks;
  const auto thread = static_cast<unsigned>(arch::thread_index());
  const auto row = static_cast<int>(thread / Chunks);
  const auto chunk = static_cast<int>(thread % Chunks);
  const int rows_left = first_chunk + chunk < span.chunks ? span.rows - first_row - row : 0;
  char* global = span.data + (std::uint64_t{thread / Chunks + first_row} * span.row_bytes +
                              (thread % Chunks + first_chunk) * tile::kChunkBytes);
#pragma unroll
  for (int done = 0; done < Rows; done += kRowsAtOnce) {
    visit(row, done, chunk, global, done < rows_left);
    global += std::uint64_t{kRowsAtOnce} * span.row_bytes;
  }
}

// Each calls `visit(shared_address, global_address, present)`.
template <class T, int Columns, class Visit>
FOVEAL_DEVICE void for_each_chunk(tile::SharedTile<T, kTokens, Columns>& tile, const Span& span,
                                  int panel, const Visit& visit) {
  constexpr int kChunks = Columns * sizeof(T) / tile::kChunkBytes;
  for_each_chunk<kTokens, kChunks>(
      span, 0, panel * kChunks, [&](int row, int done, int chunk, char* global, bool present) {
        visit(tile.chunk(row, chunk) + done * tile::kPanelChunks, global, present);
      });
}

// One reader's rows of the gradients.
template <class Tile>
struct ReaderRows {
  Tile& tile;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)
  int reader;
};

template <int Columns, class Visit>
FOVEAL_DEVICE void for_each_chunk(ReaderRows<tile::SharedTile<BFloat16, 2 * kTokens, Columns>> rows,
                                  const Span& span, int panel, const Visit& visit) {
  constexpr int kChunks = Columns / 8;
  for_each_chunk<kTokens, kChunks>(
      span, 0, panel * kChunks, [&](int row, int done, int chunk, char* global, bool present) {
        const int skipped = gradient_row(rows.reader, (row + done) / kHalfTokens);
        visit(rows.tile.chunk(row % kHalfTokens, chunk) + skipped * tile::kPanelChunks, global,
              present);
      });
}

template <int Rows, int Columns, class Visit>
FOVEAL_DEVICE void for_each_chunk(Square (&squares)[Rows][Columns], const Span& span, int panel,
                                  const Visit& visit) {
  constexpr int kChunks = Columns * sizeof(Square) / tile::kChunkBytes;
  for_each_chunk<Rows, kChunks>(
      span, panel * Rows, 0, [&](int row, int done, int chunk, char* global, bool present) {
        visit(reinterpret_cast<arch::Bytes16*>(squares[row + done]) + chunk, global, present);
      });
}

// Every thread calls each function. `step` counts the block's places.
template <class Shared>
class Transfers {
 public:
  FOVEAL_DEVICE Transfers(const GradientParams& params, Shared& shared)
      : problem_(params.problem.forward), shared_(shared) {}

  FOVEAL_DEVICE void request_values(int step, int panel) const {
    auto& values = shared_.panels.values;
    request(gradients(kByQuery), step, kOutputGradients, panel);
    request(gradients(kByKey), step, kValueGradients, panel);
    request(values.updates, step, kUpdates, panel);
    request(values.states[0], step, kStates, panel);
    request(values.states[1], step, kStateGradients, panel);
    arch::commit_copies();
  }

  // A barrier must follow. The products want dO in bf16, and the caller wants Z in fp16.
  FOVEAL_DEVICE void await_values(int step, int panel) const {
    arch::wait_for_copies<0>();
    if (problem_.q.dtype != DType::float16) [[likely]]
      return;
    const Span& d_v = shared_.itinerary.span(step, kHalfValueGradients);
    round_to_bfloat16(gradients(kByQuery));
    for_each_chunk(gradients(kByKey), d_v, panel,
                   [](arch::Bytes16* own, char* global, bool present) {
                     arch::Bytes16 elements = arch::load_shared(own);
                     tile::convert<BFloat16, Half>(elements.words);
                     if (present) arch::store_global(global, elements);
                   });
  }

  FOVEAL_DEVICE void request_keys(int step) const {
    request(shared_.panels.keys.inputs[kByQuery], step, kQueryRows);
    request(shared_.panels.keys.inputs[kByKey], step, kKeyRows);
    with_gates([&](auto& gates) { request(gates, step, kGateRows); });
    arch::commit_copies();
  }

  // A barrier must follow.
  FOVEAL_DEVICE void await_keys() const {
    arch::wait_for_copies<0>();
    if (problem_.q.dtype != DType::float16) [[likely]]
      return;
#pragma unroll 1
    for (KeyTile& tile : shared_.panels.keys.inputs) round_to_bfloat16(tile);
  }

  FOVEAL_DEVICE void deliver_keys(int step, Course course) const {
    if (course.finishes()) {
      deliver(shared_.panels.keys.inputs[kByQuery], step, kQueryGradients);
      deliver(shared_.panels.keys.inputs[kByKey], step, kKeyGradients);
    }
    if (!course.revisits) with_gates([&](auto& gates) { deliver(gates, step, kGateGradients); });
  }

  // Brings into L2 what cannot be asked for yet. Eight threads take a row.
  FOVEAL_DEVICE void prefetch(int step) const {
    constexpr int kEnd =
        Shared::kRoomy ? (Shared::kPerChannel ? kGateRows : kKeyRows) : kStateGradients;
    const int row = arch::thread_index() / 8;
#pragma unroll(Shared::kRoomy ? 3 : 1)
    for (int array = 0; array <= kEnd; ++array) {
      const Span span = shared_.itinerary.span(step, array);
      const int chunks = row < span.rows ? span.chunks : 0;
      const char* const first = span.data + std::int64_t{row} * span.row_bytes;
#pragma unroll 1
      for (int chunk = arch::thread_index() % 8 * tile::kPanelChunks; chunk < chunks;
           chunk += 8 * tile::kPanelChunks) {
        arch::prefetch_global(first + chunk * tile::kChunkBytes);
        if constexpr (Shared::kRoomy) break;  // no row of keys is longer
      }
    }
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE auto gradients(Reader reader) const {
    auto& tile = shared_.panels.values.gradients;
    return ReaderRows<std::remove_reference_t<decltype(tile)>>{tile, reader};
  }

  template <class Tile>
  FOVEAL_DEVICE static void round_to_bfloat16(Tile&& tile) {
    for_each_chunk(tile, Span{}, 0, [](arch::Bytes16* own, char* /*global*/, bool /*present*/) {
      arch::Bytes16 elements = arch::load_shared(own);
      tile::convert<Half, BFloat16>(elements.words);
      arch::store_shared(own, elements);
    });
  }

  template <class Body>
  FOVEAL_DEVICE void with_gates(const Body& body) const {
    if constexpr (Shared::kPerChannel) {
      if (problem_.g.dtype == DType::float32) return body(shared_.panels.keys.wide_gates);
      body(shared_.panels.keys.narrow_gates);
    }
  }

  template <class Tile>
  FOVEAL_DEVICE void request(Tile&& tile, int step, Array array, int panel = 0) const {
    for_each_chunk(
        tile, shared_.itinerary.span(step, array), panel,
        [](void* own, char* global, bool present) { arch::copy_async(own, global, present); });
  }

  template <class Tile>
  FOVEAL_DEVICE void deliver(Tile& tile, int step, Array array) const {
    for_each_chunk(tile, shared_.itinerary.span(step, array), 0,
                   [](void* own, char* global, bool present) {
                     const arch::Bytes16 elements = arch::load_shared(own);
                     if (present) arch::store_global(global, elements);
                   });
  }

  const DeltaProblem& problem_;
  Shared& shared_;
};

}  // namespace foveal::gpu::delta::backward::chunked
