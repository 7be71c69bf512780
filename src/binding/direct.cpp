// Built-in functions that take plain torch tensors straight to an operation. They do what
// python/foveal and tvm-ffi do for such a call, in a third of the time.
//
//   direct(call, **more)              runs the operation, and returns True
//   direct(call, return_lse, **more)  allocates an attention's results, and returns them
//
// `call` is a dict. It and `more` hold the arguments under the names in the operation's table. For
// anything unusual it returns None, and has done nothing: the caller then goes the general way.
//
// One library serves every Python, so this uses the limited API, and of that no macro which reads
// an object's fields.
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "binding/errors.h"
#include "binding/exports.h"
#include "binding/operation.h"

namespace foveal::binding {
namespace {

constexpr std::size_t kMostFields = 64;

// What `Library` passes, in its order. These last as long as the process.
enum Known : std::uint8_t {
  kTensorType,
  kParameterType,
  kExchangeCapsule,
  kRequiresGrad,  // the descriptor
  kIsNeg,         // bound to some tensor
  kIsGradEnabled,
  kEmptyLike,
  kNewEmpty,
  kFloat32Keywords,
  kKnownCount
};
std::array<PyObject*, kKnownCount> known{};
const DLPackExchangeAPI* torch = nullptr;
// The C functions behind `requires_grad` and `is_neg`, since every tensor of every call is asked.
descrgetfunc get_requires_grad = nullptr;
PyCFunction is_neg = nullptr;

using Reference = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DecRef(object); })>;

PyObject* new_reference(PyObject* object) {
  Py_IncRef(object);
  return object;
}

// For comparing with an object that stays alive without this reference.
const void* identity(PyObject* reference) {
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
  const Reference arguments(PyTuple_New(std::ssize(shape) + 1));
  if (!arguments) return nullptr;
  Py_ssize_t place = 0;
  PyTuple_SetItem(arguments.get(), place, new_reference(like));
  for (const std::int64_t size : shape) {
    PyObject* const item = PyLong_FromLongLong(size);
    if (item == nullptr || PyTuple_SetItem(arguments.get(), ++place, item) != 0) return nullptr;
  }
  return PyObject_Call(known[kNewEmpty], arguments.get(), keywords);
}

// An operation's table, in Python's terms. A place that it lacks is `names.size()`.
struct Places {
  explicit Places(const Operation& operation) : function(operation.function) {
    for (const Field& field : operation.fields) {
      names.push_back(PyUnicode_InternFromString(std::string(field.name).c_str()));
      defaults.emplace_back().type_index = field.is_flag ? kTVMFFIBool : kTVMFFINone;
    }
    const auto place_of = [&](std::string_view name) -> std::size_t {
      return std::ranges::find(operation.fields, name, &Field::name) - operation.fields.begin();
    };
    v = std::min(place_of("v"), place_of("v_cache"));
    out = place_of("out");
    lse = place_of("lse");
  }

  Export* function;
  std::vector<PyObject*> names;  // interned, so their addresses tell them apart
  std::vector<TVMFFIAny> defaults;
  std::size_t v, out, lse;
};

// An operation's arguments. Tensors are borrowed, so their Python objects must outlive `run`.
class Call {
 public:
  explicit Call(const Places& places) : places_(places) {
    std::ranges::copy(places.defaults, values_.begin());
  }

  // False for a name or an object that needs the general way.
  bool set(PyObject* name, PyObject* object) {
    // Callers mostly keep to the table's order, so the search begins at the last name's place.
    const std::size_t count = places_.names.size();
    for (std::size_t tried = 0; tried < count; ++tried) {
      if (places_.names[place_] == name) return set_at(place_, object);
      if (++place_ == count) place_ = 0;
    }
    return object == Py_None;
  }

  [[nodiscard]] bool is_tensor(std::size_t place) const {
    return place < places_.names.size() && values_[place].type_index == kTVMFFIDLTensorPtr;
  }

  // Returns out, or (out, lse). A given `out` is used.
  PyObject* attend(bool return_lse) {
    // q and v must tell the results' shapes, and q their type: FP8 does not.
    const auto is_usual = [&](std::size_t place) {
      return is_tensor(place) && (tensors_[place].ndim == 3 || tensors_[place].ndim == 4);
    };
    if (!is_usual(0) || !is_usual(places_.v) || tensors_[0].dtype.bits <= 8) return decline();

    // An allocation that fails raises torch's own exception.
    const bool has_out = is_tensor(places_.out);
    Reference out(has_out ? new_reference(objects_[places_.out]) : new_out());
    if (!out) return nullptr;
    const Reference lse(return_lse ? new_lse() : nullptr);
    if (return_lse && !lse) return nullptr;
    if (!has_out && !set_tensor(places_.out, out.get())) return decline();
    if (lse && !set_tensor(places_.lse, lse.get())) return decline();
    if (!run()) return nullptr;
    return lse ? PyTuple_Pack(2, out.get(), lse.get()) : out.release();
  }

  // With torch's stream and allocator, and without the GIL. False with a Python exception set.
  [[nodiscard]] bool run() {
    const auto [device_type, device_id] = tensors_[0].device;
    void* stream = nullptr;
    if (device_type != kDLCPU && torch->current_work_stream(device_type, device_id, &stream) != 0) {
      return false;
    }
    const std::size_t count = places_.names.size();
    values_[count] = {};
    values_[count].type_index = kTVMFFIInt;
    values_[count].v_int64 = std::bit_cast<std::int64_t>(stream);
    DLPackManagedTensorAllocator previous_allocator = nullptr;
    TVMFFIEnvSetDLPackManagedTensorAllocator(torch->managed_tensor_allocator, 0,
                                             &previous_allocator);
    TVMFFIAny result{};
    PyThreadState* const thread = PyEval_SaveThread();
    const int status = call(*places_.function, values_.data(), count + 1, &result);
    PyEval_RestoreThread(thread);
    TVMFFIEnvSetDLPackManagedTensorAllocator(previous_allocator, 0, nullptr);
    if (status == 0) return true;
    const auto [kind, message] = RaisedError();
    PyObject* const type = PyDict_GetItemString(PyEval_GetBuiltins(), kind.c_str());
    PyErr_SetString(type != nullptr ? type : PyExc_RuntimeError, message.c_str());
    return false;
  }

  static PyObject* decline() {
    PyErr_Clear();
    return new_reference(Py_None);
  }

 private:
  bool set_at(std::size_t place, PyObject* object) {
    TVMFFIAny& value = values_[place] = {};
    if (object == Py_None) return true;
    if (object == Py_True || object == Py_False) {
      value.type_index = kTVMFFIBool;
      value.v_int64 = object == Py_True ? 1 : 0;
      return true;
    }
    const void* const type = identity(PyObject_Type(object));
    if (type == &PyLong_Type) {
      int overflow = 0;
      value.type_index = kTVMFFIInt;
      value.v_int64 = PyLong_AsLongLongAndOverflow(object, &overflow);
      return overflow == 0;
    }
    if (type == &PyFloat_Type) {
      value.type_index = kTVMFFIFloat;
      value.v_float64 = PyFloat_AsDouble(object);
      return true;
    }
    // DLPack would drop the sign of a lazily negated view.
    return (type == known[kTensorType] || type == known[kParameterType]) &&
           (identity(get_requires_grad(known[kRequiresGrad], object, nullptr)) == Py_False ||
            identity(PyObject_CallNoArgs(known[kIsGradEnabled])) == Py_False) &&
           identity(is_neg(object, nullptr)) == Py_False && set_tensor(place, object);
  }

  bool set_tensor(std::size_t place, PyObject* tensor) {
    objects_[place] = tensor;
    values_[place].type_index = kTVMFFIDLTensorPtr;
    values_[place].v_ptr = &tensors_[place];
    return torch->dltensor_from_py_object_no_sync(tensor, &tensors_[place]) == 0;
  }

  [[nodiscard]] std::span<const std::int64_t> shape(std::size_t place) const {
    return {tensors_[place].shape, static_cast<std::size_t>(tensors_[place].ndim)};
  }

  [[nodiscard]] PyObject* new_out() const {
    const std::span<const std::int64_t> q_shape = shape(0);
    const std::int64_t value_dim = shape(places_.v).back();
    if (q_shape.back() == value_dim && is_row_major(tensors_[0])) {
      return PyObject_CallFunctionObjArgs(known[kEmptyLike], objects_[0], nullptr);
    }
    std::array<std::int64_t, 4> out_shape{};
    std::ranges::copy(q_shape, out_shape.begin());
    out_shape[q_shape.size() - 1] = value_dim;
    return new_empty(objects_[0], std::span(out_shape).first(q_shape.size()), nullptr);
  }

  [[nodiscard]] PyObject* new_lse() const {
    return new_empty(objects_[0], shape(0).first(shape(0).size() - 1), known[kFloat32Keywords]);
  }

  const Places& places_;
  std::size_t place_ = 0;
  std::array<TVMFFIAny, kMostFields + 1> values_;  // and then the stream
  // Only at the places of tensors.
  std::array<PyObject*, kMostFields> objects_;
  std::array<DLTensor, kMostFields> tensors_;
};

PyObject* direct(PyObject* places, PyObject* const* arguments, Py_ssize_t count,
                 PyObject* keywords) {
  Call call(*static_cast<const Places*>(PyCapsule_GetPointer(places, nullptr)));
  bool is_plain = count > 0;
  const Py_ssize_t keyword_count = keywords == nullptr ? 0 : PyTuple_Size(keywords);
  for (Py_ssize_t index = 0; is_plain && index < keyword_count; ++index) {
    is_plain = call.set(PyTuple_GetItem(keywords, index), arguments[count + index]);
  }
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t next = 0; is_plain && PyDict_Next(arguments[0], &next, &name, &value) != 0;) {
    is_plain = call.set(name, value);
  }
  if (!is_plain || !call.is_tensor(0)) return Call::decline();
  if (count == 1) return call.run() ? new_reference(Py_True) : nullptr;
  const int return_lse = PyObject_IsTrue(arguments[1]);
  return return_lse < 0 ? nullptr : call.attend(return_lse != 0);
}

// False if this torch lacks something.
bool learn(PyObject* objects) {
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
    torch = api;
  }
  return torch != nullptr;
}

}  // namespace

// Returns an operation's built-in, or None if this torch cannot serve it. Python calls it through
// ctypes.
extern "C" TVM_FFI_DLL_EXPORT PyObject* foveal_direct_call(const char* name, PyObject* objects) {
  static std::map<std::string_view, Places> all_places;
  static PyMethodDef method{"direct",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(direct)),
                            METH_FASTCALL | METH_KEYWORDS, nullptr};
  const auto found = all_operations().find(name);
  if (found == all_operations().end() || found->second.fields.size() > kMostFields) {
    return PyErr_Format(PyExc_RuntimeError, "%s has no table that a direct call can hold", name);
  }
  if (torch == nullptr && !learn(objects)) return Call::decline();
  Places& places = all_places.try_emplace(found->first, found->second).first->second;
  const Reference capsule(PyCapsule_New(&places, nullptr, nullptr));
  return capsule ? PyCFunction_NewEx(&method, capsule.get(), nullptr) : nullptr;
}

}  // namespace foveal::binding
