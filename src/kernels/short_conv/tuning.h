// The convolution's tuned constants. The cases short-conv* and backward-short-conv* time them.
#pragma once

#include "core/short_conv_runs.h"

namespace foveal::gpu::conv {

// A block's warps take neighbouring runs of one strip, and so share its weights and their sums.
inline constexpr int kWarps = 4;

struct Tuning {
  int blocks_per_sm;    // the registers allow no more
  int waves;            // of blocks. Each further run reads kConvHistory rows again
  int rows_ahead;       // that a thread has on their way, of 16 bytes from each input; a power of 2
  int least_run_units;  // short runs finish a small call sooner
};

// An SM has 64 KB on its way. The shortest run is one token of decode.
inline constexpr Tuning kForward{
    .blocks_per_sm = 4, .waves = 1, .rows_ahead = 8, .least_run_units = kSequenceUnits + 1};

// An SM has 64 KB on its way. With the registers of a third block, ptxas would work out a thread's
// eight sigmoids one after another. A run also walks kConvHistory tokens past its end.
inline constexpr Tuning kBackward{
    .blocks_per_sm = 2, .waves = 1, .rows_ahead = 8, .least_run_units = 8};

// After a longer piece, what was prefetched for the next one may have left the L2 cache.
inline constexpr int kMostPrefetchingTokens = 12;
inline constexpr int kMostPrefetchedRows = 4;

// Finding a repeated slot takes blocks away from the convolution, up to this share of them.
inline constexpr int kSlotsPerAuditBlock = 32;
inline constexpr int kBlocksPerAuditBlock = 8;

}  // namespace foveal::gpu::conv
