#include "kernels/backward/sm80/kernel.cuh"

namespace foveal::gpu::backward::sm80 {

template void launch_instance<128>(bool, const Params&, int, void*);

}  // namespace foveal::gpu::backward::sm80
