// A small warp-specialised kernel, which can be broken on purpose: D = A * B, by tiles along K.
// A producer warp fills a ring of stages, and zeroes one row of each tile of B once it has landed.
// A consumer warpgroup keeps two groups of products in flight.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "arch/sm80/memory.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/tensor_map.h"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "core/half.h"
#include "device.h"
#include "matrices.cuh"

namespace foveal::testing::pipeline {

enum class Fault : std::uint8_t {
  none,
  no_wait_for_a,
  no_wait_for_empty,
  stale_phase,
  early_release,
  no_release,
  no_proxy_fence,
  too_few_bytes,
  too_many_bytes,
  no_wgmma_fence,
  early_read,
  early_write,
  no_last_wait,
};

inline constexpr int kSide = 64;
inline constexpr int kStages = 2;
inline constexpr int kTiles = 7;
inline constexpr int kZeroedRow = 5;

using Tile = BFloat16[kSide][kSide];

struct Storage {
  Tile a[kStages];
  Tile b[kStages];
  arch::Barrier a_landed[kStages];
  arch::Barrier b_landed[kStages];
  arch::Barrier b_ready[kStages];
  arch::Barrier empty[kStages];
};

struct Params {
  arch::TensorMap a;
  arch::TensorMap b;
  float* out;
};

template <Fault F>
FOVEAL_DEVICE void produce(Storage& shared, const Params& params) {
  constexpr int kMiscount = F == Fault::too_many_bytes ? 128 : F == Fault::too_few_bytes ? -128 : 0;
  const int lane = arch::thread_index() % 32;
  for (int tile = 0; tile < kTiles; ++tile) {
    const int stage = tile % kStages;
    const int parity = tile / kStages % 2;
    if (F != Fault::no_wait_for_empty) arch::wait(shared.empty[stage], parity ^ 1);
    if (arch::elect_one()) {
      const arch::BoxOrigin origin{{tile * kSide, 0, 0, 0, 0}};
      arch::arrive_expecting(shared.a_landed[stage], int{sizeof(Tile)} + kMiscount);
      arch::load_box(&shared.a[stage], params.a, origin, shared.a_landed[stage]);
      arch::arrive_expecting(shared.b_landed[stage], sizeof(Tile));
      arch::load_box(&shared.b[stage], params.b, origin, shared.b_landed[stage]);
    }
    arch::wait(shared.b_landed[stage], parity);
    if (lane < 8) arch::store_shared(&shared.b[stage][kZeroedRow][8 * lane], {});
    if (F != Fault::no_proxy_fence) arch::fence_async_proxy();
    arch::arrive(shared.b_ready[stage]);
  }
}

template <Fault F>
FOVEAL_DEVICE void consume(Storage& shared, const Params& params) {
  constexpr std::uint64_t kLayout = std::uint64_t{1} << 62 | std::uint64_t{1024 / 16} << 32;
  float d[kSide / 2] = {};
  pin_all(d);
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    const int stage = tile % kStages;
    const int parity = tile / kStages % 2;
    arch::wait(shared.b_ready[stage], parity);
    if (F != Fault::no_wait_for_a) {
      arch::wait(shared.a_landed[stage], F == Fault::stale_phase ? 0 : parity);
    }
    if (F != Fault::no_wgmma_fence) arch::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kSide; k += 16) {
      arch::wgmma<BFloat16, kSide, arch::Major::k, arch::Major::k>(
          d, kLayout | start_field(&shared.a[stage][0][k]),
          kLayout | start_field(&shared.b[stage][0][k]), true);
    }
    arch::wgmma_commit();
    arch::wgmma_wait<F == Fault::early_release ? 2 : 1>();
    if (F == Fault::early_write) d[3] *= 0.5F;
    if (F != Fault::no_release && tile > 0 && arch::thread_index() == 0) {
      arch::arrive(shared.empty[(tile - 1) % kStages]);
    }
  }
  if (F == Fault::early_read) write_accumulator(d, params.out);
  if (F != Fault::no_last_wait) arch::wgmma_wait<0>();
  pin_all(d);
  if (F != Fault::early_read) write_accumulator(d, params.out);
}

template <Fault F>
FOVEAL_KERNEL(160, 1)
void kernel(const FOVEAL_GRID_CONSTANT Params params) {
  auto& shared = arch::shared_storage<Storage>();
  if (const int stage = arch::thread_index(); stage < kStages) {
    arch::init_barrier(shared.a_landed[stage], 1);
    arch::init_barrier(shared.b_landed[stage], 1);
    arch::init_barrier(shared.b_ready[stage], 32);
    arch::init_barrier(shared.empty[stage], 1);
    arch::publish_barriers();
  }
  arch::sync_block();
  if (arch::shuffle(arch::thread_index() / 128, 0) == 0) {
    consume<F>(shared, params);
  } else {
    produce<F>(shared, params);
  }
}

inline Matrix operand(unsigned seed) { return {kSide, kTiles * kSide, seed}; }

inline std::vector<float> expected() {
  std::vector<float> product = reference_product(operand(1), operand(2));
  for (int row = 0; row < kSide; ++row) product[row * kSide + kZeroedRow] = 0;
  return product;
}

template <Fault F>
std::vector<float> compute() {
  const DeviceArray<std::uint16_t> a(encode<BFloat16>(operand(1)));
  const DeviceArray<std::uint16_t> b(encode<BFloat16>(operand(2)));
  const DeviceArray<float> out(kSide * kSide, std::numeric_limits<float>::infinity());
  const auto map = [](const void* data) {
    constexpr int kBytes = kTiles * sizeof(Tile);
    return arch::make_tensor_map({.data = data,
                                  .extents = {kTiles * kSide, kSide, 1, 1, 1},
                                  .stride_bytes = {kBytes / kSide, kBytes, kBytes, kBytes},
                                  .box = {kSide, kSide, 1, 1, 1}});
  };
  run<kernel<F>>({.threads = 160, .shared_bytes = sizeof(Storage)},
                 Params{.a = map(a.data()), .b = map(b.data()), .out = out.data()});
  return out.read();
}

}  // namespace foveal::testing::pipeline
