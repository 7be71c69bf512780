#include "kernels/forward/sm80/kernel.cuh"

namespace foveal::gpu::forward::sm80 {

template void launch_instance<1, true>(const Params& params, void* stream);
template void launch_dequantized<1>(const Params& params, void* stream);

}  // namespace foveal::gpu::forward::sm80
