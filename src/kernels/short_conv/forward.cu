// The convolution. A thread walks along its run with a chunk of channels. Each input at once joins
// the sums of all the outputs that it reaches, so no earlier input is kept.
#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/short_conv_problem.h"
#include "core/short_conv_runs.h"
#include "kernels/short_conv/chunks.cuh"
#include "kernels/short_conv/params.h"
#include "kernels/short_conv/tuning.h"
#include "kernels/short_conv/window.cuh"
#include "kernels/short_conv/worker.cuh"

namespace foveal::gpu::conv {
namespace {

constexpr int kDepth = kForward.rows_ahead;

template <class T>
struct ForwardStorage {
  Ring<1, kDepth> ring;
  StripTerms<T> terms;
};

// The sums so far of the next few outputs, the soonest first.
template <class T>
struct OpenSums {
  Values<T> of[kConvHistory];

  // A narrow convolution skips its missing weights, here and below: 0 times a NaN would spread it.
  FOVEAL_DEVICE OpenSums(const Worker<T>& worker, int width, const Window& history) {
#pragma unroll
    for (auto& sums : of) {
#pragma unroll
      for (int i = 0; i < kChunkChannels<T>; ++i) sums[i] = worker.terms[kBiasTerm][i];
    }
#pragma unroll
    for (int tap = 0; tap < kConvHistory; ++tap) {
      if (tap < kMaxConvWidth - width) continue;
#pragma unroll
      for (int ahead = 0; ahead + tap < kConvHistory; ++ahead) {
#pragma unroll
        for (int i = 0; i < kChunkChannels<T>; ++i) {
          const float x = element_of<T>(history.rows[1 + ahead + tap], i);
          of[ahead][i] = arch::fma(worker.terms[tap][i], x, of[ahead][i]);
        }
      }
    }
  }

  FOVEAL_DEVICE void advance(const Worker<T>& worker, int width, const Chunk& x) {
#pragma unroll
    for (int ahead = 1; ahead <= kConvHistory; ++ahead) {
      if (ahead >= width) break;
#pragma unroll
      for (int i = 0; i < kChunkChannels<T>; ++i) {
        of[ahead - 1][i] = arch::fma(
            worker.terms[kConvHistory - ahead][i], element_of<T>(x, i),
            ahead < kConvHistory ? of[ahead % kConvHistory][i] : worker.terms[kBiasTerm][i]);
      }
    }
  }
};

template <class T>
FOVEAL_DEVICE void convolve(const ForwardParams& params, const Worker<T>& worker,
                            Ring<1, kDepth>& ring, const ConvPiece& piece) {
  const ShortConvProblem& problem = params.problem;
  const int first_row = piece.tokens.first + piece.begin;
  RowStream<T, 1, kDepth> stream(
      ring,
      {{address_in<T>(problem.x, piece.entry, first_row, worker.channel), problem.x.row_stride}},
      piece.end - piece.begin);

  // The final state does not wait for the walk, which another warp may finish.
  const int length = piece.tokens.count;
  const bool saves = problem.final_state.present() && piece.slot >= 0;
  const Window last =
      load_tokens<T>(problem.x, piece, length, saves ? problem.state_columns : 0, worker.channel);
  Window window = load_history<T>(problem, params.orders.initial, piece, worker.channel);
  if (prefetches(piece)) {
    prefetch_next_tokens<T>(problem, problem.x, piece, worker.channel);
    const int slot = problem.initial_state.present() ? slot_of(problem, piece.sequence + 1) : -1;
    if (slot >= 0) {
      State<T>(problem, problem.initial_state, params.orders.initial, slot, worker.channel)
          .prefetch();
    }
  }
  OpenSums<T> open(worker, problem.width, window);
  if (saves) {
#pragma unroll
    for (int age = kMaxConvWidth; age > 0; --age) {
      if (age <= length) window.push(last.rows[kMaxConvWidth - age]);
    }
    State<T>(problem, problem.final_state, params.orders.final, piece.slot, worker.channel)
        .store(window);
  }

  T* out = address_in<T>(problem.out, piece.entry, first_row, worker.channel);
#pragma unroll 1
  for (int token = piece.begin; token < piece.end; ++token, out += problem.out.row_stride) {
    Chunk x[1];
    stream.take(x);
    Values<T> sums;
#pragma unroll
    for (int i = 0; i < kChunkChannels<T>; ++i) {
      sums[i] = arch::fma(worker.terms[kConvHistory][i], element_of<T>(x[0], i), open.of[0][i]);
    }
    open.advance(worker, problem.width, x[0]);
    if (problem.silu) {
#pragma unroll
      for (float& sum : sums) sum *= sigmoid(sum);
    }
    arch::store_global(out, rounded<T>(sums));
  }
}

template <class T>
FOVEAL_KERNEL(kThreads, kForward.blocks_per_sm)
void short_conv_kernel(const FOVEAL_GRID_CONSTANT ForwardParams params) {
  auto& storage = arch::shared_storage<ForwardStorage<T>>();
  const ShortConvProblem& problem = params.problem;
  arch::wait_for_previous_kernel();
  if (audits(problem, params.grid)) return;
  const Worker<T> worker(problem, params.grid, storage.terms);
  worker.walk(problem, problem.out,
              [&](const ConvPiece& piece) { convolve(params, worker, storage.ring, piece); });
}

}  // namespace

void launch_forward(const ForwardParams& params, void* stream) {
  with_element_type(params.problem.x.dtype, [&]<class T>(T /*type*/) {
    arch::launch<short_conv_kernel<T>>({.blocks = params.grid.blocks(),
                                        .threads = kThreads,
                                        .shared_bytes = sizeof(ForwardStorage<T>),
                                        .overlap_previous = true},
                                       stream, params);
  });
}

}  // namespace foveal::gpu::conv
