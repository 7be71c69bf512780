#include "kernels/delta/chunked/sm80/kernel.cuh"

namespace foveal::gpu::delta::chunked::sm80 {

template void launch_pass<true, true>(const Params&, void*);

}  // namespace foveal::gpu::delta::chunked::sm80
