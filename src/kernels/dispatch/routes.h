// Each operation's routes, in the order in which they are tried.
#pragma once

#include "kernels/common/route.h"
#include "kernels/indexer/tokens/launch.h"
#include "kernels/latent/launch.h"

namespace foveal::gpu {

const Routes& portable_routes();

// A build without sm_90a has the portable ones here too.
// If `general`, `attention` goes without its kernels for special shapes.
const Routes& hopper_routes(bool general = false);

// The same for `select_tokens`.
Table<indexer::tokens::Problem> portable_token_routes();
Table<indexer::tokens::Problem> hopper_token_routes();

// Null in a build without sm_90a.
latent::LauncherChoice hopper_latent_choice();

}  // namespace foveal::gpu
