#include "arch/sm80/reduce.cuh"
#include "arch/sm80/thread.cuh"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "arch/sm90/thread.cuh"
#include "device.h"

namespace foveal::testing {
namespace {

using Threads = KernelTest;

FOVEAL_KERNEL(96, 1) void number_threads(int* out) {
  arch::allow_next_kernel();
  arch::wait_for_previous_kernel();
  const int block = arch::block_index();
  const int thread = arch::thread_index();
  out[block * 96 + thread] = arch::block_count() * 1000000 + block * 100 + thread;
}

TEST_F(Threads, KnowTheirPlace) {
  const DeviceArray<int> out(30 * 96, -1);
  run<number_threads>({.blocks = 30, .threads = 96, .overlap_previous = true}, out.data());
  EXPECT_EQ(out.read(),
            tabulate<int>(30 * 96, [](int i) { return 30000000 + i / 96 * 100 + i % 96; }));
}

struct WarpResults {
  std::int64_t shuffled;
  float swapped;
  std::uint32_t ballot;
  std::uint32_t elected;
  bool any;
};

FOVEAL_KERNEL(64, 1) void exchange_in_warps(WarpResults* out) {
  const int thread = arch::thread_index();
  WarpResults& mine = out[thread];
  mine.shuffled = arch::shuffle((std::int64_t{thread} << 40) + thread, thread * 5 + 3);
  mine.swapped = arch::shuffle_xor(0.5F * static_cast<float>(thread), 18);
  mine.ballot = arch::ballot(thread % 3 == 0);
  mine.elected = arch::ballot(arch::elect_one());
  mine.any = arch::any_lane(thread == 40);
}

TEST_F(Threads, ShuffleVoteAndElect) {
  const DeviceArray<WarpResults> out(64, {-1, -1.0F, 0, 0, true});
  run<exchange_in_warps>({.threads = 64}, out.data());
  const std::vector<WarpResults> results = out.read();
  for (int thread = 0; thread < 64; ++thread) {
    const std::int64_t source = thread / 32 * 32 + (thread * 5 + 3) % 32;
    EXPECT_EQ(results[thread].shuffled, (source << 40) + source);
    EXPECT_EQ(results[thread].swapped, 0.5F * static_cast<float>(thread ^ 18));
    EXPECT_EQ(results[thread].ballot, thread < 32 ? 0x49249249U : 0x92492492U);
    EXPECT_EQ(results[thread].elected, 1U);
    EXPECT_EQ(results[thread].any, thread >= 32);
  }
}

FOVEAL_KERNEL(128, 1) void reverse_after_exits(int* out) {
  auto& values = arch::shared_storage<int[80]>();
  const int thread = arch::thread_index();
  if (thread >= 80) return;
  values[thread] = arch::block_index() * 80 + thread;
  arch::sync_block();
  out[arch::block_index() * 80 + thread] = values[79 - thread];
}

TEST_F(Threads, SyncBlockDoesNotWaitForThoseThatExited) {
  const DeviceArray<int> out(1000 * 80, -1);
  run<reverse_after_exits>({.blocks = 1000, .threads = 128, .shared_bytes = 320}, out.data());
  EXPECT_EQ(out.read(), tabulate<int>(1000 * 80, [](int i) { return i / 80 * 80 + 79 - i % 80; }));
}

// Two warpgroups take turns to append a digit.
FOVEAL_KERNEL(256, 1) void take_turns(int* out) {
  auto& digits = arch::shared_storage<int[128]>();
  const int group = arch::thread_index() / 128;
  const int slot = group == 0 ? arch::thread_index() : 255 - arch::thread_index();
  if (group == 1) {
    digits[slot] = 0;
    arch::named_barrier_arrive(1, 256);
  }
  for (int turn = 0; turn < 4; ++turn) {
    arch::named_barrier_sync(1 + group, 256);
    digits[slot] = digits[slot] * 10 + 2 * turn + group + 1;
    arch::named_barrier_arrive(2 - group, 256);
  }
  if (group == 1) return;
  arch::named_barrier_sync(1, 256);
  out[slot] = digits[slot];
}

TEST_F(Threads, NamedBarriersOrderWarpgroups) {
  const DeviceArray<int> out(128, -1);
  run<take_turns>({.threads = 256, .shared_bytes = 512}, out.data());
  EXPECT_EQ(out.read(), std::vector<int>(128, 12345678));
}

FOVEAL_KERNEL(32, 1) void draw_tickets(std::uint32_t* counter_then_tickets) {
  counter_then_tickets[1 + arch::block_index() * 32 + arch::thread_index()] =
      arch::atomic_add(counter_then_tickets, 3);
}

TEST_F(Threads, AtomicAddGivesEachValueOnce) {
  const DeviceArray<std::uint32_t> out(1 + 7 * 32, 0);
  run<draw_tickets>({.blocks = 7}, out.data());
  std::vector<std::uint32_t> values = out.read();
  EXPECT_EQ(values[0], 3U * 7 * 32);
  std::ranges::sort(values);
  EXPECT_EQ(values, tabulate<std::uint32_t>(1 + 7 * 32, [](int i) { return 3 * i; }));
}

FOVEAL_KERNEL(32, 1) void add_numbers(float* sums) {
  arch::add_float(sums + arch::thread_index() % 2, 0.25F * static_cast<float>(arch::block_index()));
}

TEST_F(Threads, AddFloatLosesNoAddend) {
  const DeviceArray<float> sums(2, 1);
  run<add_numbers>({.blocks = 7}, sums.data());
  EXPECT_EQ(sums.read(), std::vector<float>(2, 1 + 16 * 21 * 0.25F));
}

FOVEAL_KERNEL(32, 1) void gather_bits(std::uint32_t* out) {
  auto& bits = arch::shared_storage<std::uint32_t>();
  if (arch::thread_index() == 0) bits = 0;
  arch::sync_block();
  arch::atomic_or(&bits, 1U << arch::thread_index() % 3);
  arch::sync_block();
  arch::atomic_or(out, bits << 4 * arch::block_index());
}

TEST_F(Threads, AtomicOrJoinsBitsInSharedAndGlobalMemory) {
  const DeviceArray<std::uint32_t> out(1, 0x10009);
  run<gather_bits>({.blocks = 3, .shared_bytes = 16}, out.data());
  EXPECT_EQ(out.read()[0], 0x1077FU);
}

FOVEAL_KERNEL(384, 1) void trade_registers(int* out) {
  const int thread = arch::thread_index();
  if (thread < 128) {
    arch::shrink_registers<24>();
    out[thread] = 24;
  } else {
    arch::grow_registers<240>();
    out[thread] = 240;
  }
}

TEST_F(Threads, WarpgroupsTradeRegisters) {
  const DeviceArray<int> out(384, -1);
  run<trade_registers>({.threads = 384}, out.data());
  EXPECT_EQ(out.read(), tabulate<int>(384, [](int i) { return i < 128 ? 24 : 240; }));
}

}  // namespace
}  // namespace foveal::testing
