#include "kernels/sparse/kernel.cuh"

namespace foveal::gpu::sparse {

template void launch_instance<64, true>(const Params&, void*);

}  // namespace foveal::gpu::sparse
