#include "kernels/sparse/kernel.cuh"

namespace foveal::gpu::sparse {

template void launch_instance<128, true>(const Params&, void*);

}  // namespace foveal::gpu::sparse
