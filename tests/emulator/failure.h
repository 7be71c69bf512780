#pragma once

#include <sstream>
#include <string>

#include "foveal/error.h"

namespace foveal::emulator {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Ends the launch. The scheduler adds which thread was running.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(ErrorKind::runtime, join(parts...));
}

}  // namespace foveal::emulator
