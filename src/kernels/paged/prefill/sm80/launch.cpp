#include "kernels/forward/sm80/launch.h"
#include "core/paged_problem.h"
#include "kernels/common/route.h"
#include "kernels/paged/launch.h"
#include "kernels/paged/prefill/launch.h"

namespace foveal::gpu::paged::prefill {

using enum Needs;

const Route<PagedProblem> kSm80{"paged/prefill/sm80",
                                causal | softcap | sinks | lse | keep_padding | window | varlen |
                                    prefix_lens | fp8 | alibi | later_keys | value_dim |
                                    batch_invariant,
                                fits, launch<forward::sm80::launch_paged>};

}  // namespace foveal::gpu::paged::prefill
