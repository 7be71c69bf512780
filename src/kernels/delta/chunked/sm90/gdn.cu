#include "kernels/delta/chunked/sm90/kernel.cuh"

namespace foveal::gpu::delta::chunked::sm90 {

template void launch_mapped<false, false>(const MappedParams&, void*);

}  // namespace foveal::gpu::delta::chunked::sm90
