#include "kernels/latent/sm80/kernel.cuh"

namespace foveal::gpu::latent::sm80 {

template void launch_pieces<Plain<BFloat16>>(const Params&, void*);

}  // namespace foveal::gpu::latent::sm80
