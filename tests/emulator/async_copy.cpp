// A thread's own copies. Each spoils its destination when it is issued, and lands only when its
// thread waits for it, so the one order shows both a copy made too soon and a read made too soon.
#include "arch/sm80/async_copy.cuh"

#include <cstring>
#include <utility>
#include <vector>

#include "arch/sm80/memory.cuh"
#include "arch/sm90/gather.cuh"
#include "barrier.h"
#include "global_memory.h"
#include "machine.h"
#include "scheduler.h"
#include "shared_memory.h"

namespace foveal::emulator {

void wait_for_copies(int pending_groups) {
  Thread& thread = this_thread();
  SharedMemory& shared = thread.block->shared;
  const auto is_awaited = [&](const ThreadCopy& copy) {
    return copy.group < thread.committed_copy_groups - pending_groups;
  };
  const arch::Bytes16 zeros{};
  for (const ThreadCopy& copy : thread.copies) {
    if (!is_awaited(copy)) break;
    shared.end_copy({&copy.offset, 1});
    shared.store(shared.at(copy.offset), copy.source != nullptr ? copy.source : &zeros,
                 thread.index);
  }
  std::erase_if(thread.copies, is_awaited);
}

}  // namespace foveal::emulator

namespace foveal::arch {

using namespace emulator;

void copy_async(void* destination, const void* source, bool present) {
  Thread& thread = this_thread();
  SharedMemory& shared = thread.block->shared;
  if (present) require_global("copy_async", source);
  const int offset = shared.offset_of(destination, kChunkBytes, "a copy's destination");
  shared.begin_copy({&offset, 1});
  thread.copies.push_back({.offset = offset,
                           .source = present ? source : nullptr,
                           .group = thread.committed_copy_groups});
}

void commit_copies() { ++this_thread().committed_copy_groups; }

// It lands at once, since shared memory is watched only in whole chunks.
void copy_float_async(float* destination, const float* source, bool present) {
  require_hopper("copy_float_async");
  this_block().shared.offset_of(destination, sizeof(float), "a copy's destination");
  *destination = present ? *source : 0;
}

void report_copies(Barrier& barrier) {
  require_hopper("report_copies");
  SharedMemory& shared = this_block().shared;
  hold_for_write(barrier, [&shared, copies = std::exchange(this_thread().copies, {})] {
    const Bytes16 zeros{};
    for (const ThreadCopy& copy : copies) {
      std::memcpy(shared.at(copy.offset), copy.source != nullptr ? copy.source : &zeros,
                  kChunkBytes);
      shared.end_copy({&copy.offset, 1});
    }
  });
}

}  // namespace foveal::arch
