// The barriers in shared memory, which count arrivals and bytes.
#include "barrier.h"

#include <cstdint>
#include <cstring>
#include <functional>
#include <iterator>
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
    fail("the barrier at shared offset ", offset, " of block ", block.index,
         " is not initialised, or was overwritten");
  }
  PhaseBarrier& found = block.barriers[handle - kFirstHandle];
  if (found.unpublished_by != nullptr && &block != &this_block()) {
    fail("the barrier at shared offset ", offset, " of block ", block.index,
         " is used by another block with no publish_barriers after its init_barrier");
  }
  return found;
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

Block& cluster_block(int rank) {
  Cluster& cluster = *this_block().cluster;
  if (rank < 0 || rank >= std::ssize(cluster)) {
    fail("there is no rank ", rank, " in a cluster of ", cluster.size(), " blocks");
  }
  Block& block = cluster[rank];
  if (block.live == 0) fail("block ", block.index, " has exited, and its shared memory is gone");
  return block;
}

void write_async(Block& target, const arch::Barrier& barrier, int bytes,
                 std::function<void()> write) {
  PhaseBarrier& signalled = find(target, barrier);
  ++target.incoming_writes;
  auto finish = [&target, &signalled, bytes, write = std::move(write)] {
    write();
    --target.incoming_writes;
    signalled.missing_bytes -= bytes;
    try_to_complete(signalled);
  };
  defer(std::move(finish), &signalled);
}

}  // namespace foveal::emulator

namespace foveal::arch {

using namespace emulator;

void init_barrier(Barrier& barrier, int arrivals) {
  if (arrivals < 1 || arrivals > kLargestCount) {
    fail("a barrier counts ", arrivals, " arrivals; it must count from 1 to ", kLargestCount);
  }
  auto& barriers = this_block().barriers;
  barriers.push_back({.offset = offset_of(barrier),
                      .arrivals_per_phase = arrivals,
                      .missing_arrivals = arrivals,
                      .unpublished_by = &this_thread()});
  barrier.state = kFirstHandle + barriers.size() - 1;
}

void publish_barriers() {
  for (PhaseBarrier& barrier : this_block().barriers) {
    if (barrier.unpublished_by == &this_thread()) barrier.unpublished_by = nullptr;
  }
}

void arrive(Barrier& barrier) { count_arrival(find(this_block(), barrier), 0); }

void arrive_expecting(Barrier& barrier, int bytes) {
  if (bytes < 0 || bytes > kLargestCount) {
    fail("a barrier expects ", bytes, " bytes; it must expect from 0 to ", kLargestCount);
  }
  count_arrival(find(this_block(), barrier), bytes);
}

void arrive_in_block(Barrier& barrier, int rank) {
  count_arrival(find(cluster_block(rank), barrier), 0);
}

void send_to_block(std::uint32_t& word, std::uint32_t value, Barrier& barrier, int rank) {
  Block& target = cluster_block(rank);
  void* const destination =
      target.shared.at(this_block().shared.offset_of(&word, sizeof(word), "a word to send to"));
  std::memset(destination, kPoisonByte, sizeof(word));
  write_async(target, barrier, sizeof(word),
              [destination, value] { std::memcpy(destination, &value, sizeof(value)); });
}

void wait(Barrier& barrier, int parity) {
  if (parity != 0 && parity != 1) fail("a barrier's parity is ", parity, "; it must be 0 or 1");
  PhaseBarrier& state = find(this_block(), barrier);
  const int phase = state.phase;
  if (phase % 2 != parity) return;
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
