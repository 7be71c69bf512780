#include "binding/errors.h"

#include <tvm/ffi/c_api.h>

#include <new>
#include <string_view>

#include "foveal/error.h"

namespace foveal::binding {
namespace {

constexpr int kRaised = -1;

std::string_view python_name(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::value:
      return "ValueError";
    case ErrorKind::type:
      return "TypeError";
    case ErrorKind::not_implemented:
      return "NotImplementedError";
    case ErrorKind::runtime:
      break;
  }
  return "RuntimeError";
}

// With no native backtrace: collecting one is slow, and the message says all that a user needs.
int raise(std::string_view kind, std::string_view message) {
  const TVMFFIByteArray kind_bytes{kind.data(), kind.size()};
  const TVMFFIByteArray message_bytes{message.data(), message.size()};
  const TVMFFIByteArray backtrace{"", 0};
  TVMFFIObjectHandle error = nullptr;
  if (TVMFFIErrorCreate(&kind_bytes, &message_bytes, &backtrace, &error) == 0) {
    TVMFFIErrorSetRaised(error);
    TVMFFIObjectDecRef(error);
  }
  return kRaised;
}

}  // namespace

RaisedError::RaisedError() {
  TVMFFIObjectHandle raised = nullptr;
  TVMFFIErrorMoveFromRaised(&raised);
  if (raised == nullptr) return;
  const TVMFFIErrorCell& error = *TVMFFIErrorGetCellPtr(raised);
  kind.assign(error.kind.data, error.kind.size);
  message.assign(error.message.data, error.message.size);
  TVMFFIObjectDecRef(raised);
}

int raise_current_exception() noexcept {
  try {
    throw;
  } catch (const AlreadyRaised&) {
    return kRaised;
  } catch (const Error& error) {
    return raise(python_name(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return raise("MemoryError", "foveal ran out of host memory");
  } catch (const std::exception& error) {
    return raise("RuntimeError", error.what());
  } catch (...) {
    return raise("RuntimeError", "an unknown C++ exception");
  }
}

}  // namespace foveal::binding
