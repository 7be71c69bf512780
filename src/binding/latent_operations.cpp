// The tables of the calls on latent caches. operation.h says how to read one.
#include <cstdint>
#include <optional>

#include "binding/latent_fields.h"
#include "binding/operation.h"
#include "foveal/latent.h"

namespace foveal::binding {

FOVEAL_OPERATION(latent_attention) {
  LatentAttentionArgs args{};
  Latents extra;
  bool has_extra = false;
  FOVEAL_FIELDS(args.q, args.q_rope);
  latent_arrays(table, args.keys);
  table.field("extra_cache", CacheField{&extra.cache, &has_extra});
  table.field("extra_cache_scale", extra.scale);
  table.field("extra_block_table", extra.block_table);
  table.field("extra_seq_lens", extra.seq_lens);
  table.field("extra_tokens", extra.tokens);
  table.field("extra_counts", extra.counts);
  FOVEAL_FIELDS(args.rows.cu_seqlens_q, args.sinks, args.out, args.lse, args.max_logits);

  latent_options(table, args.keys);
  std::optional<std::int64_t> extra_window_left, extra_window_right, extra_ratio;
  FOVEAL_FIELDS(extra_window_left, extra_window_right, extra_ratio);
  extra.window = {extra_window_left.value_or(-1), extra_window_right.value_or(-1)};
  extra.ratio = extra_ratio.value_or(1);
  if (has_extra) args.extra = extra;
  FOVEAL_FIELDS(args.rows.request_tokens, args.scale, args.causal, args.batch_invariant,
                args.lse_of_keys, args.skip_bad_entries);
  table.run(foveal::latent_attention, args);
}

FOVEAL_OPERATION(append_latent) {
  AppendLatentArgs args;
  FOVEAL_FIELDS(args.x, args.x_rope, args.slots);
  table.field("cache_scale", args.scale);
  table.field("cache", CacheField{&args.cache});
  table.run(foveal::append_latent, args);
}

}  // namespace foveal::binding
