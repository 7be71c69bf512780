// Built-in functions that take plain torch tensors straight to an operation. They do what
// python/foveal and tvm-ffi do for such a call, in a third of the time.
//
//   direct(call, **more)                    runs the operation, and returns True
//   direct(call, both, manner=0, **more)    allocates the results too, and returns them
//
// `call` is a dict. It and `more` hold the arguments under the names in the operation's table.
// Attention returns out, or with `both` (out, lse), and its backward pass (d_q, d_k, d_v). The
// delta rule returns (out, None), or with `both` (out, final state). For anything unusual a
// built-in returns None, and has done nothing: the caller then goes the general way.
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "binding/arguments.h"
#include "binding/errors.h"
#include "binding/exports.h"
#include "binding/operation.h"
#include "binding/python_objects.h"
#include "binding/torch_tensors.h"
#include "foveal/error.h"
#include "foveal/pending_errors.h"

namespace foveal::binding {
namespace {

constexpr std::size_t kMostFields = 64;

// The bits of `manner`, as in python/foveal/_library.py.
constexpr long kTentative = 1;   // arguments that the operation refuses count as unusual
constexpr long kTransposed = 2;  // attention has heads before tokens, and a state K before V

constexpr int kTokens = 1;  // the axis of attention's arrays

using Axes = std::array<std::int64_t, 4>;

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
    k = place_of("k");
    v = std::min(place_of("v"), place_of("v_cache"));
    out = place_of("out");
    lse = place_of("lse");
    d_out = place_of("d_out");
    d_q = place_of("d_q");
    cu_seqlens = place_of("cu_seqlens");
    state = place_of("state");
    state_slots = place_of("state_slots");
    final_state = place_of("final_state");
  }

  Export* function;
  std::vector<PyObject*> names;  // interned, so their addresses tell them apart
  std::vector<TVMFFIAny> defaults;
  std::size_t k, v, out, lse, d_out, d_q, cu_seqlens, state, state_slots, final_state;
};

PyObject* decline() {
  PyErr_Clear();
  return new_reference(Py_None);
}

// An operation's arguments. Tensors are borrowed, so their Python objects must outlive `run`.
class Call {
 public:
  Call(const Places& places, long manner) : places_(places), manner_(manner) {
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

  PyObject* run_with_results(bool both) {
    // q and v must tell the results' shapes and types: FP8 does not.
    if (!has_rows(0) || !has_rows(places_.v) || tensors_[0].dtype.bits <= 8) return decline();
    if (places_.d_q < places_.names.size()) return differentiate();
    return places_.lse < places_.names.size() ? attend(both) : advance_states(both);
  }

  // With torch's stream and allocator, and without the GIL. It returns `results`, or None, or null
  // with a Python exception set.
  PyObject* run(Reference results) {
    if (!results) return nullptr;
    const DLPackExchangeAPI& api = torch::exchange();
    const auto [device_type, device_id] = tensors_[0].device;
    void* stream = nullptr;
    if (device_type != kDLCPU && api.current_work_stream(device_type, device_id, &stream) != 0) {
      return nullptr;
    }
    TVMFFIAny& address = values_[places_.names.size()] = {};
    address.type_index = kTVMFFIInt;
    address.v_int64 = std::bit_cast<std::int64_t>(stream);
    DLPackManagedTensorAllocator previous_allocator = nullptr;
    TVMFFIEnvSetDLPackManagedTensorAllocator(api.managed_tensor_allocator, 0, &previous_allocator);
    PyThreadState* const thread = PyEval_SaveThread();
    const Outcome outcome = call_operation();
    PyEval_RestoreThread(thread);
    TVMFFIEnvSetDLPackManagedTensorAllocator(previous_allocator, 0, nullptr);
    if (outcome == Outcome::done) return results.release();
    const auto [kind, message] = RaisedError();
    if (outcome == Outcome::refused && (manner_ & kTentative) != 0) return decline();
    PyObject* const type = PyDict_GetItemString(PyEval_GetBuiltins(), kind.c_str());
    PyErr_SetString(type != nullptr ? type : PyExc_RuntimeError, message.c_str());
    return nullptr;
  }

 private:
  enum class Outcome : std::uint8_t { done, refused, failed };

  // Unless it is done, it leaves a raised error.
  Outcome call_operation() noexcept {
    try {
      Arguments arguments({values_.data(), places_.names.size() + 1});
      TVMFFIAny result{};
      places_.function(arguments, result);
      return Outcome::done;
    } catch (const Error& error) {
      raise_current_exception();
      // A pending error is about another call, and a second try would not raise it again.
      const bool is_pending = dynamic_cast<const PendingError*>(&error) != nullptr;
      return is_pending || error.kind() == ErrorKind::runtime ? Outcome::failed : Outcome::refused;
    } catch (...) {
      raise_current_exception();
      return Outcome::failed;
    }
  }

  // A given `out` is used.
  PyObject* attend(bool return_lse) {
    const bool has_out = is_tensor(places_.out);
    if (is_transposed() && (has_out || !transpose(0, kTokens) || !transpose(places_.k, kTokens) ||
                            !transpose(places_.v, kTokens))) {
      return decline();
    }
    const DLTensor& q = tensors_[0];
    Axes shape = shape_of(0);
    shape[q.ndim - 1] = size_from_end(places_.v, 1);
    Reference out(has_out ? new_reference(objects_[places_.out]) : nullptr);
    if (is_transposed()) {  // it lies as q does
      out = allocate(places_.out, 0, {shape, q.ndim, kTokens, has_heads_first(0)});
    } else if (!has_out) {
      out = allocate(places_.out, 0, {shape, q.ndim});
    }
    if (!out || !return_lse) return run(std::move(out));
    const Reference lse = allocate(places_.lse, kFloat32, {shape, q.ndim - 1});
    return lse ? run(Reference(PyTuple_Pack(2, out.get(), lse.get()))) : nullptr;
  }

  // d_k and d_v follow d_q in the table. If transposed, each lies as its input does.
  PyObject* differentiate() {
    const std::array inputs{std::size_t{0}, places_.k, places_.v};
    if (!has_rows(places_.k)) return decline();
    for (const std::size_t place : {inputs[0], inputs[1], inputs[2], places_.out, places_.d_out}) {
      if (is_transposed() && !transpose(place, kTokens)) return decline();
    }
    std::array<Reference, 3> gradients;
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const std::size_t input = inputs[index];
      Layout layout{shape_of(input), tensors_[input].ndim};
      if (is_transposed()) layout = {layout.shape, layout.rank, kTokens, has_heads_first(input)};
      gradients[index] = allocate(places_.d_q + index, input, layout);
      if (!gradients[index]) return nullptr;
    }
    return run(
        Reference(PyTuple_Pack(3, gradients[0].get(), gradients[1].get(), gradients[2].get())));
  }

  PyObject* advance_states(bool output_final_state) {
    constexpr int kValues = 2;
    const bool is_pool = is_tensor(places_.state_slots);
    const bool is_packed = is_tensor(places_.cu_seqlens);
    if (tensors_[0].ndim != (is_packed ? 3 : 4) ||
        (is_packed && tensors_[places_.cu_seqlens].ndim != 1)) {
      return decline();
    }
    if (is_tensor(places_.state) ? is_transposed() && !transpose(places_.state, kValues)
                                 : is_pool) {
      return decline();
    }
    const std::size_t v = places_.v;
    const Reference out = allocate(places_.out, v, {shape_of(v), tensors_[v].ndim});
    if (!out) return nullptr;

    Reference state;
    if (!output_final_state) {
      state.reset(new_reference(Py_None));
    } else if (is_pool) {
      state.reset(new_reference(objects_[places_.state]));
      values_[places_.final_state] = values_[places_.state];
    } else {
      const std::int64_t count =
          is_packed ? std::max<std::int64_t>(tensors_[places_.cu_seqlens].shape[0] - 1, 0)
                    : tensors_[0].shape[0];
      const Axes shape{count, size_from_end(v, 2), size_from_end(v, 1), size_from_end(0, 1)};
      const Layout layout = is_transposed() ? Layout{shape, 4, kValues, true} : Layout{shape, 4};
      state = allocate(places_.final_state, kFloat32, layout);
    }
    return state ? run(Reference(PyTuple_Pack(2, out.get(), state.get()))) : nullptr;
  }

  // Of a result, which has no gaps.
  struct Layout {
    Axes shape;  // as the operation sees it
    int rank;
    int transposed_axis = -1;      // Python sees this axis and the next in the other order
    bool lies_transposed = false;  // and so does memory
  };

  // In place of an argument whose type a result takes.
  static constexpr std::size_t kFloat32 = kMostFields;

  // Makes a new tensor the argument at `place`. Null with a Python exception set.
  Reference allocate(std::size_t place, std::size_t typed_like, Layout layout) {
    auto& [shape, rank, transposed_axis, lies_transposed] = layout;
    const auto swap_axes = [&](Axes& values) {
      std::swap(values[layout.transposed_axis], values[layout.transposed_axis + 1]);
    };
    if (lies_transposed) swap_axes(shape);
    Axes strides{};
    std::uint64_t stride = 1;  // if this wraps, torch refuses the shape
    for (int axis = rank - 1; axis >= 0; --axis) {
      strides[axis] = static_cast<std::int64_t>(stride);
      stride *= std::max<std::int64_t>(shape[axis], 1);
    }
    if (transposed_axis >= 0 && !lies_transposed) {
      swap_axes(shape);
      swap_axes(strides);
    }
    const bool is_float32 = typed_like == kFloat32;
    const std::size_t like = is_float32 ? 0 : typed_like;
    Reference tensor(torch::new_tensor(objects_[like], tensors_[like].device,
                                       std::span(shape).first(rank), std::span(strides).first(rank),
                                       is_float32));
    if (!tensor || !set_tensor(place, tensor.get())) return nullptr;
    if (transposed_axis >= 0) transpose(place, transposed_axis);
    return tensor;
  }

  // Swaps `axis` and the next. False unless the argument is a tensor with four axes.
  bool transpose(std::size_t place, int axis) {
    if (!is_tensor(place) || tensors_[place].ndim != 4) return false;
    DLTensor& tensor = tensors_[place];
    const auto swapped = [&](const std::int64_t* values, Axes& copy) {
      std::copy_n(values, copy.size(), copy.begin());
      std::swap(copy[axis], copy[axis + 1]);
      return copy.data();
    };
    tensor.shape = swapped(tensor.shape, shapes_[place]);
    tensor.strides = swapped(tensor.strides, strides_[place]);
    return true;
  }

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
    return torch::is_plain_tensor(object, type) && set_tensor(place, object);
  }

  bool set_tensor(std::size_t place, PyObject* tensor) {
    objects_[place] = tensor;
    values_[place].type_index = kTVMFFIDLTensorPtr;
    values_[place].v_ptr = &tensors_[place];
    return torch::exchange().dltensor_from_py_object_no_sync(tensor, &tensors_[place]) == 0;
  }

  [[nodiscard]] bool is_transposed() const { return (manner_ & kTransposed) != 0; }

  [[nodiscard]] bool has_rows(std::size_t place) const {
    return is_tensor(place) && (tensors_[place].ndim == 3 || tensors_[place].ndim == 4);
  }

  // These three are for an argument that `has_rows`.
  [[nodiscard]] bool has_heads_first(std::size_t place) const {
    const std::int64_t* const strides = tensors_[place].strides;
    return std::abs(strides[kTokens + 1]) > std::abs(strides[kTokens]);
  }

  [[nodiscard]] Axes shape_of(std::size_t place) const {
    Axes shape{};
    std::copy_n(tensors_[place].shape, tensors_[place].ndim, shape.begin());
    return shape;
  }

  [[nodiscard]] std::int64_t size_from_end(std::size_t place, int axis) const {
    return tensors_[place].shape[tensors_[place].ndim - axis];
  }

  const Places& places_;
  long manner_;
  std::size_t place_ = 0;
  std::array<TVMFFIAny, kMostFields + 1> values_;  // and then the stream
  // Only at the places of tensors.
  std::array<PyObject*, kMostFields> objects_;
  std::array<DLTensor, kMostFields> tensors_;
  // Only at the places of transposed ones.
  std::array<Axes, kMostFields> shapes_;
  std::array<Axes, kMostFields> strides_;
};

PyObject* direct(PyObject* places, PyObject* const* arguments, Py_ssize_t count,
                 PyObject* keywords) {
  Call call(*static_cast<const Places*>(PyCapsule_GetPointer(places, nullptr)),
            count > 2 ? PyLong_AsLong(arguments[2]) : 0);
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
  if (!is_plain || !call.is_tensor(0)) return decline();
  if (count == 1) return call.run(Reference(new_reference(Py_True)));
  const int both = PyObject_IsTrue(arguments[1]);
  return both < 0 ? nullptr : call.run_with_results(both != 0);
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
  if (!torch::learn(objects)) return decline();
  Places& places = all_places.try_emplace(found->first, found->second).first->second;
  const Reference capsule(PyCapsule_New(&places, nullptr, nullptr));
  return capsule ? PyCFunction_NewEx(&method, capsule.get(), nullptr) : nullptr;
}

}  // namespace foveal::binding
