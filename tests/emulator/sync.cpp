// The barriers that count warps: the block's and the named ones.
#include "sync.h"

#include <bit>
#include <utility>

#include "arch/sm80/thread.cuh"
#include "failure.h"
#include "machine.h"
#include "scheduler.h"

namespace foveal::emulator {
namespace {

// True if this warp is the last that the barrier needs.
bool arrive_at_named_barrier(int id, int threads, bool waits) {
  Block& block = this_block();
  if (id < 1 || id >= kNamedBarriers) fail("a named barrier is ", id, "; it must be from 1 to 15");
  if (threads <= 0 || threads % kWarpLanes != 0) {
    fail("named barrier ", id, " counts ", threads, " threads; it must count whole warps");
  }
  NamedBarrier& barrier = block.named_barriers[id];
  if (barrier.arrived != 0 && barrier.threads != threads) {
    fail("named barrier ", id, " counts ", threads, " threads here and ", barrier.threads,
         " in a warp that came before");
  }
  const auto warp = bit(this_warp().index);
  if ((barrier.arrived & warp) != 0) {
    fail("the warp arrives at named barrier ", id, " again before it has completed");
  }
  barrier.threads = threads;
  barrier.arrived |= warp;
  if (waits) barrier.waiting |= warp;
  if (std::popcount(barrier.arrived) * kWarpLanes < threads) return false;
  wake_warps(block, std::exchange(barrier, {}).waiting);
  return true;
}

}  // namespace

void finish_block_sync(Block& block) {
  if (block.at_block_sync == block.live) wake_warps(block, std::exchange(block.at_block_sync, 0));
}

}  // namespace foveal::emulator

namespace foveal::arch {

using namespace emulator;

void sync_block() {
  if (!gather_warp("sync_block")) return;
  Block& block = this_block();
  block.at_block_sync |= bit(this_warp().index);
  finish_block_sync(block);
  if (block.at_block_sync != 0) suspend();
}

void named_barrier_sync(int id, int threads) {
  if (!gather_full_warp("named_barrier_sync")) return;
  if (!arrive_at_named_barrier(id, threads, true)) suspend();
}

void named_barrier_arrive(int id, int threads) {
  if (!gather_full_warp("named_barrier_arrive")) return;
  arrive_at_named_barrier(id, threads, false);
  release_warp();
}

}  // namespace foveal::arch
