// The functions that python/foveal calls. Arguments are positional, in the order they are read.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>

#include "binding/arguments.h"
#include "binding/errors.h"

namespace foveal::binding {

using Export = void(Arguments&, TVMFFIAny&);

// For direct.cpp, which drops any error and has Python repeat the call the general way. A
// `PendingError` would not come twice, so this keeps it for that second call.
int call(Export& function, const TVMFFIAny* values, std::int32_t count, TVMFFIAny* result);

// The general way.
int call_and_raise(Export& function, const TVMFFIAny* values, std::int32_t count,
                   TVMFFIAny* result);

// Those that direct.cpp calls too. It knows the places of their q, v, out and lse.
Export attention;
Export paged_attention;
Export select_blocks;
Export rank_blocks;
Export append_kv;

}  // namespace foveal::binding

// tvm-ffi finds a module's function by this prefix.
#define FOVEAL_EXPORT(name)                                                                   \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* values, \
                                                     std::int32_t count, TVMFFIAny* result) { \
    return call_and_raise(name, values, count, result);                                       \
  }
