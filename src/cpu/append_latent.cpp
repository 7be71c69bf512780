#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/latent_keys.h"
#include "core/latent_problem.h"
#include "core/quantize_problem.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

// An element takes about as long as this many multiply-adds.
constexpr double kElementCost = 16;
constexpr QuantizeTask kOneRow{.batch = 0, .tokens = {0, 1}};

QuantizeProblem to_codes(float* values, int count, std::byte* codes, float* scale) {
  return {.shape = {1, 1, 1, count},
          .x = {values, DType::float32},
          .out = {codes, DType::float8_e4m3},
          .scale = {scale}};
}

void pack_row(const Kernels& kernels, LatentFormat format, float* values, std::byte* row,
              std::byte* scales) {
  const PackedLayout layout = layout_of(format);
  std::memset(scales, 0, static_cast<std::size_t>(layout.scale_bytes));
  for (int group = 0; group < layout.groups(); ++group) {
    const int first = group * layout.group;
    float scale = 0;
    const QuantizeProblem codes = to_codes(values + first, layout.group, row + first, &scale);
    float largest = 0;
    kernels.find_largest(codes, kOneRow, &largest);
    scale = packed_scale_for(largest, format);
    kernels.quantize(codes, kOneRow);
    if (layout.has_e8m0) {
      scales[group] = std::byte{e8m0_of(scale)};
    } else {
      std::memcpy(scales + group * sizeof(float), &scale, sizeof(float));
    }
  }
  kernels.store_row({row + layout.tail_offset, DType::bfloat16}, {}, layout.tail,
                    values + layout.codes);
}

void append_row(const AppendLatentProblem& problem, int token, const Kernels& kernels) {
  const LatentCache& cache = problem.cache;
  float values[kLatentChannels + kRopeChannels];
  kernels.load_row(problem.x, {0, token, 0}, problem.x_channels, values);
  if (problem.x_rope.data != nullptr)
    kernels.load_row(problem.x_rope, {0, token, 0}, kRopeChannels, values + problem.x_channels);
  const auto [page, slot] = problem.places.place_of(problem.places.slots[token]);
  std::byte* const row = cache.row(page, slot);
  if (is_packed(cache.format)) {
    pack_row(kernels, cache.format, values, row, cache.scales(page, slot));
  } else if (cache.format == LatentFormat::e4m3) {
    float scale = cache.scale != nullptr ? *cache.scale : 1;
    kernels.quantize(to_codes(values, cache.channels, row, &scale), kOneRow);
  } else {
    kernels.store_row({row, cache.dtype}, {}, cache.channels, values);
  }
}

}  // namespace

void append_latent(const AppendLatentProblem& problem) {
  const Kernels& kernels = chosen_kernels();
  const AppendProblem& places = problem.places;
  const int threads = threads_for(kElementCost * places.tokens * problem.cache.channels);
  parallel_for(places.tokens, threads, [&](std::int64_t token) {
    // Validation has refused those past the cache.
    if (places.slots[token] >= 0) append_row(problem, static_cast<int>(token), kernels);
  });
}

}  // namespace foveal::cpu
