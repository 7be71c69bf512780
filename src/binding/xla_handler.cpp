// Lets a compiled JAX program call any operation, on XLA's stream and with XLA's allocator.
//
// A call's one attribute holds the operation's name and then a word for each argument, as
// python/foveal/jax/_custom_call.py writes them:
//
//   a2, r0        an operand or a result, by its number
//   b1, i5, f0.5  a flag, an integer or a number
//   n, o          None, or an object of another type, for the export to refuse by name
//   s, m          the stream and the allocator
#include <tvm/ffi/c_api.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "binding/arguments.h"
#include "binding/errors.h"
#include "binding/exports.h"
#include "binding/operation.h"
#include "binding/xla_abi.h"
#include "foveal/error.h"

namespace foveal::binding {
namespace {

using Object = std::unique_ptr<void, decltype(&TVMFFIObjectDecRef)>;

[[noreturn]] void reject_signature(std::string_view word) {
  throw Error(ErrorKind::value,
              "the custom call's signature is not foveal.jax's, at '" + std::string(word) + "'");
}

// Takes ownership of `failure`.
std::string message_of(const xla::Api& api, xla::Failure* failure) {
  xla::DescribeFailure description{.failure = failure};
  api.describe_failure(&description);
  std::string message = description.message;
  xla::DestroyFailure request{.failure = failure};
  api.destroy_failure(&request);
  return message;
}

void check_xla(const xla::Api& api, xla::Failure* failure) {
  if (failure != nullptr) throw Error(ErrorKind::runtime, message_of(api, failure));
}

DLDataType dlpack_type(xla::Element element) {
  using enum xla::Element;
  const auto bits_above = [element](xla::Element narrowest, int bits) {
    return static_cast<std::uint8_t>(bits
                                     << (static_cast<int>(element) - static_cast<int>(narrowest)));
  };
  if (element >= int8 && element <= int64) return {kDLInt, bits_above(int8, 8), 1};
  if (element >= uint8 && element <= uint64) return {kDLUInt, bits_above(uint8, 8), 1};
  if (element >= float16 && element <= float64) return {kDLFloat, bits_above(float16, 16), 1};
  if (element == boolean) return {kDLBool, 8, 1};
  if (element == bfloat16) return {kDLBfloat, 16, 1};
  if (element == float8_e4m3fn) return {kDLFloat8_e4m3fn, 8, 1};
  if (element == float8_e5m2) return {kDLFloat8_e5m2, 8, 1};
  return {kDLOpaqueHandle, 64, 1};  // which the export refuses by name
}

template <class Number>
Number number_in(std::string_view word) {
  Number value{};
  const char* const end = word.data() + word.size();
  const auto [stop, error] = std::from_chars(word.data() + 1, end, value);
  if (error != std::errc{} || stop != end) reject_signature(word);
  return value;
}

std::string_view take_word(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(' '));
  text.remove_prefix(std::min(word.size() + 1, text.size()));
  if (word.empty()) reject_signature(text);
  return word;
}

// One request for scratch. The export drops it on returning, when its kernels may still be queued:
// like torch's, XLA's allocator gives the memory only to later work on the stream.
class Scratch {
 public:
  Scratch(const xla::CallFrame& frame, DLDevice device, std::int64_t bytes)
      : frame_(frame), bytes_(bytes) {
    xla::Allocate request{.invocation = frame.invocation, .bytes = static_cast<std::size_t>(bytes)};
    if (device.device_type == kDLCUDA) {
      check_xla(*frame.api, frame.api->allocate(&request));
    } else {
      request.data = new std::byte[request.bytes];  // XLA has no allocator for the CPU
    }
    const auto release = [](DLManagedTensor* array) {
      delete static_cast<Scratch*>(array->manager_ctx);
    };
    array_ = {{request.data, device, 1, {kDLUInt, 8, 1}, &bytes_, nullptr, 0}, this, release};
  }

  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  ~Scratch() {
    if (array_.dl_tensor.device.device_type != kDLCUDA) {
      delete[] static_cast<std::byte*>(array_.dl_tensor.data);
      return;
    }
    xla::Free request{.invocation = frame_.invocation,
                      .bytes = static_cast<std::size_t>(bytes_),
                      .data = array_.dl_tensor.data};
    xla::DestroyFailure failed{.failure = frame_.api->free(&request)};
    if (failed.failure != nullptr) frame_.api->destroy_failure(&failed);
  }

  // An array that owns this object.
  DLManagedTensor* array() { return &array_; }

 private:
  const xla::CallFrame& frame_;
  std::int64_t bytes_;
  DLManagedTensor array_;
};

class CustomCall {
 public:
  CustomCall(const xla::CallFrame& frame, DLDeviceType kind) : frame_(frame), device_{kind, 0} {
    if (kind != kDLCUDA) return;
    xla::GetStream stream{.invocation = frame.invocation};
    xla::GetDevice device{.invocation = frame.invocation};
    check_xla(*frame.api, frame.api->get_stream(&stream));
    check_xla(*frame.api, frame.api->get_device(&device));
    stream_ = stream.stream;
    device_.device_id = device.index;
  }

  void run() {
    const xla::Attributes& attributes = frame_.attributes;
    if (attributes.count != 1 || attributes.types[0] != xla::kStringAttribute) reject_signature("");
    const auto& text = *static_cast<const xla::Text*>(attributes.items[0]);
    std::string_view signature(text.data, text.size);

    const std::string_view name = take_word(signature);
    const auto found = all_operations().find(name);
    if (found == all_operations().end()) reject_signature(name);
    std::vector<TVMFFIAny> arguments;
    while (!signature.empty()) arguments.push_back(argument(take_word(signature)));
    TVMFFIAny result{};
    check(call(*found->second.function, arguments.data(), arguments.size(), &result));
  }

 private:
  TVMFFIAny argument(std::string_view word) {
    TVMFFIAny value{};
    switch (word.front()) {
      case 'a':
      case 'r':
        value.type_index = kTVMFFIDLTensorPtr;
        value.v_ptr = tensor(word.front() == 'a' ? frame_.operands : frame_.results, word);
        break;
      case 'b':
      case 'i':
        value.type_index = word.front() == 'b' ? kTVMFFIBool : kTVMFFIInt;
        value.v_int64 = number_in<std::int64_t>(word);
        break;
      case 'f':
        value.type_index = kTVMFFIFloat;
        value.v_float64 = number_in<double>(word);
        break;
      case 'n':
        break;
      case 'o':
        value.type_index = kTVMFFIOpaquePtr;
        break;
      case 's':
        value.type_index = kTVMFFIInt;
        value.v_int64 = std::bit_cast<std::int64_t>(stream_);
        break;
      case 'm':
        value.type_index = kTVMFFIFunction;
        check(TVMFFIFunctionCreate(this, allocate, nullptr, &value.v_ptr));
        allocator_.reset(value.v_ptr);
        break;
      default:
        reject_signature(word);
    }
    return value;
  }

  DLTensor* tensor(const xla::Buffers& buffers, std::string_view word) {
    const auto index = number_in<std::uint32_t>(word);
    if (index >= buffers.count) reject_signature(word);
    const xla::Buffer& buffer = *buffers.items[index];
    return &tensors_.emplace_back(DLTensor{buffer.data, device_, static_cast<int>(buffer.rank),
                                           dlpack_type(buffer.element), buffer.shape, nullptr, 0});
  }

  static int allocate(void* self, const TVMFFIAny* bytes, std::int32_t /*count*/,
                      TVMFFIAny* result) {
    try {
      const auto& call = *static_cast<const CustomCall*>(self);
      auto* const scratch = new Scratch(call.frame_, call.device_, bytes->v_int64);
      check(TVMFFITensorFromDLPack(scratch->array(), 0, 0, &result->v_ptr));
      result->type_index = kTVMFFITensor;
      return 0;
    } catch (...) {
      return raise_current_exception();
    }
  }

  const xla::CallFrame& frame_;
  DLDevice device_;
  void* stream_ = nullptr;
  std::deque<DLTensor> tensors_;  // whose addresses stay as it grows
  Object allocator_{nullptr, TVMFFIObjectDecRef};
};

// Call it in a catch block.
xla::Failure* current_failure(const xla::Api& api) {
  raise_current_exception();
  const auto [kind, message] = RaisedError();
  xla::CreateFailure request{.message = message.c_str()};
  if (kind == "ValueError" || kind == "TypeError") request.code = xla::Code::invalid_argument;
  if (kind == "NotImplementedError") request.code = xla::Code::unimplemented;
  return api.create_failure(&request);
}

template <DLDeviceType Kind>
xla::Failure* handle(xla::CallFrame* frame) {
  xla::Extension* const extension = frame->header.extensions;
  if (extension != nullptr && extension->type == xla::kMetadataExtension) {
    xla::Metadata& metadata = *reinterpret_cast<xla::MetadataExtension*>(extension)->metadata;
    const int minor = std::min(frame->api->version.minor, xla::kMinorVersion);
    metadata.version = {{sizeof(xla::Version), nullptr}, xla::kMajorVersion, minor};
    metadata.traits = 0;  // not for XLA's CUDA graphs, which would replay with freed scratch
    return nullptr;
  }
  try {
    CustomCall(*frame, Kind).run();
    return nullptr;
  } catch (...) {
    return current_failure(*frame->api);
  }
}

// The address of the handler for XLA's CUDA platform, or else for its CPU platform.
void xla_handler(Arguments& arguments, TVMFFIAny& result) {
  const auto handler = arguments.take<bool>("cuda") ? handle<kDLCUDA> : handle<kDLCPU>;
  result.type_index = kTVMFFIInt;
  result.v_int64 = std::bit_cast<std::int64_t>(handler);
}

}  // namespace

FOVEAL_EXPORT(xla_handler)

}  // namespace foveal::binding
