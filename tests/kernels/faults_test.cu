// Kernels that are broken on purpose. Each must fail, with a message that names its fault.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm90/barrier.cuh"
#include "arch/sm90/memory.cuh"
#include "arch/sm90/thread.cuh"
#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "device.h"
#include "emulator_harness.h"
#include "kernels/common/sm90/clipping_map.h"
#include "matrices.cuh"
#include "pipeline.cuh"

namespace foveal::testing {
namespace {

using arch::Major;
using pipeline::Fault;
using ::testing::AssertionResult;

template <Fault F>
AssertionResult pipeline_fails(const std::string& text, const std::string& order = "late") {
  const Setting setting("ORDER", order);
  return fails_with(pipeline::compute<F>, text);
}

TEST(BrokenPipeline, MissingWaitForACopy) {
  EXPECT_TRUE(pipeline_fails<Fault::no_wait_for_a>("while a copy to it is in flight"));
}

TEST(BrokenPipeline, MissingWaitForAnEmptyStage) {
  EXPECT_TRUE(pipeline_fails<Fault::no_wait_for_empty>("is reading it"));
}

TEST(BrokenPipeline, WrongPhase) {
  EXPECT_TRUE(pipeline_fails<Fault::stale_phase>("while a copy to it is in flight"));
  EXPECT_TRUE(pipeline_fails<Fault::stale_phase>("deadlock", "early"));
}

TEST(BrokenPipeline, EarlyRelease) {
  for (const char* order : {"early", "late"}) {
    EXPECT_TRUE(pipeline_fails<Fault::early_release>("is reading it", order));
  }
}

TEST(BrokenPipeline, MissingProxyFence) {
  for (const char* order : {"early", "late", "random"}) {
    EXPECT_TRUE(pipeline_fails<Fault::no_proxy_fence>("no fence_async_proxy", order));
  }
}

TEST(BrokenPipeline, DeadlockNamesEachWarpsBarrier) {
  EXPECT_TRUE(pipeline_fails<Fault::no_release>(
      "deadlock\n"
      "  block 0, warps 0 to 3: waiting for phase 1 of the barrier at shared offset 32800, which "
      "lacks 32 of 32 arrivals and 0 bytes\n"
      "  block 0, warp 4: waiting for phase 0 of the barrier at shared offset 32816, which lacks 1 "
      "of 1 arrivals and 0 bytes"));
}

TEST(BrokenPipeline, WrongByteCount) {
  EXPECT_TRUE(pipeline_fails<Fault::too_many_bytes>("lacks 0 of 1 arrivals and 128 bytes"));
  EXPECT_TRUE(pipeline_fails<Fault::too_few_bytes>("lacks 0 of 1 arrivals and -128 bytes"));
}

TEST(BrokenPipeline, AccumulatorUsedTooSoon) {
  EXPECT_TRUE(pipeline_fails<Fault::no_wgmma_fence>("no wgmma_fence"));
  EXPECT_TRUE(pipeline_fails<Fault::early_write>("wrote an accumulator"));
  EXPECT_TRUE(pipeline_fails<Fault::no_last_wait>("exits while a wgmma is in flight"));
  EXPECT_TRUE(std::ranges::all_of(pipeline::compute<Fault::early_read>(),
                                  [](float value) { return std::isnan(value); }));
}

struct Storage {
  arch::Bytes16 tile[512];
  arch::Barrier barrier;
};

using Body = void (*)(Storage&);

FOVEAL_KERNEL(384, 1) void call(Body body) { body(arch::shared_storage<Storage>()); }

// Runs `body` as the kernel of one block.
AssertionResult kernel_fails(const std::string& text, int threads, Body body) {
  const Setting setting("ORDER", "late");
  const arch::LaunchShape shape{.threads = threads, .shared_bytes = sizeof(Storage)};
  return fails_with([&] { run<call>(shape, body); }, text);
}

void set_up_barrier(Storage& shared) {
  if (arch::thread_index() == 0) arch::init_barrier(shared.barrier, 1);
  arch::publish_barriers();
  arch::sync_block();
}

TEST(BrokenWarp, LanesDisagree) {
  EXPECT_TRUE(
      kernel_fails("at a ballot while others of its warp are at sync_block", 32, [](Storage&) {
        if (arch::thread_index() < 9) arch::sync_block();
        arch::ballot(true);
      }));
  EXPECT_TRUE(kernel_fails("a shuffle needs all 32 lanes, but the warp has 20", 32, [](Storage&) {
    if (arch::thread_index() < 20) arch::shuffle(1, 0);
  }));
}

TEST(BrokenNamedBarrier, WrongCounts) {
  EXPECT_TRUE(kernel_fails("named barrier 3, which has 64 of 96 threads", 64,
                           [](Storage&) { arch::named_barrier_sync(3, 96); }));
  EXPECT_TRUE(kernel_fails("in a warp that came before", 64, [](Storage&) {
    arch::named_barrier_sync(3, arch::thread_index() < 32 ? 64 : 96);
  }));
  EXPECT_TRUE(kernel_fails("again before it has completed", 32, [](Storage&) {
    arch::named_barrier_arrive(1, 64);
    arch::named_barrier_arrive(1, 64);
  }));
}

TEST(BrokenBarrier, NotInitialised) {
  EXPECT_TRUE(kernel_fails("not initialised", 1, [](Storage& s) { arch::arrive(s.barrier); }));
}

TEST(BrokenBarrier, TooManyArrivals) {
  EXPECT_TRUE(kernel_fails("gets more than its 1 arrivals", 2, [](Storage& shared) {
    set_up_barrier(shared);
    arch::arrive_expecting(shared.barrier, 16);
  }));
}

TEST(BrokenBarrier, TwoPhasesPassAWaiter) {
  EXPECT_TRUE(kernel_fails("could miss both", 64, [](Storage& shared) {
    set_up_barrier(shared);
    if (arch::thread_index() < 32) arch::wait(shared.barrier, 0);
    if (arch::thread_index() >= 62) arch::arrive(shared.barrier);
  }));
}

TEST(BrokenRegisters, BudgetsDoNotAddUp) {
  EXPECT_TRUE(kernel_fails("add up to 65536, but the block has at most 64512", 384, [](Storage&) {
    arch::thread_index() < 128 ? arch::shrink_registers<32>() : arch::grow_registers<240>();
  }));
  EXPECT_TRUE(kernel_fails("share a warpgroup but not a register budget", 128, [](Storage&) {
    if (arch::thread_index() < 64) arch::shrink_registers<24>();
  }));
}

TEST(BrokenAccess, MisalignedOrOutOfBounds) {
  EXPECT_TRUE(kernel_fails("not a multiple of 16", 1,
                           [](Storage& shared) { arch::load_shared(&shared.tile[0].words[1]); }));
  EXPECT_TRUE(kernel_fails("outside the block's", 1,
                           [](Storage& shared) { arch::store_shared(&shared + 1, {}); }));
  EXPECT_TRUE(kernel_fails("needs a global address", 1,
                           [](Storage& shared) { arch::store_global(&shared, {}); }));
  EXPECT_TRUE(kernel_fails("shared storage has 9000 bytes", 1,
                           [](Storage&) { arch::shared_storage<char[9000]>(); }));
}

arch::TensorMap repeated_row() {
  static arch::Bytes16 row[8];
  return arch::make_tensor_map(
      {.data = &row, .extents = {64, 8, 1, 1, 1}, .box = {64, 8, 1, 1, 1}});
}

void copy_rows(Storage& shared, int chunk, int first_element) {
  set_up_barrier(shared);
  arch::load_box(&shared.tile[chunk], repeated_row(), {{first_element, 0, 0, 0, 0}},
                 shared.barrier);
}

TEST(BrokenCopy, MisalignedOrOutOfBounds) {
  EXPECT_TRUE(kernel_fails("not a multiple of 128", 1, [](Storage& s) { copy_rows(s, 4, 0); }));
  EXPECT_TRUE(kernel_fails("outside the block's", 1, [](Storage& s) { copy_rows(s, 504, 0); }));
  EXPECT_TRUE(kernel_fails("start at a multiple of 8", 1, [](Storage& s) { copy_rows(s, 0, 4); }));
  EXPECT_TRUE(kernel_fails("did not come from make_tensor_map", 1,
                           [](Storage& s) { arch::load_box(&s, {}, {}, s.barrier); }));
}

TEST(BrokenCopy, EmptyBoxOfAMapThatStartsOutside) {
  static arch::Bytes16 rows[2][8];
  static const arch::TensorMap map =
      gpu::clipping_map({&rows, DType::bfloat16, {.token = 64}}, {1, 2, 1, 64}, 8);
  EXPECT_TRUE(kernel_fails("empty along axis 0", 1, [](Storage& shared) {
    arch::load_box(&shared, map, {{64, 0, 6, 2, 0}}, shared.barrier);
  }));
  EXPECT_TRUE(kernel_fails("empty along axis 2", 1, [](Storage& shared) {
    arch::store_box(map, {{0, 0, 8, 2, 0}}, &shared);
  }));
}

TEST(BrokenCopy, TheBlockExitsTooSoon) {
  EXPECT_TRUE(kernel_fails("exits while a copy", 1, [](Storage& s) { copy_rows(s, 0, 0); }));
}

constexpr arch::Bytes16 kSource[2]{};

void copy_bytes(Storage& shared, int chunk, const void* source, int bytes) {
  set_up_barrier(shared);
  arch::load_bytes(&shared.tile[chunk], source, bytes, shared.barrier);
}

TEST(BrokenCopy, PlainBytes) {
  EXPECT_TRUE(kernel_fails("got 24 bytes", 1, [](Storage& s) { copy_bytes(s, 0, kSource, 24); }));
  EXPECT_TRUE(kernel_fails("needs a global address", 1,
                           [](Storage& s) { copy_bytes(s, 0, &kSource[0].words[2], 16); }));
  EXPECT_TRUE(
      kernel_fails("outside the block's", 1, [](Storage& s) { copy_bytes(s, 511, kSource, 48); }));
  EXPECT_TRUE(kernel_fails("a copy to it is in flight", 1, [](Storage& shared) {
    copy_bytes(shared, 0, kSource, 32);
    arch::load_shared(&shared.tile[1]);
  }));
}

TEST(BrokenAsyncCopy, UsedTooSoonOrLeftBehind) {
  EXPECT_TRUE(kernel_fails("a copy to it is in flight", 1, [](Storage& shared) {
    arch::copy_async(&shared, kSource);
    arch::commit_copies();
    arch::wait_for_copies<1>();
    arch::load_shared(&shared);
  }));
  EXPECT_TRUE(kernel_fails("exits while a copy_async", 1, [](Storage& shared) {
    arch::copy_async(&shared, kSource);
    arch::wait_for_copies<0>();  // it was not committed
  }));
  EXPECT_TRUE(kernel_fails("no fence_async_proxy", 1, [](Storage& shared) {
    arch::copy_async(&shared, kSource);
    arch::commit_copies();
    arch::wait_for_copies<0>();
    arch::store_box(repeated_row(), {}, &shared);
  }));
  EXPECT_TRUE(kernel_fails("needs a global address", 1,
                           [](Storage& s) { arch::copy_async(&s, &kSource[0].words[1]); }));
}

TEST(BrokenStore, SourceIsNotReadyOrNotKept) {
  EXPECT_TRUE(kernel_fails("no fence_async_proxy", 1, [](Storage& shared) {
    arch::store_shared(&shared.tile[9], {});
    arch::store_box(repeated_row(), {}, &shared);
  }));
  EXPECT_TRUE(kernel_fails("is reading it", 1, [](Storage& shared) {
    arch::store_box(repeated_row(), {}, &shared);
    arch::wait_for_store_sources();  // it was not committed
    arch::store_shared(&shared.tile[9], {});
  }));
  EXPECT_TRUE(kernel_fails("exits while a store_box", 1, [](Storage& shared) {
    arch::store_box(repeated_row(), {}, &shared);
    arch::commit_stores();
  }));
  EXPECT_TRUE(kernel_fails("none may be negative", 1, [](Storage& shared) {
    arch::store_box(repeated_row(), {{0, -1, 0, 0, 0}}, &shared);
  }));
}

// `meanwhile` is called while the product is in flight.
template <class Meanwhile>
void multiply(std::uint64_t b, Meanwhile meanwhile) {
  float d[8];
  std::uint32_t a[4] = {};
  arch::wgmma_fence();
  arch::wgmma<Half, 16, Major::k>(d, a, b, false);
  arch::wgmma_commit();
  meanwhile(a);
  arch::wgmma_wait<0>();
}

TEST(BrokenProduct, OperandChangesInFlight) {
  EXPECT_TRUE(kernel_fails("changed the registers of an A operand", 128, [](Storage& shared) {
    multiply(start_field(&shared), [](auto& a) { a[2] = 1; });
  }));
  EXPECT_TRUE(kernel_fails("is reading it", 128, [](Storage& shared) {
    multiply(start_field(&shared), [&](auto&) { arch::store_shared(&shared.tile[1], {}); });
  }));
}

TEST(BrokenProduct, BadDescriptor) {
  EXPECT_TRUE(kernel_fails("outside the block's", 128, [](Storage& shared) {
    multiply(start_field(&shared) | std::uint64_t{1000} << 32, [](auto&) {});
  }));
  EXPECT_TRUE(kernel_fails("sets reserved bits", 128, [](Storage& shared) {
    multiply(start_field(&shared) | 1 << 15, [](auto&) {});
  }));
  EXPECT_TRUE(kernel_fails("disagree", 128, [](Storage& shared) {
    multiply(start_field(&shared.tile[arch::thread_index() / 32]), [](auto&) {});
  }));
}

TEST(BrokenLoop, RunsOutOfTime) {
  const Setting timeout("TIMEOUT", "1");
  EXPECT_TRUE(kernel_fails("still running after 1 s", 64, [](Storage&) {
    while (arch::any_lane(true)) arch::sync_block();
  }));
}

}  // namespace
}  // namespace foveal::testing
