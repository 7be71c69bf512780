#include "kernels/delta/backward/chunked/kernel.cuh"
#include "kernels/delta/backward/chunked/sm80/unit.cuh"

namespace foveal::gpu::delta::backward::chunked {

template void launch_gradients<false, false>(const GradientParams&, int, void*);

}  // namespace foveal::gpu::delta::backward::chunked
