#include "binding/torch_tensors.h"

#include <tvm/ffi/c_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "binding/python_objects.h"

namespace foveal::binding::torch {
namespace {

// What `Library` passes, in its order. These last as long as the process.
enum Known : std::uint8_t {
  kTensorType,
  kParameterType,
  kExchangeCapsule,
  kRequiresGrad,  // the descriptor
  kIsNeg,         // bound to some tensor
  kIsGradEnabled,
  kDtypeName,
  kFloat32,
  kEmptyBeside,  // (shape, strides, dtype, like)
  // Each of these may be None. The first two take (shape, strides, dtype).
  kEmptyOnCpu,
  kEmptyOnCurrentGpu,
  kCurrentGpu,
  kKnownCount
};
std::array<PyObject*, kKnownCount> known{};
const DLPackExchangeAPI* exchange_api = nullptr;
// The C functions behind `requires_grad` and `is_neg`, since every tensor of every call is asked.
descrgetfunc get_requires_grad = nullptr;
PyCFunction is_neg = nullptr;

Reference tuple_of(std::span<const std::int64_t> values) {
  Reference tuple(PyTuple_New(std::ssize(values)));
  if (!tuple) return nullptr;
  Py_ssize_t place = 0;
  for (const std::int64_t value : values) {
    PyObject* const item = PyLong_FromLongLong(value);
    if (item == nullptr || PyTuple_SetItem(tuple.get(), place++, item) != 0) return nullptr;
  }
  return tuple;
}

// The allocator of torch's compiled graphs, which skips the dispatcher, or else None.
PyObject* quick_allocator(DLDevice device) {
  if (device.device_type == kDLCPU) return known[kEmptyOnCpu];
  if (device.device_type != kDLCUDA || known[kCurrentGpu] == Py_None) return Py_None;
  const Reference current(PyObject_CallNoArgs(known[kCurrentGpu]));
  if (!current) PyErr_Clear();
  const bool is_current = current && PyLong_AsLong(current.get()) == device.device_id;
  return is_current ? known[kEmptyOnCurrentGpu] : Py_None;
}

}  // namespace

bool learn(PyObject* objects) {
  if (exchange_api != nullptr) return true;
  for (std::size_t index = 0; index < known.size(); ++index) {
    known[index] = new_reference(PyTuple_GetItem(objects, static_cast<Py_ssize_t>(index)));
  }
  const Reference descriptor_type(PyObject_Type(known[kRequiresGrad]));
  get_requires_grad = reinterpret_cast<descrgetfunc>(
      PyType_GetSlot(reinterpret_cast<PyTypeObject*>(descriptor_type.get()), Py_tp_descr_get));
  is_neg = PyCFunction_GetFunction(known[kIsNeg]);
  const auto* const api = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_GetPointer(known[kExchangeCapsule], "dlpack_exchange_api"));
  if (api != nullptr && api->header.version.major == DLPACK_MAJOR_VERSION &&
      api->dltensor_from_py_object_no_sync != nullptr && get_requires_grad != nullptr &&
      PyCFunction_GetFlags(known[kIsNeg]) == METH_NOARGS) {
    exchange_api = api;
  }
  return exchange_api != nullptr;
}

const DLPackExchangeAPI& exchange() { return *exchange_api; }

// DLPack would drop the sign of a lazily negated view.
bool is_plain_tensor(PyObject* object, const void* type) {
  return (type == known[kTensorType] || type == known[kParameterType]) &&
         (identity(get_requires_grad(known[kRequiresGrad], object, nullptr)) == Py_False ||
          identity(PyObject_CallNoArgs(known[kIsGradEnabled])) == Py_False) &&
         identity(is_neg(object, nullptr)) == Py_False;
}

PyObject* new_tensor(PyObject* like, DLDevice device, std::span<const std::int64_t> shape,
                     std::span<const std::int64_t> strides, bool is_float32) {
  const Reference dtype(is_float32 ? new_reference(known[kFloat32])
                                   : PyObject_GetAttr(like, known[kDtypeName]));
  const Reference sizes = dtype ? tuple_of(shape) : nullptr;
  const Reference steps = sizes ? tuple_of(strides) : nullptr;
  if (!steps) return nullptr;
  if (PyObject* const quick = quick_allocator(device); quick != Py_None) {
    return PyObject_CallFunctionObjArgs(quick, sizes.get(), steps.get(), dtype.get(), nullptr);
  }
  return PyObject_CallFunctionObjArgs(known[kEmptyBeside], sizes.get(), steps.get(), dtype.get(),
                                      like, nullptr);
}

}  // namespace foveal::binding::torch
