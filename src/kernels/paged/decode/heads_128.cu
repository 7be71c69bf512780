#include "kernels/paged/decode/kernel.cuh"

namespace foveal::gpu::paged::decode {

template void launch_attention<128>(const Params& params, void* stream);

}  // namespace foveal::gpu::paged::decode
