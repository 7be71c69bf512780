#include "kernels/latent/sm80/kernel.cuh"

namespace foveal::gpu::latent::sm80 {

template void launch_pieces<Packed584>(const Params&, void*);

}  // namespace foveal::gpu::latent::sm80
