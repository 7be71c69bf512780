// A task is some heads of one token. It widens its keys to fp32, a step at a time, and in an order
// that nothing else in the batch can change.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <vector>

#include "core/arithmetic.h"
#include "core/latent_keys.h"
#include "core/latent_problem.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/latent_kernels.h"
#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace foveal::cpu {
namespace {

static_assert(LatentStep::kValues == kLatentChannels);
static_assert(LatentStep::kMostChannels == kLatentChannels + kRopeChannels);

auto step_function([[maybe_unused]] const Kernels& kernels) {
#ifdef __x86_64__
  if (&kernels == &avx512::kKernels) return avx512::attend_latents;
  if (&kernels == &avx2::kKernels) return avx2::attend_latents;
#endif
  return baseline::attend_latents;
}

void widen_row(const Kernels& kernels, const LatentCache& cache, std::int64_t page, int slot,
               float* target) {
  std::byte* const row = cache.row(page, slot);
  const auto multiply = [&](int first, int count, float scale) {
    for (float& value : std::span(target + first, static_cast<std::size_t>(count))) value *= scale;
  };
  if (!is_packed(cache.format)) {
    kernels.load_row({row, cache.dtype}, {}, cache.channels, target);
    if (cache.scale != nullptr) multiply(0, cache.channels, *cache.scale);
    return;
  }
  const PackedLayout layout = layout_of(cache.format);
  kernels.load_row({row, DType::float8_e4m3}, {}, layout.codes, target);
  kernels.load_row({row + layout.tail_offset, DType::bfloat16}, {}, layout.tail,
                   target + layout.codes);
  const std::byte* const scales = cache.scales(page, slot);
  for (int group = 0; group < layout.groups(); ++group) {
    float scale = 0;
    if (layout.has_e8m0) {
      scale = value_of_e8m0(std::to_integer<std::uint32_t>(scales[group]));
    } else {
      std::memcpy(&scale, scales + group * sizeof(float), sizeof(float));
    }
    multiply(group * layout.group, layout.group, scale);
  }
}

class Worker {
 public:
  Worker(const LatentProblem& problem, std::span<const int> owners)
      : problem_(problem), owners_(owners) {}

  void run(std::int64_t index) {
    const int head_sets = ceil_div(problem_.heads, LatentStep::kMostHeads);
    const auto token = static_cast<int>(index / head_sets);
    const int first_head = static_cast<int>(index % head_sets) * LatentStep::kMostHeads;
    const int heads = std::min(LatentStep::kMostHeads, problem_.heads - first_head);
    const int request_idx = owners_[static_cast<std::size_t>(token)];
    start(token, first_head, heads);
    for (int i = 0; i < problem_.source_count && request_idx >= 0; ++i)
      add_keys(problem_.sources[i], request_idx, token);
    if (step_->live_keys > 0) attend_(*step_);
    for (int i = 0; i < heads; ++i) finish(i, {0, token, first_head + i}, request_idx >= 0);
  }

 private:
  void start(int token, int first_head, int heads) {
    LatentStep& step = *step_;
    step.heads = round_up(heads, LatentStep::kHeadStep);
    step.channels = problem_.sources[0].cache.channels;
    step.live_keys = 0;
    step.scale = problem_.scale;
    for (int i = 0; i < step.heads; ++i) {
      const RowIndex row{0, token, first_head + std::min(i, heads - 1)};
      kernels_.load_row(problem_.q, row, kLatentChannels, step.q[i]);
      if (problem_.has_rope())
        kernels_.load_row(problem_.q_rope, row, kRopeChannels, step.q[i] + kLatentChannels);
      std::ranges::fill(step.values[i], 0.0F);
      step.largest[i] = -kInfinity;
      step.sum[i] = 0;
    }
  }

  void add_row(const LatentCache& cache, std::int64_t page, int slot) {
    widen_row(kernels_, cache, page, slot, step_->keys[step_->live_keys]);
    if (++step_->live_keys < LatentStep::kKeys) return;
    attend_(*step_);
    step_->live_keys = 0;
  }

  // Validation has refused a page that the cache does not have.
  void add_keys(const LatentKeys& keys, int request_idx, int token) {
    const PagedBatch& batch = keys.batch;
    const int entries = keys.lists.present() ? keys.lists.count(token) : 0;
    if (!keys.has_table()) {
      for (int entry = 0; entry < entries; ++entry) {
        const std::int64_t slot = keys.lists.value(token, entry);
        if (slot < 0 || slot >= keys.cache.capacity()) continue;
        const int page_size = keys.cache.page_slots.value();
        add_row(keys.cache, slot / page_size, static_cast<int>(slot % page_size));
      }
      return;
    }
    const Request request = keys.request(request_idx);
    const auto [begin, end] = keys.visible_rows(request, token - request.rows.first);
    const auto add = [&](int row) {
      add_row(keys.cache, batch.page(request_idx, batch.column_of(row)), batch.slot_of(row));
    };
    for (int row = begin; row < end && !keys.lists.present(); ++row) add(row);
    for (int entry = 0; entry < entries; ++entry) {
      const std::int64_t row = keys.lists.value(token, entry);
      if (row >= begin && row < end) add(static_cast<int>(row));
    }
  }

  [[nodiscard]] double sink_of(int head) const {
    // A row is converted a whole number of vectors at a time.
    const FloatVector& sinks = problem_.sinks;
    const int bytes = size_of(sinks.dtype);
    float stored[kMaxLanes] = {};
    float widened[kMaxLanes];
    std::memcpy(stored, static_cast<const std::byte*>(sinks.data) + head * sinks.stride * bytes,
                static_cast<std::size_t>(bytes));
    kernels_.load_row({stored, sinks.dtype}, {}, kMaxLanes, widened);
    return widened[0];
  }

  void finish(int index, RowIndex row, bool has_request) {
    LatentStep& step = *step_;
    const double largest = step.largest[index];
    const double sum = step.sum[index];
    const double keys_lse = largest + std::log(sum);
    double lse = keys_lse;
    double divisor = sum;
    if (has_request && problem_.sinks.data != nullptr) {
      const double sink = sink_of(row.head);
      divisor += std::exp(sink - largest);
      const double high = std::max(sink, keys_lse);
      const double low = std::min(keys_lse, sink);
      lse = std::isinf(high) ? high : high + std::log1p(std::exp(low - high));
    }
    if (problem_.lse_of_keys) lse = sum == 0 ? kInfinity : keys_lse;
    for (float& value : step.values[index])
      value = sum == 0 ? 0 : static_cast<float>(value / divisor);
    kernels_.store_row(problem_.out, row, kLatentChannels, step.values[index]);
    const auto store = [&](const RowScalars& target, double value) {
      if (target.data == nullptr) return;
      target.data[target.strides.offset(0, row.token, row.head)] = static_cast<float>(value);
    };
    store(problem_.lse, lse);
    store(problem_.max_logits, largest);
  }

  const LatentProblem& problem_;
  std::span<const int> owners_;
  const Kernels& kernels_ = chosen_kernels();
  void (*attend_)(LatentStep&) = step_function(kernels_);
  std::unique_ptr<LatentStep> step_ = std::make_unique<LatentStep>();
};

double most_keys(const LatentKeys& keys) {
  if (keys.lists.present()) return keys.lists.length;
  return std::min<double>(keys.batch.most_keys(), keys.window_left + 1.0 + keys.window_right);
}

}  // namespace

void latent_attention(const LatentProblem& problem) {
  with_scratch("latent_attention", [&] {
    std::vector<int> owners(static_cast<std::size_t>(problem.tokens()), -1);
    for (int index = 0; index < problem.requests(); ++index) {
      const TokenRange rows = problem.sources[0].query_rows(index);
      std::fill_n(owners.begin() + rows.first, rows.count, index);
    }
    double keys = 0;
    for (int i = 0; i < problem.source_count; ++i) keys += most_keys(problem.sources[i]);
    parallel_for_workers(
        std::int64_t{problem.tokens()} * ceil_div(problem.heads, LatentStep::kMostHeads),
        threads_for(keys * problem.tokens() * problem.heads * 2 * kLatentChannels),
        [&] { return Worker(problem, owners); });
  });
}

}  // namespace foveal::cpu
