// Worker threads for the CPU back end. They start on first use, any number of threads may call at
// once, and a forked child starts its own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace foveal::cpu {

int thread_limit();
void set_thread_limit(int count);

// How many threads repay waking them for about this many multiply-adds.
int threads_for(double multiply_adds);

// That of the widest vector: 16 doubles.
inline constexpr std::size_t kWorkspaceAlignment = 128;

// Initialised memory of this thread's own, valid until it asks again.
void* thread_workspace(std::size_t bytes);

// Runs task(0) to task(count - 1), which start in that order, on up to `threads` threads, the
// caller's included. If tasks throw, the rest may be skipped and one of the exceptions is rethrown.
void parallel_for(std::int64_t count, int threads, const std::function<void(std::int64_t)>& task);

}  // namespace foveal::cpu
