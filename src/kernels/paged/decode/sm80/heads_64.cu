#include "kernels/paged/decode/sm80/kernel.cuh"

namespace foveal::gpu::paged::decode::sm80 {

template void launch_attention<64>(const Params& params, void* stream);

}  // namespace foveal::gpu::paged::decode::sm80
