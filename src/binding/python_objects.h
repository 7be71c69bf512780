// One library serves every Python, so the binding uses the limited API, and of that no macro which
// reads an object's fields.
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>  // IWYU pragma: export

#include <memory>

namespace foveal::binding {

struct DropReference {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Reference = std::unique_ptr<PyObject, DropReference>;

inline PyObject* new_reference(PyObject* object) {
  Py_IncRef(object);
  return object;
}

// For comparing with an object that stays alive without this reference.
inline const void* identity(PyObject* reference) {
  Py_DecRef(reference);
  return reference;
}

}  // namespace foveal::binding
