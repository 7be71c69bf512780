#include "arch/sm90/tensor_map.h"

#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <sstream>
#include <string>

#include "arch/driver.h"
#include "foveal/error.h"

namespace foveal::arch {
namespace {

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

void require_accepted(CUresult status, const TensorMapSpec& spec) {
  if (status == CUDA_SUCCESS) return;
  throw Error(ErrorKind::runtime, "the CUDA driver refused a tensor map (error " +
                                      std::to_string(status) + "): " + describe(spec));
}

// The driver's signatures lack the const, but it only records the address.
void* address_of(const TensorMapSpec& spec) {
  return const_cast<void*>(spec.data);  // NOLINT(cppcoreguidelines-pro-type-const-cast)
}

CUtensorMap encode(const TensorMapSpec& spec) {
  static const auto encode_tiled =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");

  std::array<cuuint64_t, kTensorMapRank> extents{};
  std::array<cuuint64_t, kTensorMapRank - 1> strides{};
  std::array<cuuint32_t, kTensorMapRank> box{};
  constexpr std::array<cuuint32_t, kTensorMapRank> kEveryElement{1, 1, 1, 1, 1};
  std::ranges::copy(spec.extents, extents.begin());
  std::ranges::copy(spec.stride_bytes, strides.begin());
  std::ranges::copy(spec.box, box.begin());

  CUtensorMap encoded{};
  require_accepted(
      encode_tiled(&encoded, data_type(spec.element_bytes), kTensorMapRank, address_of(spec),
                   extents.data(), strides.data(), box.data(), kEveryElement.data(),
                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle(spec.swizzle_bytes),
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      spec);
  return encoded;
}

bool same_layout(const TensorMapSpec& first, const TensorMapSpec& second) {
  return first.box == second.box && first.extents == second.extents &&
         first.stride_bytes == second.stride_bytes && first.element_bytes == second.element_bytes &&
         first.swizzle_bytes == second.swizzle_bytes;
}

// A model's layers repeat a few layouts at new addresses, so a recent map only needs its address.
class RecentMaps {
 public:
  const CUtensorMap& get(const TensorMapSpec& spec) {
    static const auto replace_address =
        driver_function<PFN_cuTensorMapReplaceAddress_v12000>("cuTensorMapReplaceAddress");
    for (Entry& entry : std::span(entries_).first(std::min(added_, entries_.size()))) {
      if (!same_layout(entry.spec, spec)) continue;
      require_accepted(replace_address(&entry.map, address_of(spec)), spec);
      return entry.map;
    }
    Entry& oldest = entries_[added_ % entries_.size()];
    oldest = {encode(spec), spec};
    ++added_;
    return oldest.map;
  }

 private:
  struct Entry {
    CUtensorMap map{};
    TensorMapSpec spec{};
  };

  std::array<Entry, 16> entries_{};
  std::size_t added_ = 0;
};

}  // namespace

TensorMap make_tensor_map(const TensorMapSpec& spec) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  thread_local const auto recent = std::make_unique<RecentMaps>();
  TensorMap map{};
  std::ranges::copy(recent->get(spec).opaque, map.opaque.begin());
  return map;
}

}  // namespace foveal::arch
