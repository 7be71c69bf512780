// Attention in which one row of a cache is the key of every query head, and its first 512 channels
// are the value: MLA after absorption, DeepSeek's sparse attention, and DeepSeek-V4.
#pragma once

#include <optional>

#include "foveal/context.h"
#include "foveal/export.h"
#include "foveal/latents.h"
#include "foveal/paged.h"
#include "foveal/tensor.h"

namespace foveal {

struct LatentAttentionArgs {
  Tensor q;  // [T, H, D], where D is the cache's channels: 576 or 512
  Latents keys;
  Tensor out;   // [T, H, 512], of q's type
  float scale;  // it comes from the head before absorption, so it has no default

  std::optional<Tensor> q_rope{};  // [T, H, 64]: the last channels, which q then lacks
  std::optional<Latents> extra{};  // more rows for the same softmax, in a cache of the same format
  std::optional<Tensor> lse{};     // [T, H]; fp32, natural log
  std::optional<Tensor> max_logits{};  // as lse: the largest logit of a key, or -inf
  QueryRows rows{};                    // without prefix_lens
  std::optional<Tensor> sinks{};       // [H] logits that join the softmax with a zero value

  bool causal = true;             // if not, a token sees later rows too, up to its window's right
  bool batch_invariant = false;   // as in AttentionArgs
  bool lse_of_keys = false;       // the LSE leaves the sink out, and is +inf if there is no key
  bool skip_bad_entries = false;  // an entry or a count that is out of range is no error
};

struct AppendLatentArgs {
  Tensor x;      // [T, D] or [T, 1, D], where D is the cache's channels
  Tensor cache;  // as in Latents
  Tensor slots;  // [T]: page * P + row, each at most once; a negative one is skipped

  std::optional<Tensor> x_rope{};  // as x, with its last 64 channels, which x then lacks
  std::optional<Tensor> scale{};   // as in Latents
};

// A row that sees no key gives 0 and -inf, or the sink's logit. A row of no request gives 0 and
// -inf.
FOVEAL_API void latent_attention(const LatentAttentionArgs& args, const Context& context = {});

// Writes rows to their slots. A group whose largest finite |x| is m gets the least power of two
// that is at least m / 448 and 1e-4 as its scale, or in a cache of 132 bytes max(m, 1e-4) / 448.
FOVEAL_API void append_latent(const AppendLatentArgs& args, const Context& context = {});

}  // namespace foveal
