// The emulator's settings, and what it promises beyond the GPU's behaviour.
#include <cmath>
#include <cstdint>
#include <future>
#include <set>
#include <string>
#include <vector>

#include "arch/runtime.h"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "device.h"
#include "emulator_harness.h"
#include "pipeline.cuh"

namespace foveal::testing {
namespace {

using pipeline::Fault;

constexpr int kTickets = 64;

struct Queue {
  std::uint32_t next;
  int takers[kTickets];
};

FOVEAL_KERNEL(32, 1) void take_work(Queue* queue) {
  for (std::uint32_t ticket = 0; (ticket = arch::atomic_add(&queue->next, 1)) < kTickets;) {
    queue->takers[ticket] = arch::block_index();
  }
}

std::vector<int> takers(const std::string& order, const std::string& seed = "0") {
  const Setting order_setting("ORDER", order);
  const Setting seed_setting("SEED", seed);
  const Setting num_sms("SMS", "3");
  Queue queue{};
  run<take_work>({.blocks = 5, .threads = 1}, &queue);
  return {std::begin(queue.takers), std::end(queue.takers)};
}

TEST(Emulator, ResidentBlocksShareWork) {
  for (const char* order : {"early", "late", "random"}) {
    const std::vector<int> blocks = takers(order);
    EXPECT_EQ(std::set(blocks.begin(), blocks.end()), (std::set{0, 1, 2})) << order;
  }
}

TEST(Emulator, TheSeedFixesTheRandomOrder) {
  EXPECT_EQ(takers("random", "7"), takers("random", "7"));
  EXPECT_NE(takers("random", "7"), takers("random", "8"));
}

TEST(Emulator, ACorrectKernelPassesWithEverySeed) {
  const Setting order("ORDER", "random");
  const std::vector<float> expected = pipeline::expected();
  for (int seed = 0; seed < 50; ++seed) {
    const Setting seed_setting("SEED", std::to_string(seed));
    EXPECT_EQ(pipeline::compute<Fault::none>(), expected) << seed;
  }
}

TEST(Emulator, TheDeviceFollowsTheEnvironment) {
  const Setting num_sms("SMS", "132");
  const Setting capability("CAPABILITY", "");
  const arch::DeviceInfo& hopper = arch::device_info(0);
  const Setting older("CAPABILITY", "80");
  EXPECT_EQ(arch::device_info(0).capability, 80);
  EXPECT_EQ(hopper.capability, 90);
  EXPECT_EQ(hopper.num_sms, 132);
}

TEST(Emulator, BadSettingsAndShapesAreRefused) {
  EXPECT_TRUE(fails_with([] { takers("soon"); }, "FOVEAL_EMULATOR_ORDER is 'soon'"));
  EXPECT_TRUE(fails_with([] { takers("late", "1x"); }, "FOVEAL_EMULATOR_SEED is '1x'"));
  const auto launching = [](arch::LaunchShape shape) {
    return [shape] { run<take_work>(shape, static_cast<Queue*>(nullptr)); };
  };
  EXPECT_TRUE(fails_with(launching({.blocks = 0}), "blocks = 0"));
  EXPECT_TRUE(fails_with(launching({.threads = 1025}), "threads = 1025"));
  EXPECT_TRUE(fails_with(launching({.shared_bytes = 227 * 1024 + 1}), "shared_bytes = 232449"));
}

FOVEAL_KERNEL(32, 1) void fence(int /*unused*/) { arch::fence_async_proxy(); }

TEST(Emulator, OnlyHopperHasItsPrimitivesAndItsSharedMemory) {
  const auto launching = [](int shared_bytes) {
    return [shared_bytes] {
      Queue queue{};
      run<take_work>({.threads = 1, .shared_bytes = shared_bytes}, &queue);
    };
  };
  const auto expect_portable_limits = [&] {
    launching(99 * 1024)();
    EXPECT_TRUE(fails_with(launching(99 * 1024 + 1), "shared_bytes = 101377"));
    EXPECT_TRUE(fails_with(pipeline::compute<Fault::none>, "a tensor map needs sm_90a"));
    EXPECT_TRUE(fails_with([] { run<fence>({}, 0); }, "fence_async_proxy needs sm_90a"));
  };
  launching(227 * 1024)();
  for (const char* other : {"86", "100"}) {
    const Setting capability("CAPABILITY", other);
    expect_portable_limits();
  }
  const Setting kernels("KERNELS", "portable", "FOVEAL_");
  expect_portable_limits();
}

FOVEAL_KERNEL(32, 1) void read_then_write(float* out) {
  auto& value = arch::shared_storage<float>();
  out[arch::block_index()] = value;
  value = 1;
}

TEST(Emulator, EachBlockFindsNaNInSharedMemory) {
  std::vector<float> out(40);
  run<read_then_write>({.blocks = 40, .threads = 1, .shared_bytes = 4}, out.data());
  for (const float value : out) EXPECT_TRUE(std::isnan(value));
}

TEST(Emulator, HostThreadsLaunchTogetherAndSurviveFailures) {
  const auto work = [] {
    for (int round = 0; round < 5; ++round) {
      EXPECT_TRUE(fails_with(pipeline::compute<Fault::no_release>, "deadlock"));
      EXPECT_TRUE(fails_with(pipeline::compute<Fault::no_proxy_fence>, "fence_async_proxy"));
      EXPECT_EQ(pipeline::compute<Fault::none>(), pipeline::expected());
    }
  };
  std::vector<std::future<void>> threads(3);
  for (auto& thread : threads) thread = std::async(std::launch::async, work);
  for (auto& thread : threads) thread.get();
}

}  // namespace
}  // namespace foveal::testing
