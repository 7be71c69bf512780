// The first half of FlashAttention's `flash_attn_with_kvcache`, whose names its arguments have.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.h"
#include "foveal/export.h"
#include "foveal/tensor.h"

namespace foveal {

struct ExtendCacheArgs {
  Tensor q;                   // [B, Lq, H, D]: the queries that will attend to the cache
  std::optional<Tensor> k{};  // [B, new, Hkv, D]; q's type. Without it the caches are only read
  std::optional<Tensor> v{};  // as k
  Tensor k_cache;             // [rows, slots, Hkv, D], or pages as in `paged_attention`; q's type
  Tensor v_cache;             // as k_cache

  // The keys that each sequence has so far: [B], or else `cache_length` for all.
  std::optional<Tensor> cache_seqlens{};
  std::int64_t cache_length = 0;

  std::optional<Tensor> cache_batch_idx{};  // [B] rows of the cache; the default is 0, 1, ...
  std::optional<Tensor> cache_leftpad{};    // [B]; only checked, to lie within the cache

  // [B, columns], in place of the two above. The pages of the new keys must exist, and so must
  // those that the queries see, under a window of this many earlier keys or else -1.
  std::optional<Tensor> block_table{};
  std::int64_t window_left = -1;

  // [positions, pairs]: they turn the first 2 * pairs channels of k, and of q into `rotated_q`.
  std::optional<Tensor> rotary_cos{};
  std::optional<Tensor> rotary_sin{};
  std::optional<Tensor> rotated_q{};  // as q
  bool rotary_interleaved = false;    // pair i is channels 2i and 2i + 1, and not i and pairs + i
  bool queries_advance = false;       // query t is at the position of new key t, and not of key 0

  // Contiguous int32 [B]: receives the lengths that include the new keys. A call without k may
  // leave it out. That call only checks its arguments, and queues no kernel.
  std::optional<Tensor> new_seqlens{};
};

// Writes k and v behind each sequence's keys. If any index is bad, nothing is stored. The CPU then
// throws, and a GPU sets `new_seqlens` to -1, which the attention that follows reports.
FOVEAL_API void extend_cache(const ExtendCacheArgs& args, const Context& context = {});

}  // namespace foveal
