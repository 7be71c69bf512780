#pragma once

#include <cstddef>
#include <functional>

namespace foveal {

// Where a call on a GPU runs. A call on the CPU needs neither member.
struct Context {
  // A cudaStream_t of the tensors' device. Null is the default stream.
  void* stream = nullptr;

  // Returns scratch memory on the tensors' device, aligned to 256 bytes. A call may ask several
  // times. All of it must stay valid until the work that the call queued on `stream` has run.
  std::function<void*(std::size_t bytes)> allocate{};
};

}  // namespace foveal
