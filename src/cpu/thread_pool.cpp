#include "cpu/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <charconv>
#include <condition_variable>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <string_view>
#include <system_error>
#include <thread>
#include <vector>

#include "core/arithmetic.h"
#include "core/fail.h"

namespace foveal::cpu {
namespace {

constexpr int kMaxThreads = 1024;

// About 25 microseconds of one core, a few times the cost of waking a thread.
constexpr double kMultiplyAddsPerThread = 1e6;

struct Job {
  const std::function<void(std::int64_t)>* task = nullptr;
  std::int64_t count = 0;
  std::atomic<std::int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  // Workers round and flush as the caller does, so that it never matters which thread ran a task.
  std::fenv_t float_environment{};

  // The pool's mutex guards these.
  int free_seats = 0;
  int workers_inside = 0;

  void drain() noexcept {
    try {
      for (std::int64_t index = next++; index < count; index = next++) (*task)(index);
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

class Pool {
 public:
  // The caller works too, and never waits for a worker to arrive, so a busy pool only slows it.
  void run(Job& job) {
    const int seats = job.free_seats;
    std::unique_lock lock(mutex_);
    grow_to(seats);
    open_jobs_.push_back(&job);
    lock.unlock();
    for (int i = 0; i < seats; ++i) job_opened_.notify_one();

    job.drain();

    lock.lock();
    std::erase(open_jobs_, &job);
    worker_left_.wait(lock, [&] { return job.workers_inside == 0; });
  }

 private:
  void grow_to(int workers) {
    try {
      for (; workers_ < workers; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // the system allows no more threads; those that exist do the work
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      job_opened_.wait(lock, [&] { return !open_jobs_.empty(); });
      Job& job = *open_jobs_.front();
      if (--job.free_seats == 0) open_jobs_.erase(open_jobs_.begin());
      ++job.workers_inside;
      lock.unlock();

      std::fesetenv(&job.float_environment);
      job.drain();

      lock.lock();
      if (--job.workers_inside == 0) worker_left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable job_opened_;
  std::condition_variable worker_left_;
  std::vector<Job*> open_jobs_;
  int workers_ = 0;
};

// Atomics rather than guarded statics: a fork must not catch either half made.
// The pool is never destroyed, since its workers sleep in it until the process ends.
std::atomic<Pool*> current_pool{nullptr};
std::atomic<int> current_limit{0};

// A child has none of the workers, and may have inherited the mutex locked.
[[gnu::constructor]] void abandon_pool_on_fork() {
  pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });
}

Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

int default_limit() {
  const char* setting = std::getenv("FOVEAL_NUM_THREADS");
  if (setting == nullptr || *setting == '\0') return std::clamp(usable_cores(), 1, kMaxThreads);
  const char* end = setting + std::string_view(setting).size();
  int count = 0;
  if (std::from_chars(setting, end, count).ptr != end || count < 1 || count > kMaxThreads) {
    fail(ErrorKind::value, "FOVEAL_NUM_THREADS is '", setting,
         "', but must be a whole number from 1 to ", kMaxThreads);
  }
  return count;
}

}  // namespace

int thread_limit() {
  int limit = current_limit;
  if (limit == 0) current_limit.compare_exchange_strong(limit, default_limit());
  return current_limit;
}

void set_thread_limit(int count) {
  if (count < 1 || count > kMaxThreads) {
    fail(ErrorKind::value, "the thread count is ", count, ", but must be from 1 to ", kMaxThreads);
  }
  current_limit = count;
}

int threads_for(double multiply_adds) {
  return static_cast<int>(
      std::clamp<double>(multiply_adds / kMultiplyAddsPerThread, 1, thread_limit()));
}

void* thread_workspace(std::size_t bytes) {
  struct alignas(kWorkspaceAlignment) Line {
    std::array<std::byte, kWorkspaceAlignment> bytes;
  };
  thread_local std::vector<Line> lines;
  lines.resize(std::max(lines.size(), ceil_div(bytes, sizeof(Line))));
  return lines.data();
}

void parallel_for(std::int64_t count, int threads, const std::function<void(std::int64_t)>& task) {
  Job job{.task = &task, .count = count};
  job.free_seats = static_cast<int>(std::min<std::int64_t>(threads, count)) - 1;
  if (job.free_seats > 0) {
    std::fegetenv(&job.float_environment);
    pool().run(job);
  } else {
    job.drain();
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace foveal::cpu
