// The few functions of CPython's stable ABI that direct.cpp calls; the interpreter supplies them.
// Declaring them here keeps one library for every Python, and a build that needs no Python headers.
#pragma once

#include <cstddef>

extern "C" {

struct PyObject;
struct PyThreadState;

struct PyMethodDef {
  static constexpr int kNoArguments = 0x04;
  static constexpr int kFastCall = 0x80;

  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, std::ptrdiff_t count);
  int flags;
  const char* doc;
};

using PyCFunction = PyObject* (*)(PyObject* self, PyObject* argument);
using PyDescriptorGet = PyObject* (*)(PyObject* descriptor, PyObject* object, PyObject* type);
constexpr int kPyDescriptorGetSlot = 54;  // Py_tp_descr_get

// Each of these returns a new reference, or null with an exception set.
PyObject* PyCMethod_New(PyMethodDef* method, PyObject* self, PyObject* module, PyObject* type);
PyObject* PyLong_FromLongLong(long long value);
PyObject* PyObject_Call(PyObject* function, PyObject* arguments, PyObject* keywords);
PyObject* PyObject_CallFunctionObjArgs(PyObject* function, ...);
PyObject* PyObject_Type(PyObject* object);
PyObject* PyTuple_New(std::ptrdiff_t size);
PyObject* PyTuple_Pack(std::ptrdiff_t size, ...);

PyObject* PyTuple_GetItem(PyObject* tuple, std::ptrdiff_t index);            // borrows
int PyTuple_SetItem(PyObject* tuple, std::ptrdiff_t index, PyObject* item);  // takes `item`
void Py_IncRef(PyObject* object);
void Py_DecRef(PyObject* object);  // which may be null

double PyFloat_AsDouble(PyObject* number);
long long PyLong_AsLongLongAndOverflow(PyObject* integer, int* overflow);
void* PyCapsule_GetPointer(PyObject* capsule, const char* name);
void* PyType_GetSlot(PyObject* type, int slot);
PyCFunction PyCFunction_GetFunction(PyObject* function);
int PyCFunction_GetFlags(PyObject* function);
void PyErr_Clear();

PyThreadState* PyEval_SaveThread();
void PyEval_RestoreThread(PyThreadState* state);

}  // extern "C"
