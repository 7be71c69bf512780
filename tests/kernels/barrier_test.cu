#include "arch/sm90/barrier.cuh"

#include <cstdint>
#include <vector>

#include "arch/sm80/thread.cuh"
#include "device.h"

namespace foveal::testing {
namespace {

using Barriers = KernelTest;

constexpr int kRounds = 7;

struct Mailbox {
  arch::Barrier full;
  arch::Barrier empty;
  std::uint32_t words[32];
};

FOVEAL_KERNEL(64, 1) void pass_between_warps(std::uint32_t* out) {
  auto& mailbox = arch::shared_storage<Mailbox>();
  if (arch::thread_index() == 0) {
    arch::init_barrier(mailbox.full, 32);
    arch::init_barrier(mailbox.empty, 32);
    arch::publish_barriers();
  }
  arch::sync_block();
  const int lane = arch::thread_index() % 32;
  for (int round = 0; round < kRounds; ++round) {
    if (arch::thread_index() < 32) {
      arch::wait(mailbox.empty, (round + 1) % 2);
      mailbox.words[31 - lane] = round * 32 + 31 - lane;
      arch::arrive(mailbox.full);
    } else {
      arch::wait(mailbox.full, round % 2);
      out[round * 32 + lane] = mailbox.words[lane];
      arch::arrive(mailbox.empty);
    }
  }
}

TEST_F(Barriers, PhasesAlternate) {
  const DeviceArray<std::uint32_t> out(kRounds * 32, ~0U);
  run<pass_between_warps>({.threads = 64, .shared_bytes = sizeof(Mailbox)}, out.data());
  EXPECT_EQ(out.read(), tabulate<std::uint32_t>(kRounds * 32, [](int i) { return i; }));
}

FOVEAL_KERNEL(32, 1) void poll_phases(std::uint32_t* out) {
  auto& barrier = arch::shared_storage<arch::Barrier>();
  if (arch::thread_index() != 0) return;
  arch::init_barrier(barrier, 2);
  for (int arrivals = 0; arrivals < 5; ++arrivals) {
    out[arrivals] =
        (arch::has_completed(barrier, 0) ? 1 : 0) + (arch::has_completed(barrier, 1) ? 2 : 0);
    arch::arrive(barrier);
  }
}

TEST_F(Barriers, PollingSeesOnlyTheLastCompletedPhase) {
  const DeviceArray<std::uint32_t> out(5, ~0U);
  run<poll_phases>({.threads = 32, .shared_bytes = sizeof(arch::Barrier)}, out.data());
  EXPECT_EQ(out.read(), (std::vector<std::uint32_t>{2, 2, 1, 1, 2}));
}

}  // namespace
}  // namespace foveal::testing
