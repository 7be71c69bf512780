// Exceptions do not cross the C interface: they become tvm-ffi errors, and then Python's.
#pragma once

#include <exception>
#include <string>

namespace foveal::binding {

// A call into tvm-ffi failed, and has left its own error for the caller.
class AlreadyRaised : public std::exception {};

inline void check(int status) {
  if (status != 0) throw AlreadyRaised();
}

// Takes the error that was raised on this thread.
struct RaisedError {
  RaisedError();
  std::string kind;  // the name of a Python exception
  std::string message;
};

// Call it in a catch block. It returns the status that tells tvm-ffi to raise.
int raise_current_exception() noexcept;

}  // namespace foveal::binding
