// The barriers in shared memory, which count arrivals and bytes.
#include "barrier.h"

#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#include "arch/sm90/barrier.cuh"
#include "failure.h"
#include "machine.h"
#include "scheduler.h"
#include "shared_memory.h"

namespace foveal::emulator {
namespace {

constexpr int kLargestCount = (1 << 20) - 1;

// A barrier's word holds this plus its index in `Block::barriers`, which stray data is unlikely to.
constexpr std::uint64_t kFirstHandle = 0xBA221E2000000000;

int offset_of(const arch::Barrier& barrier) {
  return this_block().shared.offset_of(&barrier, alignof(arch::Barrier), "a barrier");
}

PhaseBarrier& find(Block& block, const arch::Barrier& barrier) {
  const int offset = offset_of(barrier);
  std::uint64_t handle = 0;
  std::memcpy(&handle, block.shared.at(offset), sizeof(handle));
  if (handle - kFirstHandle >= block.barriers.size()) {
    fail("the barrier at shared offset ", offset, " is not initialised, or was overwritten");
  }
  return block.barriers[handle - kFirstHandle];
}

bool try_to_complete(PhaseBarrier& barrier) {
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return false;
  ++barrier.phase;
  barrier.missing_arrivals = barrier.arrivals_per_phase;
  for (const Thread* waiter : barrier.waiters) wake(*waiter->warp, bit(waiter->lane));
  barrier.waiters.clear();
  return true;
}

void count_arrival(PhaseBarrier& barrier, int expected_bytes) {
  if (barrier.missing_arrivals == 0) {
    fail("phase ", barrier.phase, " of the barrier at shared offset ", barrier.offset,
         " gets more than its ", barrier.arrivals_per_phase, " arrivals");
  }
  barrier.missing_bytes += expected_bytes;
  --barrier.missing_arrivals;
  // Whoever was waiting goes first, which shows up anything that this thread released too soon.
  if (try_to_complete(barrier)) yield();
}

}  // namespace

void write_async(Block& block, const arch::Barrier& barrier, int bytes,
                 std::function<void()> write) {
  PhaseBarrier& signalled = find(block, barrier);
  ++block.incoming_writes;
  auto finish = [&block, &signalled, bytes, write = std::move(write)] {
    write();
    --block.incoming_writes;
    signalled.missing_bytes -= bytes;
    try_to_complete(signalled);
  };
  defer(std::move(finish), &signalled);
}

void hold_for_write(const arch::Barrier& barrier, std::function<void()> write) {
  ++find(this_block(), barrier).missing_bytes;
  write_async(this_block(), barrier, 1, std::move(write));
}

}  // namespace foveal::emulator

namespace foveal::arch {

using namespace emulator;

void init_barrier(Barrier& barrier, int arrivals) {
  if (arrivals < 1 || arrivals > kLargestCount) {
    fail("a barrier counts ", arrivals, " arrivals; it must count from 1 to ", kLargestCount);
  }
  auto& barriers = this_block().barriers;
  barriers.push_back(
      {.offset = offset_of(barrier), .arrivals_per_phase = arrivals, .missing_arrivals = arrivals});
  barrier.state = kFirstHandle + barriers.size() - 1;
}

void arrive(Barrier& barrier) { count_arrival(find(this_block(), barrier), 0); }

void arrive_expecting(Barrier& barrier, int bytes) {
  require_hopper("arrive_expecting");
  if (bytes < 0 || bytes > kLargestCount) {
    fail("a barrier expects ", bytes, " bytes; it must expect from 0 to ", kLargestCount);
  }
  count_arrival(find(this_block(), barrier), bytes);
}

bool has_completed(Barrier& barrier, int parity) {
  if (parity != 0 && parity != 1) fail("a barrier's parity is ", parity, "; it must be 0 or 1");
  return find(this_block(), barrier).phase % 2 != parity;
}

void wait(Barrier& barrier, int parity) {
  if (has_completed(barrier, parity)) return;
  PhaseBarrier& state = find(this_block(), barrier);
  const int phase = state.phase;
  Thread& thread = this_thread();
  thread.awaited = &state;
  state.waiters.push_back(&thread);
  suspend();
  thread.awaited = nullptr;
  if (state.phase != phase + 1) {
    fail("the barrier at shared offset ", state.offset, " completed phase ", phase + 1,
         " before this thread saw phase ", phase, " complete, so a GPU could miss both");
  }
}

}  // namespace foveal::arch
