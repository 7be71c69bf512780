// The whole C++ API.
#pragma once

#include "foveal/attention.h"       // IWYU pragma: export
#include "foveal/backward.h"        // IWYU pragma: export
#include "foveal/block_mask.h"      // IWYU pragma: export
#include "foveal/context.h"         // IWYU pragma: export
#include "foveal/delta_backward.h"  // IWYU pragma: export
#include "foveal/delta_rule.h"      // IWYU pragma: export
#include "foveal/error.h"           // IWYU pragma: export
#include "foveal/extend_cache.h"    // IWYU pragma: export
#include "foveal/info.h"            // IWYU pragma: export
#include "foveal/latent.h"          // IWYU pragma: export
#include "foveal/latents.h"         // IWYU pragma: export
#include "foveal/paged.h"           // IWYU pragma: export
#include "foveal/pending_errors.h"  // IWYU pragma: export
#include "foveal/quantize.h"        // IWYU pragma: export
#include "foveal/select_tokens.h"   // IWYU pragma: export
#include "foveal/short_conv.h"      // IWYU pragma: export
#include "foveal/tensor.h"          // IWYU pragma: export
#include "foveal/trace.h"           // IWYU pragma: export
#include "foveal/video.h"           // IWYU pragma: export
