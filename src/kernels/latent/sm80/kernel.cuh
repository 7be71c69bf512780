// Latent attention for tiles of up to 32 rows. params.h says how the work is shared out.
#pragma once

#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/latent_problem.h"
#include "kernels/latent/params.h"
#include "kernels/latent/pieces.cuh"
#include "kernels/latent/rows.cuh"
#include "kernels/latent/sm80/formats.h"
#include "kernels/latent/sm80/loader.cuh"
#include "kernels/latent/sm80/products.cuh"
#include "kernels/latent/sm80/softmax.cuh"
#include "kernels/latent/sm80/storage.cuh"
#include "tile/elements.cuh"

namespace foveal::gpu::latent::sm80 {

template <class Format, int Rows>
FOVEAL_DEVICE void store_piece(const Params& params, Storage<Format, Rows>& shared,
                               const Softmax<Format, Rows>& softmax,
                               const Products<Format, Rows>& products) {
  const LatentProblem& problem = params.problem;
  const Piece& piece = shared.piece;
  const RowState state = softmax.total();
  if (softmax.leads_row()) {
    shared.row_factors[softmax.row()] =
        store_state(params, piece, softmax.row(), state) * power_of_two(-kHeadroom<Format>);
  }
  arch::sync_block();
  if (piece.slot >= 0) {
    return products.store_values(shared, [](void* row, int channel, float low, float high) {
      tile::store_vector<2, float>(static_cast<float*>(row) + channel, {{low, high}});
    });
  }
  const bool is_half = problem.out.dtype == Half::kDType;
  products.store_values(shared, [&](void* row, int channel, float low, float high) {
    static_cast<std::uint32_t*>(row)[channel / 2] =
        is_half ? arch::pack<Half>(low, high) : arch::pack<BFloat16>(low, high);
  });
}

template <class Format, int Rows, class Copies>
FOVEAL_DEVICE void attend_piece(const Params& params, Storage<Format, Rows>& shared,
                                Copies& copies) {
  constexpr int kStages = Storage<Format, Rows>::kStages;
  const LatentProblem& problem = params.problem;
  const Piece& piece = shared.piece;
  const int steps = piece.steps.size();

  look_up(params, shared, 0);
  arch::sync_block();
#pragma unroll 1
  for (int step = 0; step < kStages; ++step)
    copies.start(problem, shared, step, step, step < steps);
  Products<Format, Rows> products;
  products.load_queries(params, piece);
  describe_rows(params, piece, shared.rows);
  fetch_scales(shared, 0);
  if (arch::thread_index() == kThreads - 1 && own_head_set(params) == 0)
    shared.share.announce(params, own_share(params), piece);
  products.prepare_queries(problem, shared);
  arch::sync_block();

  Softmax<Format, Rows> softmax;
#pragma unroll 1
  for (int step = 0, stage = 0; step < steps; ++step, stage = stage + 1 < kStages ? stage + 1 : 0) {
    const int source = piece.source_of(piece.steps.begin + step);
    copies.wait(shared, stage);
    if (arch::thread_index() < tile::kWarpThreads) set_levels(shared, step, stage, source);
    products.score(problem, shared, step, stage, source);
    arch::sync_block();
    softmax.weigh(shared, source, piece.first_key(piece.steps.begin + step));
    arch::sync_block();
    products.add_values(shared, step, stage, source);

    const int next = step + kStages;
    if (next % kLookupSteps == 0 && next < steps) look_up(params, shared, next);
    if (next % kLookupSteps == 1 && next <= steps) fetch_scales(shared, next - 1);
    arch::sync_block();
    copies.start(problem, shared, next, stage, next < steps);
  }
  store_piece(params, shared, softmax, products);
}

template <class Format, int Rows, class Copies>
FOVEAL_KERNEL(kThreads, kNarrowBlocksPerSm)
void latent_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  auto& shared = arch::shared_storage<Storage<Format, Rows>>();
  const int thread = arch::thread_index();
  Copies copies;
  copies.init(shared);
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  if (Format::kFormat == LatentFormat::e4m3 && thread >= kThreads - params.problem.source_count) {
    const float* const scale = params.problem.sources[kThreads - 1 - thread].cache.scale;
    shared.cache_scales[kThreads - 1 - thread] = scale != nullptr ? *scale : 1;
  }
  if (thread == kThreads - 1) clear_entry(params);
  shared.share.find(params, own_share(params));
  while (true) {
    arch::sync_block();
    if (thread == 0) shared.share.next(params, own_share(params), shared.piece);
    arch::sync_block();
    if (shared.piece.request < 0) break;
    attend_piece(params, shared, copies);
  }
  write_padding(params);
}

template <class Format, int Rows, class Copies = ChunkCopies>
void launch_with_rows(const Params& params, void* stream) {
  arch::launch<latent_kernel<Format, Rows, Copies>>(
      {.blocks = params.most_shares * params.head_sets.value(),
       .threads = kThreads,
       .shared_bytes = sizeof(Storage<Format, Rows>),
       .overlap_previous = true},
      stream, params);
}

template <class Format>
void launch_pieces(const Params& params, void* stream) {
  if (params.tile_rows == kRowStep) return launch_with_rows<Format, kRowStep>(params, stream);
  if (params.tile_rows == 2 * kRowStep)
    return launch_with_rows<Format, 2 * kRowStep>(params, stream);
  launch_with_rows<Format, 4 * kRowStep>(params, stream);
}

}  // namespace foveal::gpu::latent::sm80
