// The calling framework's stream and allocator.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <memory>
#include <vector>

#include "binding/arguments.h"
#include "foveal/context.h"
#include "foveal/tensor.h"

namespace foveal::binding {

// Holds scratch until the call returns. That is long enough: the frameworks' allocators reuse a
// block only for later work on the stream that it was taken for.
class CallerContext {
 public:
  // Reads `stream` (an address) and `allocate` (bytes -> array). For None, each is what tvm-ffi
  // learnt from the tensors through DLPack's exchange interface.
  CallerContext(Arguments& arguments, Device device);

  // Valid while this object lives.
  [[nodiscard]] Context context();

 private:
  struct Release {
    void operator()(TVMFFIObjectHandle object) const { TVMFFIObjectDecRef(object); }
  };

  void* allocate(std::size_t bytes);
  [[nodiscard]] TVMFFIObjectHandle new_byte_array(std::int64_t bytes) const;

  DLDevice device_;
  void* stream_ = nullptr;
  Function allocator_;
  std::vector<std::unique_ptr<void, Release>> scratch_;
  void* unused_ = nullptr;  // the rest of the last array
  std::size_t unused_bytes_ = 0;
};

}  // namespace foveal::binding
