#include "arch/sm80/variants.cuh"
#include "arch/sm80/warp_sum.cuh"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "arch/sm80/match.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/thread.cuh"
#include "device.h"

namespace foveal::testing {
namespace {

using Variants = KernelTest;

FOVEAL_KERNEL(32, 1) void stream_indices(std::uint32_t* const words) {
  const std::uint32_t first = 4 * arch::thread_index();
  arch::store_streaming(words + first, {{first, first + 1, first + 2, first + 3}});
}

TEST_F(Variants, StreamingStoresLand) {
  const DeviceArray<std::uint32_t> words(128, ~0U);
  run<stream_indices>({}, words.data());
  EXPECT_EQ(words.read(), tabulate<std::uint32_t>(128, [](int i) { return i; }));
}

constexpr std::uint64_t kAddend = 0x1C0000001;

FOVEAL_KERNEL(32, 1) void draw_wide_tickets(std::uint64_t* const tickets) {
  tickets[arch::thread_index()] = arch::atomic_add(tickets + 32, kAddend);
}

TEST_F(Variants, WideAdditionsCarryAndReturnTheEarlierValue) {
  const DeviceArray<std::uint64_t> tickets(33, 0);
  run<draw_wide_tickets>({}, tickets.data());
  std::vector<std::uint64_t> drawn = tickets.read();
  std::ranges::sort(drawn);
  EXPECT_EQ(drawn, tabulate<std::uint64_t>(33, [](int i) { return i * kAddend; }));
}

FOVEAL_KERNEL(32, 1) void match_remainders(std::uint32_t* const lanes) {
  lanes[arch::thread_index()] = arch::matching_lanes(arch::thread_index() % 3 - 1);
}

TEST_F(Variants, LanesFindThoseWithTheirValue) {
  const DeviceArray<std::uint32_t> lanes(32, 0);
  run<match_remainders>({}, lanes.data());
  EXPECT_EQ(lanes.read(), tabulate<std::uint32_t>(32, [](int i) { return 0x49249249U << i % 3; }));
}

FOVEAL_KERNEL(32, 1) void sum_lanes(int* const sums) {
  sums[arch::thread_index()] = arch::sum_over_warp(arch::thread_index() - 20);
}

TEST_F(Variants, EveryLaneGetsTheWarpsSum) {
  const DeviceArray<int> sums(32, 0);
  run<sum_lanes>({}, sums.data());
  EXPECT_EQ(sums.read(), std::vector<int>(32, -144));
}

}  // namespace
}  // namespace foveal::testing
