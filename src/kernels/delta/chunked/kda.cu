#include "kernels/delta/chunked/kernel.cuh"

namespace foveal::gpu::delta::chunked {

template void launch_pass<true>(const Params&, void*);

}  // namespace foveal::gpu::delta::chunked
