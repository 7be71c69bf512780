// Records each launch with its route and plan, for foveal/trace.h and for FOVEAL_TRACE=1.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/kernel_name.h"
#include "foveal/trace.h"

namespace foveal::trace {

struct Recorder {
  bool prints = [] {
    const char* const setting = std::getenv("FOVEAL_TRACE");
    return setting != nullptr && std::string_view(setting) == "1";
  }();
  std::atomic<int> listeners = 0;
  std::mutex mutex;
  std::vector<Launch> launches;  // since there last was no listener

  [[nodiscard]] bool is_on() const {
    return prints || listeners.load(std::memory_order_relaxed) > 0;
  }
};

inline Recorder recorder;

// The launches that this thread makes during its life belong to the route.
class RouteScope {
 public:
  explicit RouteScope(const char* route) : route_(route), outer_(std::exchange(innermost, this)) {}
  ~RouteScope() { innermost = outer_; }
  RouteScope(const RouteScope&) = delete;
  RouteScope& operator=(const RouteScope&) = delete;
  RouteScope(RouteScope&&) = delete;
  RouteScope& operator=(RouteScope&&) = delete;

  // What the planner chose, for the route's later launches.
  static void note_plan(std::initializer_list<std::pair<const char*, std::int64_t>> choices) {
    if (!recorder.is_on() || innermost == nullptr) return;
    std::string& plan = innermost->plan_ = {};
    for (const auto& [name, value] : choices)
      plan.append(plan.empty() ? 0 : 1, ' ').append(name).append("=").append(std::to_string(value));
  }

  static void describe(Launch& launch) {
    if (innermost == nullptr) return;
    launch.route = innermost->route_;
    launch.plan = innermost->plan_;
  }

 private:
  static inline thread_local RouteScope* innermost = nullptr;

  const char* route_;
  std::string plan_;
  RouteScope* outer_;
};

// The compiler writes "... [with auto Kernel = name; ...]".
inline std::string text_of(const KernelName& name) {
  const std::string_view rest = name.signature.substr(name.signature.find("= ") + 2);
  std::string text(rest.substr(0, rest.find_first_of(";]")));
  for (const std::string_view noise : {"foveal::", "gpu::", "{anonymous}::", "<unnamed>::"}) {
    for (auto at = text.find(noise); at != std::string::npos; at = text.find(noise))
      text.erase(at, noise.size());
  }
  return text;
}

inline void record(const KernelName& kernel, int blocks, int threads, int shared_bytes) {
  if (!recorder.is_on()) return;
  Launch launch{.kernel = text_of(kernel),
                .blocks = blocks,
                .threads = threads,
                .shared_bytes = shared_bytes};
  RouteScope::describe(launch);
  const std::scoped_lock lock(recorder.mutex);
  if (recorder.prints) {
    const std::string line = "foveal: " + launch.route + ": " + launch.kernel + " <<<" +
                             std::to_string(blocks) + ", " + std::to_string(threads) + ", " +
                             std::to_string(shared_bytes) + ">>> " + launch.plan + '\n';
    static_cast<void>(std::fputs(line.c_str(), stderr));
  }
  if (recorder.listeners > 0) recorder.launches.push_back(std::move(launch));
}

}  // namespace foveal::trace
