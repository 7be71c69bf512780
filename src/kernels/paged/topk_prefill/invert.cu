// Sorts the edges by the block that they name: a counting sort in four launches, with a thread for
// each edge. Atomics decide the order, on which no result depends. Nothing visits every counter, so
// a wide table costs no time. A window takes one more launch.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "arch/sm80/variants.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "kernels/common/token_owner.cuh"
#include "kernels/paged/topk_prefill/params.h"

namespace foveal::gpu::paged::topk_prefill {
namespace {

constexpr int kThreads = 256;

// Odd, so it permutes the counters. A short context's few would otherwise share cache lines, and
// atomics on one line take turns.
constexpr std::uint32_t kCounterSpread = 0x9E3779B1;

constexpr Link without_edge(int reason) { return {reason, 0, 0, 0, false, 0}; }

struct EdgeName {
  int index;
  int pack;
  int token;
  int entry;
};

FOVEAL_DEVICE Link make_link(const Plan& plan, const EdgeName& name) {
  const PagedBatch& batch = plan.problem.batch;
  const TokenOwner owner = owner_of(batch, name.token);
  const int kv_head = name.pack / plan.kv_head_packs;
  if (owner.request.rows.count <= plan.short_rows ||
      plan.united.take(owner.index, owner.request, name.token - owner.request.rows.first,
                       kv_head)) {
    return without_edge(Link::kForeign);
  }

  const auto block_at = [&](int entry) {
    return plan.problem.lists.block(name.token, kv_head, entry, owner.key_end);
  };
  const int block = block_at(name.entry);
  if (block < 0) return without_edge(Link::kSkipped);
  const int page = batch.page(owner.index, block);
  bool skipped = page < 0;
  for (int entry = 0; entry < name.entry; ++entry) skipped |= block_at(entry) == block;

  const auto keys_before = [&](int end) {
    return std::min(end - block * kListBlockKeys, int{kListBlockKeys});
  };
  const int keys = keys_before(owner.request.keys);
  const std::uint32_t run =
      (name.pack * batch.requests + owner.index) * batch.table_columns + block;
  return {.place = skipped ? Link::kSkipped : 0,
          .counter = run * kCounterSpread & plan.counter_mask,
          .page = page,
          .keys = static_cast<std::uint8_t>(keys),
          .ragged = keys_before(owner.request.key_end(0)) < keys,
          .visible = static_cast<std::uint16_t>(keys_before(owner.key_end))};
}

// Leaves out the keys before the token's window. Its request's last row has the latest window.
FOVEAL_DEVICE Link narrow_link(const Plan& plan, const EdgeName& name, Link link) {
  const PagedProblem& problem = plan.problem;
  const TokenOwner owner = owner_of(problem.batch, name.token);
  const int block =
      problem.lists.block(name.token, name.pack / plan.kv_head_packs, name.entry, owner.key_end);
  const auto first_key = [&](int row) {
    return std::max(owner.request.visible_keys(problem.options, row).begin - block * kListBlockKeys,
                    0);
  };
  const int first = first_key(name.token - owner.request.rows.first);
  if (first >= link.visible) return without_edge(Link::kSkipped);
  link.ragged |= first_key(owner.request.rows.count - 1) > 0;
  link.visible = static_cast<std::uint16_t>(KeySpan::from(first, link.visible).bits);
  return link;
}

enum class Step : std::uint8_t { link, narrow, count, allot, scatter };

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
  } else if constexpr (Now == Step::narrow) {
    stored = narrow_link(plan, name, link);
  } else if constexpr (Now == Step::count) {
    stored.place = static_cast<int>(arch::atomic_add(&counter, 1));
  } else if constexpr (Now == Step::allot) {
    if (link.place != 0) return;
    const std::uint32_t edges = counter;
    const Totals before{arch::atomic_add(&plan.totals[pass].word, Totals::one_run(edges).word)};
    plan.runs[pass_start + before.runs()] = {before.edges(), static_cast<int>(edges),
                                             link.page,      static_cast<std::uint16_t>(name.pack),
                                             link.keys,      link.ragged};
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
  launch_steps<Step::link>(plan, stream);
  if (has_window(plan.problem)) launch_steps<Step::narrow>(plan, stream);
  launch_steps<Step::count, Step::allot, Step::scatter>(plan, stream);
}

}  // namespace foveal::gpu::paged::topk_prefill
