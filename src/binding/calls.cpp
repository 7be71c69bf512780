// Runs an export, for a caller that takes no exception.
#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <utility>

#include "binding/arguments.h"
#include "binding/errors.h"
#include "binding/exports.h"
#include "foveal/pending_errors.h"

namespace foveal::binding {
namespace {

thread_local std::exception_ptr kept_error;

void run(Export& function, const TVMFFIAny* values, std::int32_t count, TVMFFIAny* result) {
  if (kept_error) std::rethrow_exception(std::exchange(kept_error, nullptr));
  Arguments arguments({values, static_cast<std::size_t>(count)});
  function(arguments, *result);
}

}  // namespace

int call(Export& function, const TVMFFIAny* values, std::int32_t count, TVMFFIAny* result) {
  try {
    run(function, values, count, result);
    return 0;
  } catch (const PendingError&) {
    kept_error = std::current_exception();
    return raise_current_exception();
  } catch (...) {
    return raise_current_exception();
  }
}

int call_and_raise(Export& function, const TVMFFIAny* values, std::int32_t count,
                   TVMFFIAny* result) {
  try {
    run(function, values, count, result);
    return 0;
  } catch (...) {
    return raise_current_exception();
  }
}

}  // namespace foveal::binding
