#include "arch/runtime.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <new>
#include <string>

#include "arch/cuda_status.h"
#include "arch/driver.h"
#include "arch/launch.cuh"
#include "arch/sm90/launch_clusters.h"
#include "core/trace.h"
#include "foveal/tensor.h"

namespace foveal::arch {
namespace {

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  throw_if_failed(cudaDeviceGetAttribute(&value, which, index), "query the device");
  return value;
}

int current_device() {
  int index = 0;
  throw_if_failed(cudaGetDevice(&index), "find the current device");
  return index;
}

// The runtime cannot tell a thread without a context from one on device 0, or put either back.
struct ContextCalls {
  PFN_cuCtxGetCurrent_v4000 get = driver_function<decltype(get)>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set = driver_function<decltype(set)>("cuCtxSetCurrent");
  PFN_cuCtxGetDevice_v2000 device = driver_function<decltype(device)>("cuCtxGetDevice");
  PFN_cuCtxGetId_v12000 id = driver_function<decltype(id)>("cuCtxGetId");
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}

// Allows the kernel all shared memory, and returns whether it may overlap the one before. The
// device does not tell: PTX for sm_80 runs on any later card, and still has no wait.
bool prepare(const void* kernel, KernelRecord& record) {
  const int device = current_device();
  const std::uint64_t context = context_id();
  std::atomic<std::uint64_t>& entry = record.devices[device % record.devices.size()];
  const std::uint64_t known = entry.load(std::memory_order_acquire);
  if (context != 0 && known / 2 == context) return known % 2 != 0;
  cudaFuncAttributes attributes{};
  throw_if_failed(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device) -
                           static_cast<int>(attributes.sharedSizeBytes);
  throw_if_failed(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "reserve shared memory");
  const bool overlaps = attributes.ptxVersion >= 90;
  entry.store(2 * context + (overlaps ? 1 : 0), std::memory_order_release);
  return overlaps;
}

}  // namespace

bool addressable(Device device) { return device.kind == DeviceKind::cuda; }

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

const DeviceInfo& device_info(int index) {
  static std::mutex mutex;
  static std::map<int, DeviceInfo> known;
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(index); found != known.end()) return found->second;
  cudaDeviceProp properties{};
  throw_if_failed(cudaGetDeviceProperties(&properties, index), "query the device");
  return known[index] = {.name = static_cast<const char*>(properties.name),
                         .capability = properties.major * 10 + properties.minor,
                         .num_sms = properties.multiProcessorCount,
                         .sm_shared_bytes = static_cast<int>(properties.sharedMemPerMultiprocessor),
                         .l2_bytes = static_cast<std::size_t>(properties.l2CacheSize)};
}

DeviceGuard::DeviceGuard(int index) {
  const ContextCalls& calls = context_calls();
  CUdevice device = -1;
  if (context_id() != 0 && calls.device(&device) == CUDA_SUCCESS && device == index) return;
  CUcontext previous = nullptr;
  if (calls.get(&previous) == CUDA_SUCCESS) previous_ = previous;
  throw_if_failed(cudaSetDevice(index), "select the device");
  switched_ = true;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has looked the calls up
DeviceGuard::~DeviceGuard() {
  if (switched_) context_calls().set(static_cast<CUcontext>(previous_));
}

std::uint64_t context_id() {
  const ContextCalls& calls = context_calls();
  CUcontext current = nullptr;
  unsigned long long id = 0;
  if (calls.get(&current) != CUDA_SUCCESS || current == nullptr) return 0;
  return calls.id(current, &id) == CUDA_SUCCESS ? id + 1 : 0;
}

// CUDA's own pinned memory would go with its context. A private mapping could move after a fork.
void* allocate_host_page() {
  void* const page =
      mmap(nullptr, kHostPageBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw std::bad_alloc();
  return page;
}

void* map_host_page(void* page) {
  // A capture's usual mode forbids pinning, as something that a replay would not repeat.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  throw_if_failed(cudaThreadExchangeStreamCaptureMode(&mode), "relax the capture mode");
  cudaPointerAttributes attributes{};
  cudaError_t status = cudaPointerGetAttributes(&attributes, page);
  if (status == cudaSuccess && attributes.type == cudaMemoryTypeUnregistered) {
    status =
        cudaHostRegister(page, kHostPageBytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
  }
  void* mapped = nullptr;
  if (status == cudaSuccess) status = cudaHostGetDevicePointer(&mapped, page, 0);
  cudaThreadExchangeStreamCaptureMode(&mode);
  throw_if_failed(status, "map a page of the host's memory");
  return mapped;
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status{};
  throw_if_failed(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status),
                  "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

void wait_for_device() { throw_if_failed(cudaDeviceSynchronize(), "wait for the device"); }

void copy_to_host(void* destination, const void* source, std::size_t bytes, void* stream) {
  auto* const cuda_stream = static_cast<cudaStream_t>(stream);
  throw_if_failed(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToHost, cuda_stream),
                  "copy to the host");
  throw_if_failed(cudaStreamSynchronize(cuda_stream), "wait for the stream");
}

void launch_untyped(const void* kernel, const LaunchShape& shape, void* stream, const void* params,
                    KernelRecord& record) {
  launch_clusters_untyped(kernel, shape, 1, stream, params, record);
}

void launch_clusters_untyped(const void* kernel, const LaunchShape& shape, int cluster_blocks,
                             void* stream, const void* params, KernelRecord& record) {
  trace::record(*record.name, shape.blocks, shape.threads, shape.shared_bytes);
  const bool may_overlap = prepare(kernel, record);
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned attribute_count = 0;
  if (shape.overlap_previous && may_overlap) {
    cudaLaunchAttribute& overlap = attributes[attribute_count++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster_blocks > 1) {
    cudaLaunchAttribute& cluster = attributes[attribute_count++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {.x = static_cast<unsigned>(cluster_blocks), .y = 1, .z = 1};
  }

  const cudaLaunchConfig_t config{.gridDim = dim3(shape.blocks),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = attribute_count};
  // CUDA only reads the argument.
  void* argument = const_cast<void*>(params);  // NOLINT(cppcoreguidelines-pro-type-const-cast)
  throw_if_failed(cudaLaunchKernelExC(&config, kernel, &argument), "launch a kernel");
}

}  // namespace foveal::arch
