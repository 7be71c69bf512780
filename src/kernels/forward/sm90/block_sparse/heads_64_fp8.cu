#include "kernels/forward/sm90/block_sparse/kernel.cuh"

namespace foveal::gpu::block_sparse {

template void launch_instance<64, true>(const Params&, void*);

}  // namespace foveal::gpu::block_sparse
