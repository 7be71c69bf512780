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

}  // namespace
}  // namespace foveal::testing
