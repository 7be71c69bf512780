#include "arch/sm90/tensor_map.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <sstream>
#include <string>

#include "arch/cuda_status.h"
#include "foveal/error.h"

namespace foveal::arch {
namespace {

// Looked up on first use, so that the library loads on a machine with no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
  throw_if_failed(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                   cudaEnableDefault, &found),
                  "reach the driver");
  if (found != cudaDriverEntryPointSuccess) {
    throw Error(ErrorKind::runtime, "the CUDA driver has no cuTensorMapEncodeTiled; update it");
  }
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

CUtensorMapDataType data_type(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  return element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
}

CUtensorMapSwizzle swizzle(int bytes) {
  if (bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  if (bytes == 64) return CU_TENSOR_MAP_SWIZZLE_64B;
  return bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

std::string describe(const TensorMapSpec& spec) {
  std::ostringstream text;
  const auto list = [&](const char* name, const auto& values) {
    text << ", " << name;
    for (const auto value : values) text << ' ' << value;
  };
  text << "address " << spec.data << ", swizzle " << spec.swizzle_bytes;
  list("extents", spec.extents);
  list("strides in bytes", spec.stride_bytes);
  list("box", spec.box);
  return text.str();
}

}  // namespace

TensorMap make_tensor_map(const TensorMapSpec& spec) {
  static const auto encode = find_encoder();
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));

  std::array<cuuint64_t, kTensorMapRank> extents{};
  std::array<cuuint64_t, kTensorMapRank - 1> strides{};
  std::array<cuuint32_t, kTensorMapRank> box{};
  constexpr std::array<cuuint32_t, kTensorMapRank> kEveryElement{1, 1, 1, 1, 1};
  std::ranges::copy(spec.extents, extents.begin());
  std::ranges::copy(spec.stride_bytes, strides.begin());
  std::ranges::copy(spec.box, box.begin());

  CUtensorMap encoded{};
  // The driver's signature lacks the const, but it only records the address.
  void* const data = const_cast<void*>(spec.data);  // NOLINT(cppcoreguidelines-pro-type-const-cast)
  const CUresult status = encode(
      &encoded, data_type(spec.element_bytes), kTensorMapRank, data, extents.data(), strides.data(),
      box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle(spec.swizzle_bytes),
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error(ErrorKind::runtime, "the CUDA driver refused a tensor map (error " +
                                        std::to_string(status) + "): " + describe(spec));
  }
  TensorMap map{};
  std::ranges::copy(encoded.opaque, map.opaque.begin());
  return map;
}

}  // namespace foveal::arch
