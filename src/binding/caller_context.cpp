#include "binding/caller_context.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <bit>
#include <cstdint>
#include <optional>

#include "binding/errors.h"
#include "foveal/error.h"

namespace foveal::binding {

CallerContext::CallerContext(Arguments& arguments, Device device)
    : device_{device.kind == DeviceKind::cuda ? kDLCUDA : kDLCPU, device.index} {
  if (const auto address = arguments.take<std::optional<std::int64_t>>("stream")) {
    stream_ = std::bit_cast<void*>(*address);
  } else if (device.kind == DeviceKind::cuda) {
    stream_ = TVMFFIEnvGetStream(device_.device_type, device_.device_id);
  }
  allocator_ = arguments.take<Function>("allocate");
}

Context CallerContext::context() {
  return {.stream = stream_, .allocate = [this](std::size_t bytes) { return allocate(bytes); }};
}

void* CallerContext::allocate(std::size_t bytes) {
  constexpr std::size_t kAlignment = 256;
  // An allocation takes microseconds, so one leaves room for the call's later small requests. An
  // allocator that the caller passed gets each request as it is, and so can guard its ends.
  constexpr std::size_t kSpareBytes = std::size_t{64} << 10;
  if (allocator_.handle != nullptr || bytes + kAlignment > unused_bytes_) {
    unused_bytes_ = bytes + kAlignment + (allocator_.handle == nullptr ? kSpareBytes : 0);
    const auto& array =
        scratch_.emplace_back(new_byte_array(static_cast<std::int64_t>(unused_bytes_)));
    unused_ = first_element(*TVMFFITensorGetDLTensorPtr(array.get()));
  }
  void* const start = std::align(kAlignment, bytes, unused_, unused_bytes_);
  unused_ = static_cast<std::byte*>(start) + bytes;
  unused_bytes_ -= bytes;
  return start;
}

TVMFFIObjectHandle CallerContext::new_byte_array(std::int64_t bytes) const {
  if (allocator_.handle == nullptr) {
    DLTensor prototype{.data = nullptr,
                       .device = device_,
                       .ndim = 1,
                       .dtype = {kDLUInt, 8, 1},
                       .shape = &bytes,
                       .strides = nullptr,
                       .byte_offset = 0};
    TVMFFIObjectHandle array = nullptr;
    check(TVMFFIEnvTensorAlloc(&prototype, &array));
    return array;
  }
  TVMFFIAny request{};
  request.type_index = kTVMFFIInt;
  request.v_int64 = bytes;
  TVMFFIAny reply{};
  check(TVMFFIFunctionCall(allocator_.handle, &request, 1, &reply));
  if (reply.type_index != kTVMFFITensor) {
    throw Error(ErrorKind::runtime, "the scratch allocator did not return an array");
  }
  return reply.v_obj;
}

}  // namespace foveal::binding
