#include "arch/sm90/barrier.cuh"

#include <cstdint>
#include <vector>

#include "arch/sm90/thread.cuh"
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

FOVEAL_DEVICE Mailbox& open_mailbox(int full_arrivals, int empty_arrivals) {
  auto& mailbox = arch::shared_storage<Mailbox>();
  if (arch::thread_index() == 0) {
    arch::init_barrier(mailbox.full, full_arrivals);
    arch::init_barrier(mailbox.empty, empty_arrivals);
    arch::publish_barriers();
  }
  arch::sync_block();
  arch::sync_cluster();
  return mailbox;
}

FOVEAL_KERNEL(64, 1) void pass_between_warps(std::uint32_t* out) {
  Mailbox& mailbox = open_mailbox(32, 32);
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

// Rank 0 sends; rank 1 expects the bytes, perhaps after they have come, and answers.
FOVEAL_KERNEL(32, 1) void pass_between_blocks(std::uint32_t* out) {
  Mailbox& mailbox = open_mailbox(1, 32);
  const int lane = arch::thread_index();
  for (int round = 0; round < kRounds; ++round) {
    if (arch::cluster_rank() == 0) {
      arch::send_to_block(mailbox.words[31 - lane], round * 32 + 31 - lane, mailbox.full, 1);
      arch::wait(mailbox.empty, round % 2);
    } else {
      if (arch::elect_one()) arch::arrive_expecting(mailbox.full, sizeof(mailbox.words));
      arch::wait(mailbox.full, round % 2);
      out[round * 32 + lane] = mailbox.words[lane];
      arch::arrive_in_block(mailbox.empty, 0);
    }
  }
  arch::sync_cluster();
}

template <auto Kernel>
void expect_every_word(int blocks, int threads) {
  const DeviceArray<std::uint32_t> out(kRounds * 32, ~0U);
  run<Kernel>({.blocks = blocks,
               .threads = threads,
               .shared_bytes = sizeof(Mailbox),
               .cluster_blocks = blocks},
              out.data());
  EXPECT_EQ(out.read(), tabulate<std::uint32_t>(kRounds * 32, [](int i) { return i; }));
}

TEST_F(Barriers, PhasesAlternate) { expect_every_word<pass_between_warps>(1, 64); }

TEST_F(Barriers, BytesAndArrivalsCrossACluster) { expect_every_word<pass_between_blocks>(2, 32); }

}  // namespace
}  // namespace foveal::testing
