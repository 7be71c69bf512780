#include "foveal/trace.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <mutex>
#include <string>
#include <vector>

#include "core/fail.h"
#include "core/kernel_name.h"
#include "core/trace.h"

namespace foveal {

using trace::recorder;

std::size_t start_trace() {
  const std::scoped_lock lock(recorder.mutex);
  ++recorder.listeners;
  return recorder.launches.size();
}

std::vector<Launch> stop_trace(std::size_t mark) {
  const std::scoped_lock lock(recorder.mutex);
  if (recorder.listeners == 0 || mark > recorder.launches.size())
    fail(ErrorKind::value, "mark is ", mark, ", but must come from a start_trace that is running");
  std::vector<Launch> launches(recorder.launches.begin() + static_cast<std::ptrdiff_t>(mark),
                               recorder.launches.end());
  if (--recorder.listeners == 0) recorder.launches = {};
  return launches;
}

std::vector<std::string> compiled_kernels() {
  std::vector<std::string> names;
  for (const auto* name = trace::KernelName::last; name != nullptr; name = name->previous)
    names.push_back(trace::text_of(*name));
  std::ranges::sort(names);
  return names;
}

}  // namespace foveal
