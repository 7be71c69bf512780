// Built-in functions that take plain torch tensors straight to an export. They do what
// python/foveal and tvm-ffi do for such a call, in less than half the time.
//
// Each has its export's arguments, up to the context. For anything unusual, and for any error, it
// returns None: the caller then goes the general way, which serves that call or explains it.
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "binding/exports.h"
#include "binding/python_abi.h"

namespace foveal::binding {
namespace {

// Places among an attention's arguments. Any export's first is a tensor on the call's device.
constexpr std::size_t kQ = 0;
constexpr std::size_t kV = 2;
constexpr std::size_t kMostArguments = 20;

// What `Library` passes, in its order. These last as long as the process.
enum Known : std::uint8_t {
  kNone,
  kTrue,
  kFalse,
  kIntType,
  kFloatType,
  kTensorType,
  kExchangeCapsule,
  kRequiresGrad,  // the descriptor
  kIsNeg,         // bound to some tensor
  kEmptyLike,
  kNewEmpty,
  kFloat32Keywords,
  kKnownCount
};
std::array<PyObject*, kKnownCount> known{};
const DLPackExchangeAPI* torch = nullptr;
// The C functions behind those two, since every tensor of every call is asked.
PyDescriptorGet get_requires_grad = nullptr;
PyCFunction is_neg = nullptr;

PyObject* new_reference(PyObject* object) {
  Py_IncRef(object);
  return object;
}

// For comparing with a known object, which stays alive without this reference.
const PyObject* identity(PyObject* reference) {
  Py_DecRef(reference);
  return reference;
}

bool is_row_major(const DLTensor& tensor) {
  std::int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

// like.new_empty(*shape, **keywords)
PyObject* new_empty(PyObject* like, std::span<const std::int64_t> shape, PyObject* keywords) {
  PyObject* const arguments = PyTuple_New(std::ssize(shape) + 1);
  if (arguments == nullptr) return nullptr;
  PyTuple_SetItem(arguments, 0, new_reference(like));
  bool complete = true;
  for (std::ptrdiff_t axis = 0; axis < std::ssize(shape) && complete; ++axis) {
    PyObject* const extent = PyLong_FromLongLong(shape[static_cast<std::size_t>(axis)]);
    complete = extent != nullptr && PyTuple_SetItem(arguments, axis + 1, extent) == 0;
  }
  PyObject* const result =
      complete ? PyObject_Call(known[kNewEmpty], arguments, keywords) : nullptr;
  Py_DecRef(arguments);
  return result;
}

// The export's arguments. Tensors are borrowed, so their Python objects must outlive `run`.
class Call {
 public:
  // False for an object that needs the general way.
  bool set(std::size_t index, PyObject* object) {
    TVMFFIAny& value = values_[index] = {};
    if (object == known[kNone]) return true;
    if (object == known[kTrue] || object == known[kFalse]) {
      value.type_index = kTVMFFIBool;
      value.v_int64 = object == known[kTrue] ? 1 : 0;
      return true;
    }
    const PyObject* const type = identity(PyObject_Type(object));
    if (type == known[kIntType]) {
      int overflow = 0;
      value.type_index = kTVMFFIInt;
      value.v_int64 = PyLong_AsLongLongAndOverflow(object, &overflow);
      return overflow == 0;
    }
    if (type == known[kFloatType]) {
      value.type_index = kTVMFFIFloat;
      value.v_float64 = PyFloat_AsDouble(object);
      return true;
    }
    // DLPack would drop the sign of a lazily negated view.
    return type == known[kTensorType] &&
           identity(get_requires_grad(known[kRequiresGrad], object, nullptr)) == known[kFalse] &&
           identity(is_neg(object, nullptr)) == known[kFalse] && set_tensor(index, object);
  }

  // For a tensor that is known to be plain.
  bool set_tensor(std::size_t index, PyObject* tensor) {
    TVMFFIAny& value = values_[index] = {};
    value.type_index = kTVMFFIDLTensorPtr;
    value.v_ptr = &tensors_[index];
    return torch->dltensor_from_py_object_no_sync(tensor, &tensors_[index]) == 0;
  }

  // All of the caller's arguments.
  bool set_all(std::span<PyObject* const> objects) {
    if (objects.empty() || objects.size() > kMostArguments) return false;
    count_ = static_cast<std::int32_t>(objects.size());
    for (std::size_t index = 0; index < objects.size(); ++index) {
      if (!set(index, objects[index])) return false;
    }
    return values_[kQ].type_index == kTVMFFIDLTensorPtr;
  }

  // Whether q and v tell the results' shapes, and q their type: FP8 does not.
  [[nodiscard]] bool has_usual_inputs() const {
    const auto is_usual = [&](std::size_t index) {
      const DLTensor& tensor = tensors_[index];
      return values_[index].type_index == kTVMFFIDLTensorPtr &&
             (tensor.ndim == 3 || tensor.ndim == 4);
    };
    return is_usual(kQ) && is_usual(kV) && tensors_[kQ].dtype.bits > 8;
  }

  [[nodiscard]] PyObject* new_out(PyObject* q) const {
    const std::span<const std::int64_t> q_shape = shape(kQ);
    const std::int64_t value_dim = shape(kV).back();
    if (q_shape.back() == value_dim && is_row_major(tensors_[kQ])) {
      return PyObject_CallFunctionObjArgs(known[kEmptyLike], q, nullptr);
    }
    std::array<std::int64_t, 4> out_shape{};
    std::ranges::copy(q_shape, out_shape.begin());
    out_shape[q_shape.size() - 1] = value_dim;
    return new_empty(q, std::span(out_shape).first(q_shape.size()), nullptr);
  }

  [[nodiscard]] PyObject* new_lse(PyObject* q) const {
    return new_empty(q, shape(kQ).first(shape(kQ).size() - 1), known[kFloat32Keywords]);
  }

  // With torch's stream and allocator, and without the GIL. False if the export refused.
  [[nodiscard]] bool run(Export& function) const {
    const auto [device_type, device_id] = tensors_[kQ].device;
    const bool has_stream = device_type != kDLCPU;
    void* stream = nullptr;
    void* previous_stream = nullptr;
    if (has_stream && (torch->current_work_stream(device_type, device_id, &stream) != 0 ||
                       TVMFFIEnvSetStream(device_type, device_id, stream, &previous_stream) != 0)) {
      return false;
    }
    DLPackManagedTensorAllocator previous_allocator = nullptr;
    TVMFFIEnvSetDLPackManagedTensorAllocator(torch->managed_tensor_allocator, 0,
                                             &previous_allocator);
    TVMFFIAny result{};
    PyThreadState* const thread = PyEval_SaveThread();
    const int status = call(function, values_.data(), count_, &result);
    PyEval_RestoreThread(thread);
    TVMFFIEnvSetDLPackManagedTensorAllocator(previous_allocator, 0, nullptr);
    if (has_stream) TVMFFIEnvSetStream(device_type, device_id, previous_stream, nullptr);
    return status == 0;
  }

 private:
  [[nodiscard]] std::span<const std::int64_t> shape(std::size_t index) const {
    return {tensors_[index].shape, static_cast<std::size_t>(tensors_[index].ndim)};
  }

  std::int32_t count_ = 0;

  // Filled by `set`.
  std::array<TVMFFIAny, kMostArguments> values_;
  std::array<DLTensor, kMostArguments> tensors_;
};

PyObject* decline() {
  PyErr_Clear();
  TVMFFIObjectHandle error = nullptr;
  TVMFFIErrorMoveFromRaised(&error);
  if (error != nullptr) TVMFFIObjectDecRef(error);
  return new_reference(known[kNone]);
}

// Returns True.
template <Export& kExport>
PyObject* forward(PyObject* /*self*/, PyObject* const* arguments, std::ptrdiff_t given) {
  Call call;
  const bool ran = call.set_all({arguments, static_cast<std::size_t>(given)}) && call.run(kExport);
  return ran ? new_reference(known[kTrue]) : decline();
}

// None for `out`, or True for `lse`, has it allocated. Returns out, or (out, lse) if it allocated
// `lse`.
template <Export& kExport, std::size_t kOut, std::size_t kLse>
PyObject* attend(PyObject* /*self*/, PyObject* const* arguments, std::ptrdiff_t given) {
  static_assert(kV < kOut && kOut < kLse);
  const auto count = static_cast<std::size_t>(given);
  Call call;
  if (count <= kLse || !call.set_all({arguments, count}) || !call.has_usual_inputs()) {
    return decline();
  }

  // An allocation that fails raises torch's own exception.
  const bool makes_out = arguments[kOut] == known[kNone];
  const bool makes_lse = arguments[kLse] == known[kTrue];
  PyObject* const out = makes_out ? call.new_out(arguments[kQ]) : new_reference(arguments[kOut]);
  if (out == nullptr) return nullptr;
  PyObject* const lse = makes_lse ? call.new_lse(arguments[kQ]) : nullptr;
  PyObject* result = nullptr;
  if (!makes_lse || lse != nullptr) {
    const bool ready =
        (!makes_out || call.set_tensor(kOut, out)) && (!makes_lse || call.set_tensor(kLse, lse));
    if (!ready || !call.run(kExport)) {
      result = decline();
    } else {
      result = makes_lse ? PyTuple_Pack(2, out, lse) : new_reference(out);
    }
  }
  Py_DecRef(lse);
  Py_DecRef(out);
  return result;
}

bool find_queries() {
  PyObject* const descriptor_type = PyObject_Type(known[kRequiresGrad]);
  get_requires_grad =
      reinterpret_cast<PyDescriptorGet>(PyType_GetSlot(descriptor_type, kPyDescriptorGetSlot));
  Py_DecRef(descriptor_type);
  if (PyCFunction_GetFlags(known[kIsNeg]) != PyMethodDef::kNoArguments) return false;
  is_neg = PyCFunction_GetFunction(known[kIsNeg]);
  return get_requires_grad != nullptr;
}

std::array methods{
    PyMethodDef{"attention", attend<attention, 3, 10>, PyMethodDef::kFastCall, nullptr},
    PyMethodDef{"paged_attention", attend<paged_attention, 11, 12>, PyMethodDef::kFastCall,
                nullptr},
    PyMethodDef{"select_blocks", forward<select_blocks>, PyMethodDef::kFastCall, nullptr},
    PyMethodDef{"rank_blocks", forward<rank_blocks>, PyMethodDef::kFastCall, nullptr},
    PyMethodDef{"append_kv", forward<append_kv>, PyMethodDef::kFastCall, nullptr}};

}  // namespace

// Returns an export's built-in, or None if this torch cannot serve it. Python calls it through
// ctypes.
extern "C" TVM_FFI_DLL_EXPORT PyObject* foveal_direct_call(const char* name, PyObject* objects) {
  if (torch == nullptr) {
    for (std::size_t index = 0; index < known.size(); ++index) {
      known[index] = new_reference(PyTuple_GetItem(objects, static_cast<std::ptrdiff_t>(index)));
    }
    const auto* const table = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(known[kExchangeCapsule], "dlpack_exchange_api"));
    if (table == nullptr || table->header.version.major != DLPACK_MAJOR_VERSION ||
        table->dltensor_from_py_object_no_sync == nullptr || !find_queries()) {
      return decline();
    }
    torch = table;
  }
  for (PyMethodDef& method : methods) {
    if (std::string_view(method.name) == name) {
      return PyCMethod_New(&method, nullptr, nullptr, nullptr);
    }
  }
  return decline();
}

}  // namespace foveal::binding
