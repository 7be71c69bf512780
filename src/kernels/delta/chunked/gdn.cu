#include "kernels/delta/chunked/kernel.cuh"

namespace foveal::gpu::delta::chunked {

template void launch_pass<false>(const Params&, void*);

}  // namespace foveal::gpu::delta::chunked
