// The functions that python/foveal calls. Arguments are positional, in the order they are read.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "binding/arguments.h"
#include "binding/errors.h"

namespace foveal::binding {

using Export = void(Arguments&, TVMFFIAny&);

// Runs an export for a caller that takes no exception, and returns tvm-ffi's status.
inline int call(Export& function, const TVMFFIAny* values, std::size_t count, TVMFFIAny* result) {
  try {
    Arguments arguments({values, count});
    function(arguments, *result);
    return 0;
  } catch (...) {
    return raise_current_exception();
  }
}

inline void set_string(TVMFFIAny& result, std::string_view text) {
  const TVMFFIByteArray bytes{text.data(), text.size()};
  check(TVMFFIStringFromByteArray(&bytes, &result));
}

}  // namespace foveal::binding

// tvm-ffi finds a module's function by this prefix.
#define FOVEAL_EXPORT_AS(name, function)                                                      \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* values, \
                                                     std::int32_t count, TVMFFIAny* result) { \
    return call(function, values, static_cast<std::size_t>(count), result);                   \
  }
#define FOVEAL_EXPORT(name) FOVEAL_EXPORT_AS(name, name)
