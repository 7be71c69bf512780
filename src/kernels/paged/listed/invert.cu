// Sorts the edges by the block that they name: a counting sort in four launches, with a thread for
// each edge. Atomics decide the order, on which no result depends. Nothing visits every counter, so
// a wide table costs no time.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm80/variants.cuh"
#include "arch/sm90/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "kernels/paged/listed/params.h"

namespace foveal::gpu::paged::listed {
namespace {

constexpr int kThreads = 256;

// Odd, so it permutes the counters. A short context's few would otherwise share cache lines, and
// atomics on one line take turns.
constexpr std::uint32_t kCounterSpread = 0x9E3779B1;

struct EdgeName {
  int index;
  int pack;
  int token;
  int entry;
};

// The last request that starts at or before the token, if the offsets rise.
FOVEAL_DEVICE int find_request(const PagedBatch& batch, int token) {
  if (!batch.cu_seqlens_q.present()) {
    return std::min(token / batch.request_tokens, batch.requests - 1);
  }
  int low = 0;
  for (int high = batch.requests; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (batch.cu_seqlens_q[middle] <= token ? low : high) = middle;
  }
  return low;
}

FOVEAL_DEVICE Link make_link(const Plan& plan, const EdgeName& name) {
  const PagedBatch& batch = plan.problem.batch;
  const int request_idx = find_request(batch, name.token);
  const Request request = batch.request(request_idx);
  const int row = name.token - request.rows.first;
  if (request.rows.count <= plan.short_rows || row < 0 || row >= request.rows.count) {
    return {Link::kForeign, 0, 0, 0, 0};
  }

  const int key_end = request.key_end(row);
  const int kv_head = name.pack / plan.kv_head_packs;
  const auto block_at = [&](int entry) {
    return plan.problem.lists.block(name.token, kv_head, entry, key_end);
  };
  const int block = block_at(name.entry);
  if (block < 0) return {Link::kSkipped, 0, 0, 0, 0};
  const int page = batch.page(request_idx, block);
  bool skipped = page < 0;
  for (int entry = 0; entry < name.entry; ++entry) skipped |= block_at(entry) == block;

  const auto keys_before = [&](int end) {
    return static_cast<std::uint16_t>(std::min(end - block * kListBlockKeys, int{kListBlockKeys}));
  };
  const std::uint32_t run =
      (name.pack * batch.requests + request_idx) * batch.table_columns + block;
  return {.place = skipped ? Link::kSkipped : 0,
          .counter = run * kCounterSpread & plan.counter_mask,
          .page = page,
          .keys = keys_before(request.keys),
          .visible = keys_before(key_end)};
}

enum class Step : std::uint8_t { link, count, allot, scatter };

template <Step Now>
FOVEAL_DEVICE void take_step(const Plan& plan, const EdgeName& name) {
  Link& stored = plan.links[name.index];
  const Link link = Now == Step::link ? make_link(plan, name) : stored;
  if constexpr (Now == Step::link) {
    stored = link;
    if (name.index < plan.packs) plan.totals[name.index] = {};
  }
  if (link.place < 0) return;

  std::uint32_t& counter = plan.counters[link.counter];
  const int pass = name.pack / plan.pass_packs;
  const int pass_start = plan.edges_before(pass * plan.pass_packs.value());
  if constexpr (Now == Step::link) {
    counter = 0;
  } else if constexpr (Now == Step::count) {
    stored.place = static_cast<int>(arch::atomic_add(&counter, 1));
  } else if constexpr (Now == Step::allot) {
    if (link.place != 0) return;
    const std::uint32_t edges = counter;
    const Totals before{arch::atomic_add(&plan.totals[pass].word, Totals::one_run(edges).word)};
    plan.runs[pass_start + before.runs()] = {before.edges(), static_cast<int>(edges), link.page,
                                             static_cast<std::uint16_t>(name.pack), link.keys};
    counter = before.edges();
  } else {
    const int place = static_cast<int>(counter) + link.place;
    stored.place = place;
    plan.edges[pass_start + place] = {name.token, link.visible};
  }
}

template <Step Now>
FOVEAL_KERNEL(kThreads, 4)
void invert_kernel(const FOVEAL_GRID_CONSTANT Plan plan) {
  arch::allow_next_kernel();
  const int index = arch::block_index() * kThreads + arch::thread_index();
  const int list = index / plan.entries;
  const EdgeName name{index, list / plan.tokens, plan.first_token + list % plan.tokens,
                      index % plan.entries};
  arch::wait_for_previous_kernel();
  if (name.pack < plan.packs) take_step<Now>(plan, name);
}

template <Step... Steps>
void launch_steps(const Plan& plan, void* stream) {
  const arch::LaunchShape shape{.blocks = ceil_div(plan.edges_before(plan.packs), kThreads),
                                .threads = kThreads,
                                .overlap_previous = true};
  (arch::launch<invert_kernel<Steps>>(shape, stream, plan), ...);
}

}  // namespace

void launch_inversion(const Plan& plan, void* stream) {
  launch_steps<Step::link, Step::count, Step::allot, Step::scatter>(plan, stream);
}

}  // namespace foveal::gpu::paged::listed
