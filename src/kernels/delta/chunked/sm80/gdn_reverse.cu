#include "kernels/delta/chunked/sm80/kernel.cuh"

namespace foveal::gpu::delta::chunked::sm80 {

template void launch_pass<false, true>(const Params&, void*);

}  // namespace foveal::gpu::delta::chunked::sm80
