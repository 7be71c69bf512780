// Host memory that lasts for one call.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>

#include "core/fail.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {

// Runs `call`, and reports a failed allocation as the operation's error.
template <class Call>
void with_scratch(const char* operation, Call call) {
  try {
    call();
  } catch (const std::bad_alloc&) {
    fail(ErrorKind::runtime, operation, " ran out of host memory for its scratch space");
  }
}

// As `parallel_for`, for tasks that reuse buffers: each thread calls `make_worker()` once, and
// passes its tasks to that worker's `run`.
template <class MakeWorker>
void parallel_for_workers(std::int64_t count, int threads, MakeWorker make_worker) {
  std::atomic<std::int64_t> next{0};
  parallel_for(std::min<std::int64_t>(count, threads), threads, [&](std::int64_t /*seat*/) {
    auto worker = make_worker();
    for (std::int64_t index = next++; index < count; index = next++) worker.run(index);
  });
}

}  // namespace foveal::cpu
