// The checks of `Latents` and of their caches.
#pragma once

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/index_values.h"
#include "api/outputs.h"
#include "core/latent_keys.h"
#include "foveal/latents.h"
#include "foveal/paged.h"

namespace foveal::api {

// What errors call the members.
struct LatentNames {
  const char* cache;
  const char* scale;
  const char* block_table;
  const char* seq_lens;
  const char* tokens;
  const char* counts;
  const char* window;
  const char* ratio;
};

inline constexpr LatentNames kKeysNames{"keys.cache",    "keys.cache.scale", "keys.block_table",
                                        "keys.seq_lens", "keys.tokens",      "keys.counts",
                                        "keys.window",   "keys.ratio"};
inline constexpr LatentNames kExtraNames{"extra.cache",    "extra.cache.scale", "extra.block_table",
                                         "extra.seq_lens", "extra.tokens",      "extra.counts",
                                         "extra.window",   "extra.ratio"};

// The caller checks its channels, a plain one's type, and its memory against the outputs.
LatentCache latent_cache(const Argument& cache, const char* scale_name, const Tensor* scale,
                         Backend backend, const Outputs& outputs);

// `queries` has a row for each token. The result is causal.
LatentKeys latent_keys(const Latents& latents, const LatentNames& names, const QueryRows& rows,
                       const Argument& queries, Backend backend, const Outputs& outputs);

// Only the values that a call reads must make sense. With `skips_bad_entries`, so need not a
// list's.
void check_index_values(const LatentKeys& keys, const Latents& latents, const LatentNames& names,
                        const IndexReader& reader, bool skips_bad_entries = false);

}  // namespace foveal::api
