#include "kernels/forward/short_keys/kernel.cuh"

namespace foveal::gpu::forward::short_keys {

template void launch_width<128>(const Params&, int, void*);

}  // namespace foveal::gpu::forward::short_keys
