#include "binding/arguments.h"

#include <bit>
#include <cstddef>
#include <string>

#include "foveal/error.h"

namespace foveal::binding {
namespace {

[[noreturn]] void reject(ErrorKind kind, std::string_view name, std::string_view accepted,
                         const std::string& received) {
  throw Error(kind, std::string(name) + " must be " + std::string(accepted) + ", got " + received);
}

std::string describe(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIBool:
      return value.v_int64 != 0 ? "True" : "False";
    case kTVMFFIInt:
      return std::to_string(value.v_int64);
    case kTVMFFIFloat:
      return std::to_string(value.v_float64);
    case kTVMFFITensor:
    case kTVMFFIDLTensorPtr:
      return "an array";
    case kTVMFFIRawStr:
    case kTVMFFISmallStr:
    case kTVMFFIStr:
      return "a string";
    case kTVMFFIArray:
      return "a sequence";
    default:
      return "an object of another type";
  }
}

std::string describe(DLDataType type) {
  TVMFFIAny text{};
  if (TVMFFIDataTypeToString(&type, &text) != 0) return "an unknown type";
  if (text.type_index == kTVMFFISmallStr) {
    const TVMFFIByteArray bytes = TVMFFISmallBytesGetContentByteArray(&text);
    return {bytes.data, bytes.size};
  }
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(text.v_obj);
  std::string result(bytes->data, bytes->size);
  TVMFFIObjectDecRef(text.v_obj);
  return result;
}

DType dtype_of(DLDataType type, std::string_view name) {
  if (type.lanes == 1) {
    if (type.code == kDLBfloat && type.bits == 16) return DType::bfloat16;
    if (type.code == kDLFloat && type.bits == 16) return DType::float16;
    if (type.code == kDLFloat && type.bits == 32) return DType::float32;
    if (type.code == kDLFloat8_e4m3fn && type.bits == 8) return DType::float8_e4m3;
    if (type.code == kDLFloat8_e5m2 && type.bits == 8) return DType::float8_e5m2;
    if (type.code == kDLInt && type.bits == 32) return DType::int32;
    if (type.code == kDLInt && type.bits == 64) return DType::int64;
    if (type.code == kDLBool && type.bits == 8) return DType::boolean;
  }
  reject(ErrorKind::type, name,
         "bfloat16, float16, float32, float8_e4m3fn or float8_e5m2 "
         "(int32 or int64 for indices, or bool for a mask)",
         describe(type));
}

Device device_of(DLDevice device, std::string_view name) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
      return {};
    case kDLCUDA:
    case kDLCUDAManaged:
      return {DeviceKind::cuda, device.device_id};
    default:
      reject(ErrorKind::not_implemented, name, "on the CPU or a CUDA device",
             "DLPack device type " + std::to_string(device.device_type));
  }
}

// CuPy divides a negative byte stride as an unsigned number. Shifting there and back restores the
// sign.
std::int64_t signed_stride(std::int64_t stride, DType dtype) {
  const int shift = std::countr_zero(static_cast<unsigned>(size_of(dtype)));
  return stride << shift >> shift;
}

}  // namespace

void* first_element(const DLTensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

DLTensor& dlpack_tensor(std::string_view name, const TVMFFIAny& value) {
  if (value.type_index == kTVMFFIDLTensorPtr) return *static_cast<DLTensor*>(value.v_ptr);
  if (value.type_index != kTVMFFITensor) reject(ErrorKind::type, name, "an array", describe(value));
  return *TVMFFITensorGetDLTensorPtr(value.v_obj);
}

void read(std::string_view name, const TVMFFIAny& value, Tensor& target) {
  const DLTensor& source = dlpack_tensor(name, value);
  if (source.ndim > Tensor::kMaxRank) {
    reject(ErrorKind::value, name, "of rank " + std::to_string(Tensor::kMaxRank) + " at most",
           "rank " + std::to_string(source.ndim));
  }
  target.data = first_element(source);
  target.dtype = dtype_of(source.dtype, name);
  target.device = device_of(source.device, name);
  target.rank = source.ndim;
  std::int64_t dense_stride = 1;
  for (int axis = source.ndim - 1; axis >= 0; --axis) {
    target.shape[axis] = source.shape[axis];
    target.strides[axis] = source.strides != nullptr
                               ? signed_stride(source.strides[axis], target.dtype)
                               : dense_stride;
    dense_stride *= source.shape[axis];
  }
}

void read(std::string_view name, const TVMFFIAny& value, bool& target) {
  if (value.type_index != kTVMFFIBool && value.type_index != kTVMFFIInt) {
    reject(ErrorKind::type, name, "True or False", describe(value));
  }
  target = value.v_int64 != 0;
}

void read(std::string_view name, const TVMFFIAny& value, std::int64_t& target) {
  if (value.type_index != kTVMFFIInt) {
    reject(ErrorKind::type, name, "a 64-bit integer", describe(value));
  }
  target = value.v_int64;
}

void read(std::string_view name, const TVMFFIAny& value, float& target) {
  if (value.type_index == kTVMFFINone) return;
  if (value.type_index != kTVMFFIInt && value.type_index != kTVMFFIFloat) {
    reject(ErrorKind::type, name, "a number or None", describe(value));
  }
  target = value.type_index == kTVMFFIInt ? static_cast<float>(value.v_int64)
                                          : static_cast<float>(value.v_float64);
}

void read(std::string_view name, const TVMFFIAny& value, Function& target) {
  if (value.type_index == kTVMFFINone) return;
  if (value.type_index != kTVMFFIFunction) {
    reject(ErrorKind::type, name, "a function or None", describe(value));
  }
  target.handle = value.v_obj;
}

}  // namespace foveal::binding
