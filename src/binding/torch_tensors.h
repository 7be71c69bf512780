// Reads and allocates torch's tensors without linking to torch. The caller holds the GIL.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <span>

#include "binding/python_objects.h"

namespace foveal::binding::torch {

// Takes the tuple that python/foveal/_library.py makes. False if this torch lacks something. The
// other functions need it to have succeeded.
bool learn(PyObject* objects);

const DLPackExchangeAPI& exchange();

// Whether `object`, of this type, is a tensor that DLPack describes in full and autograd ignores.
bool is_plain_tensor(PyObject* object, const void* type);

// A tensor on `device`, which is that of `like`, with the type of `like` or else fp32. Null with
// torch's own exception set.
PyObject* new_tensor(PyObject* like, DLDevice device, std::span<const std::int64_t> shape,
                     std::span<const std::int64_t> strides, bool is_float32);

}  // namespace foveal::binding::torch
