#pragma once

#include <sstream>

#include "foveal/error.h"

namespace foveal {

// Throws the parts, joined, as an Error. A check that passes builds no string.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(kind, message.str());
}

}  // namespace foveal
