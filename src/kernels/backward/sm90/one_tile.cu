// The backward pass of sequences that fit one tile of queries and one of keys. Their one step is
// all latency, so a block is one warpgroup with no pipeline, and several share an SM.
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/half.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm90/geometry.h"
#include "kernels/backward/sm90/key_rows.cuh"
#include "kernels/backward/sm90/pair_address.cuh"
#include "kernels/backward/sm90/params.h"
#include "kernels/backward/sm90/results.cuh"
#include "kernels/backward/sm90/scores.cuh"
#include "kernels/backward/sm90/step_bias.cuh"
#include "kernels/backward/sm90/steps.cuh"
#include "kernels/masks/bit_range.cuh"
#include "kernels/masks/tile_meetings.h"
#include "tile/products.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm90 {
namespace {

constexpr Span kWholeTile = span_of_tile(0);

template <class T, int HeadDim>
struct OneTileStorage {
  TilePair<T, HeadDim> keys;
  TilePair<T, HeadDim> queries;
  tile::SharedTile<T, kTileTokens, kTileTokens> d_scores;  // [key, query]
  Note note;
  OwnTile own;
  int live_queries;
  arch::Barrier landed;
};

// One warp loads both sides, describes the step, and scrubs what does not count.
template <class Shared>
FOVEAL_DEVICE void prepare(const Params& params, Shared& shared, const Source& place) {
  if (arch::elect_one()) {
    arch::init_barrier(shared.landed, 1);
    arch::publish_barriers();
    arch::arrive_expecting(shared.landed, sizeof(shared.keys) + sizeof(shared.queries));
    load_rows<kTileTokens>(shared.keys, 0, params.key_tiles, place, kWholeTile, shared.landed);
    load_rows<kTileTokens>(shared.queries, 0, params.query_tiles, place, kWholeTile, shared.landed);
  }
  const AttentionProblem& problem = params.problem;
  const TileMeetings& meetings = params.meetings;
  const Meeting meeting = meetings.present()
                              ? *meetings.of_keys(meetings.unit(place.batch, place.head), 0).first
                              : Meeting{Meeting::kWhole};
  const auto [queries, keys] = Sides::of(problem, place.batch);
  const Span piece = piece_of(kWholeTile);
  const TermPair terms = load_terms(params.terms, place, piece, queries.counted);
  std::uint64_t seen = meeting.bits != Meeting::kHidden ? bits_in_tile(keys.counted, 0) : 0;
  if (meeting.bits >= 0) seen &= meetings.bits[meeting.bits].seen_keys;

  Note& note = shared.note;
  const int lane = tile::lane_index();
  note.set_terms(terms);
  if (lane % kPieceLanes == 0) note.pieces[lane / kPieceLanes] = piece;
  if (lane == 0) {
    note.shares[0] = {queries.counted.end, meeting};
    note.flags =
        step_flags(meetings, meeting, seen, keys.band.common_reach(keys.counted), queries.counted);
    note.options = HeadOptions::of(problem, place.batch, place.head);
    shared.own = {{{0, keys.tokens}, kWholeTile}, keys.band, seen, keys.offset};
    shared.live_queries = queries.tokens;
  }

  const int row = 2 * lane;
  const unsigned idle = idle_rows(terms) & bits_between(0, problem.q_tokens - row);
  const auto unseen =
      static_cast<unsigned>(~seen >> row) & 3U & bits_between(0, problem.kv_tokens - row);
  if (!arch::any_lane((idle | unseen) != 0)) return;
  arch::wait(shared.landed, 0);
  Scrubber::zero(shared.keys.scored, unseen);
  Scrubber::zero(shared.queries.scored, idle);
  Scrubber::zero(shared.queries.valued, idle);
  arch::fence_async_proxy();
}

template <class T, int HeadDim>
FOVEAL_KERNEL(tile::kWarpgroupThreads, HeadDim <= 32 ? 4 : 3)
void one_tile_kernel(const FOVEAL_GRID_CONSTANT OneTileParams params) {
  auto& shared = arch::shared_storage<OneTileStorage<T, HeadDim>>();
  const Source place{arch::block_index() / params.heads, 0, arch::block_index() % params.heads};
  const int warp = tile::warp_index();
  arch::wait_for_previous_kernel();
  if (warp == 0) prepare(params, shared, place);
  arch::sync_block();

  const StepView view{shared.note, shared.own, 0};
  const StepBias<T, true> bias(params.meetings, view);
  const PairAddress step(shared.queries);
  arch::wait(shared.landed, 0);
  KeyRows<T, HeadDim, true> keys(shared.keys);
  Products products;
  keys.start_scores(products, step);
  keys.start_d_weights(products, step);
  keys.weigh(products, params, view, bias);
  write_d_scores(shared.d_scores, warp, keys.d_scores());
  arch::fence_async_proxy();
  arch::sync_block();

  const TileAddress d_scores(shared.d_scores);
  const TileAddress k(shared.keys.scored);
  tile::Accumulator<HeadDim> d_q;
  keys.start_sums(step);
#pragma unroll
  for (int piece = 0; piece < kTilePieces; ++piece) {
    arch::wgmma<T, HeadDim, arch::Major::mn, arch::Major::mn>(d_q.values, d_scores.row_step(piece),
                                                              k.row_step(piece), piece > 0);
  }
  arch::wgmma_commit();
  tile::await_product<0>(d_q);
  keys.pin();
  keys.store(params, place, shared.own.rows, true);
  store_gradient<T>(params.gradients.q, params.problem.head_dim, place,
                    {{0, shared.live_queries}, kWholeTile}, true, d_q,
                    params.problem.options.scale);
}

template <class T, int HeadDim>
void launch_instance(const OneTileParams& params, void* stream) {
  arch::launch<one_tile_kernel<T, HeadDim>>({.blocks = params.problem.batch * params.problem.heads,
                                             .threads = tile::kWarpgroupThreads,
                                             .shared_bytes = sizeof(OneTileStorage<T, HeadDim>),
                                             .overlap_previous = true},
                                            stream, params);
}

template <class T>
void launch_type(const OneTileParams& params, void* stream) {
  params.problem.head_dim <= 32 && params.problem.value_dim <= 32
      ? launch_instance<T, 32>(params, stream)
      : launch_instance<T, kMostNarrowHead>(params, stream);
}

}  // namespace

void launch_one_tile(const OneTileParams& params, void* stream) {
  params.problem.q.dtype == DType::bfloat16 ? launch_type<BFloat16>(params, stream)
                                            : launch_type<Half>(params, stream);
}

}  // namespace foveal::gpu::backward::sm90
