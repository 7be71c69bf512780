#include "kernels/delta/backward/chunked/kernel.cuh"
#include "kernels/delta/backward/chunked/sm90/unit.cuh"

namespace foveal::gpu::delta::backward::chunked {

template void launch_gradients<true, true>(const GradientParams&, int, void*);

}  // namespace foveal::gpu::delta::backward::chunked
