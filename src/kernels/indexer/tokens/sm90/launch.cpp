#include "kernels/indexer/tokens/launch.h"

#include "core/half.h"
#include "core/views.h"
#include "kernels/common/alignment.h"
#include "kernels/common/needs.h"
#include "kernels/common/route.h"
#include "kernels/common/target.h"
#include "kernels/indexer/tokens/params.h"

namespace foveal::gpu::indexer::tokens {
namespace {

// A box of scales must fill 128 bytes.
constexpr int kLeastBoxKeys = 32;

bool fits(const Problem& problem, const Target& /*target*/) {
  const auto& [keys, scale] = problem.cache;
  const RowsShape shape{problem.keys.batch.pages, problem.keys.batch.page_size(), 1};
  const Rows scale_pages{const_cast<float*>(scale.data),  // NOLINT(*-const-cast): it is only read
                         DType::float32,
                         {.batch = scale.strides.batch}};
  return is_fp8(problem.q.dtype) && is_fp8(keys.dtype) && problem.heads <= sm90::kMostHeads &&
         sm90::box_keys(problem) >= kLeastBoxKeys && keys.data != nullptr &&
         is_mappable(keys, shape) &&
         (!scale.vary() || (scale.strides.token == 1 && is_mappable(scale_pages, shape)));
}

void launch(const Problem& problem, const Call& call) {
  run_slices(problem, call, sm90::kWarpgroups * sm90::warpgroup_tokens(problem.heads),
             sm90::launch_score);
}

using enum Needs;

}  // namespace

const Route<Problem> kSm90{"indexer/tokens/sm90", varlen | fp8 | scores, fits, launch};

}  // namespace foveal::gpu::indexer::tokens
