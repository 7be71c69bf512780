// The convolution's gradients. With z for the sum that the activation gets, and weights w:
//
//   d_z[t] = d_out[t] * activation'(z[t])      d_w[j] = sum of d_z[t] * x[t - 3 + j]
//   d_x[t] = sum of w[j] * d_z[t + 3 - j]      d_bias = sum of d_z[t]
//
// A thread walks along its run and works z out again. Each block leaves its sums of d_w and d_bias
// in scratch memory, and a second kernel adds those up in a fixed order.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/short_conv_problem.h"
#include "core/short_conv_runs.h"
#include "kernels/short_conv/chunks.cuh"
#include "kernels/short_conv/params.h"
#include "kernels/short_conv/tuning.h"
#include "kernels/short_conv/window.cuh"
#include "kernels/short_conv/worker.cuh"
#include "tile/elements.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::conv {
namespace {

constexpr int kDepth = kBackward.rows_ahead;

template <class T>
struct BackwardStorage {
  union {
    Ring<2, kDepth> ring;
    StripTerms<T> warp_sums[kWarps];
  };
  StripTerms<T> terms;
};

// A thread's registers along one piece.
template <class T>
struct Walk {
  static constexpr int kChannels = kChunkChannels<T>;

  Values<T> history[kConvHistory];    // x, the oldest first
  Values<T> open[kConvHistory] = {};  // what d_x has so far for the same tokens

  // A state's columns that no weight meets may hold anything.
  FOVEAL_DEVICE Walk(const Window& window, int width) {
#pragma unroll
    for (int tap = 0; tap < kConvHistory; ++tap) {
      const Chunk x = tap >= kMaxConvWidth - width ? window.rows[tap + 1] : Chunk{};
#pragma unroll
      for (int i = 0; i < kChannels; ++i) history[tap][i] = element_of<T>(x, i);
    }
  }

  // Finds a token's d_z. Unless it is `owned`, the next piece adds it to the sums.
  FOVEAL_DEVICE void differentiate(const Worker<T>& worker, bool silu, const Chunk& x,
                                   const Chunk& d_out, bool owned, Values<T>& d_z,
                                   Values<T> (&sums)[kConvTerms]) {
    const auto input = [&](int tap, int i) {
      return tap < kConvHistory ? history[tap % kConvHistory][i] : element_of<T>(x, i);
    };
#pragma unroll
    for (int i = 0; i < kChannels; ++i) d_z[i] = element_of<T>(d_out, i);
    if (silu) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        float z = worker.terms[kBiasTerm][i];
#pragma unroll
        for (int tap = 0; tap < kMaxConvWidth; ++tap) {
          z = arch::fma(worker.terms[tap][i], input(tap, i), z);
        }
        const float gate = sigmoid(z);
        d_z[i] *= arch::fma(arch::fma(-z, gate, z), gate, gate);
      }
    }
    if (owned) {
#pragma unroll
      for (int i = 0; i < kChannels; ++i) {
        sums[kBiasTerm][i] += d_z[i];
#pragma unroll
        for (int tap = 0; tap < kMaxConvWidth; ++tap) {
          sums[tap][i] = arch::fma(d_z[i], input(tap, i), sums[tap][i]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
#pragma unroll
      for (int tap = 0; tap < kConvHistory; ++tap) history[tap][i] = input(tap + 1, i);
    }
  }

  // Spreads d_z over the inputs. The one that is kConvHistory tokens back is then complete.
  FOVEAL_DEVICE void spread(const Worker<T>& worker, const Values<T>& d_z, Values<T>& d_x) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      d_x[i] = arch::fma(worker.terms[0][i], d_z[i], open[0][i]);
#pragma unroll
      for (int tap = 1; tap < kConvHistory; ++tap) {
        open[tap - 1][i] = arch::fma(worker.terms[tap][i], d_z[i], open[tap][i]);
      }
      open[kConvHistory - 1][i] = worker.terms[kConvHistory][i] * d_z[i];
    }
  }
};

// The initial state's columns count as the tokens before 0.
template <class T>
FOVEAL_DEVICE void differentiate(const BackwardParams& params, const Worker<T>& worker,
                                 Ring<2, kDepth>& ring, const ConvPiece& piece,
                                 Values<T> (&sums)[kConvTerms]) {
  const ShortConvBackwardProblem& problem = params.problem;
  const ShortConvProblem& conv = problem.conv;
  const auto first_of = [&](const ChannelRows& rows) {
    return address_in<T>(rows, piece.entry, piece.tokens.first + piece.begin, worker.channel);
  };
  const auto state_of = [&](const ChannelRows& states, StateOrder order) {
    return State<T>(conv, states, order, piece.sequence, worker.channel);
  };
  const int length = piece.tokens.count;
  const int end = piece.end + kConvHistory;
  RowStream<T, 2, kDepth> stream(
      ring,
      {{first_of(conv.x), conv.x.row_stride}, {first_of(problem.d_out), problem.d_out.row_stride}},
      std::min(end, length) - piece.begin);
  Walk<T> walk(load_history<T>(conv, params.order, piece, worker.channel), conv.width);
  if (prefetches(piece)) {
    prefetch_next_tokens<T>(conv, conv.x, piece, worker.channel);
    prefetch_next_tokens<T>(conv, problem.d_out, piece, worker.channel);
  }

  const int first_kept = length - (problem.d_final_state.present() ? conv.state_columns : 0);
  const int first_written =
      piece.leads && problem.d_initial_state.present() ? -conv.state_columns : piece.begin;
  T* next_d_x = first_of(problem.d_x);
  const auto take = [&](bool silu, bool owned, Values<T>& d_z) {
    Chunk chunks[2];
    stream.take(chunks);
    walk.differentiate(worker, silu, chunks[0], chunks[1], owned, d_z, sums);
  };
  const auto store_d_x = [&](const Values<T>& d_x) {
    arch::store_global(next_d_x, rounded<T>(d_x));
    next_d_x += problem.d_x.row_stride;
  };

  const int plain_end = conv.silu ? std::min(piece.end, first_kept + kConvHistory) : 0;
#pragma unroll 1
  for (int token = std::min(piece.begin, first_written + kConvHistory); token < end; ++token) {
    // Away from the piece's ends there is no branch, and after a whole turn of the history each
    // number is back in its register. That saves a third of the instructions.
#pragma unroll 1
    for (; token >= piece.begin + kConvHistory && token + kConvHistory <= plain_end;
         token += kConvHistory) {
#pragma unroll
      for (int turn = 0; turn < kConvHistory; ++turn) {
        Values<T> d_z;
        Values<T> d_x;
        take(true, true, d_z);
        walk.spread(worker, d_z, d_x);
        store_d_x(d_x);
      }
    }

    Values<T> d_z = {};
    Values<T> d_x;
    if (token >= 0 && token < length) take(conv.silu, token < piece.end, d_z);
    walk.spread(worker, d_z, d_x);
    const int done = token - kConvHistory;
    if (done < first_written) continue;
    if (done >= first_kept) [[unlikely]] {
      const Chunk d_kept = state_of(problem.d_final_state, params.gradient_orders.final)
                               .load_column(done - first_kept);
#pragma unroll
      for (int i = 0; i < kChunkChannels<T>; ++i) d_x[i] += element_of<T>(d_kept, i);
    }
    if (done >= 0) {
      store_d_x(d_x);
    } else {
      state_of(problem.d_initial_state, params.gradient_orders.initial)
          .store_column(done - first_written, rounded<T>(d_x));
    }
  }
}

template <class T>
FOVEAL_DEVICE void store_block_sums(const BackwardParams& params, const Worker<T>& worker,
                                    const Values<T> (&sums)[kConvTerms],
                                    StripTerms<T> (&warp_sums)[kWarps]) {
  constexpr int kChannels = kChunkChannels<T>;
  arch::sync_block();  // the ring is free
  StripTerms<T>& own = warp_sums[tile::warp_index()];
#pragma unroll
  for (int term = 0; term < kConvTerms; ++term) {
    tile::store_as(own.of[term], DType::float32, tile::lane_index() * kChannels, sums[term]);
  }
  arch::sync_block();
  float* const target = params.sums +
                        std::int64_t{worker.group} * kConvTerms * params.padded_channels +
                        worker.strip * kStripChannels<T>;
  for (int place = arch::thread_index(); place < kConvTerms * kStripChannels<T>;
       place += kThreads) {
    const int term = place / kStripChannels<T>;
    const int channel = place % kStripChannels<T>;
    float total = 0;
#pragma unroll
    for (const StripTerms<T>& part : warp_sums) total += part.of[term][channel];
    target[std::int64_t{term} * params.padded_channels + channel] = total;
  }
}

template <class T>
FOVEAL_KERNEL(kThreads, kBackward.blocks_per_sm)
void short_conv_backward_kernel(const FOVEAL_GRID_CONSTANT BackwardParams params) {
  auto& storage = arch::shared_storage<BackwardStorage<T>>();
  const ShortConvProblem& conv = params.problem.conv;
  arch::wait_for_previous_kernel();
  if (audits(conv, params.grid)) return;
  const Worker<T> worker(conv, params.grid, storage.terms);
  Values<T> sums[kConvTerms] = {};
  worker.walk(conv, params.problem.d_x, [&](const ConvPiece& piece) {
    differentiate(params, worker, storage.ring, piece, sums);
  });
  arch::allow_next_kernel();
  store_block_sums(params, worker, sums, storage.warp_sums);
}

// A block has one term of 32 channels, and its warps share the groups.
constexpr int kTotalWarps = 8;
constexpr int kTotalThreads = kTotalWarps * tile::kWarpThreads;

struct TotalStorage {
  float of_warp[kTotalWarps][tile::kWarpThreads];
};

FOVEAL_KERNEL(kTotalThreads, 1)
void short_conv_totals_kernel(const FOVEAL_GRID_CONSTANT BackwardParams params) {
  auto& storage = arch::shared_storage<TotalStorage>();
  const ShortConvBackwardProblem& problem = params.problem;
  const int term = arch::block_index() % kConvTerms;
  const int lane = tile::lane_index();
  const int warp = tile::warp_index();
  const int channel = arch::block_index() / kConvTerms * tile::kWarpThreads + lane;
  arch::wait_for_previous_kernel();
  float total = 0;
#pragma unroll 8
  for (int group = warp; group < params.grid.groups; group += kTotalWarps) {
    total +=
        params.sums[(std::int64_t{group} * kConvTerms + term) * params.padded_channels + channel];
  }
  storage.of_warp[warp][lane] = total;
  arch::sync_block();

  const ChannelRows& target = term == kBiasTerm ? problem.d_bias : problem.d_weight;
  const int column = term == kBiasTerm ? 0 : term - kMaxConvWidth + problem.conv.width;
  if (warp != 0 || !target.present() || column < 0 || channel >= problem.conv.channels) return;
#pragma unroll
  for (int other = 1; other < kTotalWarps; ++other) total += storage.of_warp[other][lane];
  tile::store_as<1>(target.data, target.dtype, target.offset(0, column, channel), {total});
}

}  // namespace

void launch_backward(const BackwardParams& params, void* stream) {
  const ShortConvProblem& conv = params.problem.conv;
  with_element_type(conv.x.dtype, [&]<class T>(T /*type*/) {
    arch::launch<short_conv_backward_kernel<T>>({.blocks = params.grid.blocks(),
                                                 .threads = kThreads,
                                                 .shared_bytes = sizeof(BackwardStorage<T>),
                                                 .overlap_previous = true},
                                                stream, params);
  });
  arch::launch<short_conv_totals_kernel>(
      {.blocks = ceil_div(conv.channels, tile::kWarpThreads) * kConvTerms,
       .threads = kTotalThreads,
       .shared_bytes = sizeof(TotalStorage),
       .overlap_previous = true},
      stream, params);
}

}  // namespace foveal::gpu::conv
