#include "kernels/delta/chunked/sm90/kernel.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

template void launch_mapped<true, true>(const MappedParams&, void*);

}  // namespace foveal::gpu::delta::chunked::sm90
