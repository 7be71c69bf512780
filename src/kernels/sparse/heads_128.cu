#include "kernels/sparse/kernel.cuh"

namespace foveal::gpu::sparse {

template void launch_instance<128, false>(const Params&, void*);

}  // namespace foveal::gpu::sparse
