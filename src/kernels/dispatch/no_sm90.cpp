// Stands in for every source under an sm90 folder, in a build without sm_90a.
#include "kernels/common/route.h"
#include "kernels/dispatch/routes.h"

namespace foveal::gpu {

const Routes& hopper_routes(bool /*general*/) { return portable_routes(); }

Table<indexer::tokens::Problem> hopper_token_routes() { return portable_token_routes(); }

latent::LauncherChoice hopper_latent_choice() { return nullptr; }

}  // namespace foveal::gpu
