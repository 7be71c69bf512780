// Two small kernels plan the dense kernel's work. In the first, a warp finds the union of an item's
// lists, and keeps it if that is the cheaper way. The second queues the kept items, in order, so
// that those which run together share blocks in L2.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/paged_problem.h"
#include "core/tile_slots.h"
#include "kernels/common/unions.h"
#include "kernels/paged/topk_prefill/union_params.h"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::unions {
namespace {

constexpr int kUniteWarps = 4;
constexpr int kQueueThreads = 1024;

constexpr int kWordBlocks = 32;

// A bit for each block, counting back from the item's last.
struct Marks {
  std::uint32_t words[kMostBlocks / kWordBlocks];
  int before[kMostBlocks / kWordBlocks];  // how many bits the earlier words have
  std::uint32_t choosers[kMostSteps];
  int blocks[kMostSteps];
};

struct UniteStorage {
  Marks marks[kUniteWarps];
};

// The steps go from the last block back, since most tokens choose their own.
class Uniter {
 public:
  FOVEAL_DEVICE Uniter(const Params& params, Marks& marks) : params_(params), marks_(marks) {}

  FOVEAL_DEVICE dense::UnionItem unite(int kv_head, int place, int first_step) {
    const PagedProblem& problem = params_.problem;
    const Items& items = params_.items;
    const int request_idx = last_start_by(place, problem.batch.requests, [&](int index) {
      return items.first_place(index, problem.batch.request(index).rows.first);
    });
    const Request request = problem.batch.request(request_idx);
    const int tile_idx = place - items.first_place(request_idx, request.rows.first);
    const int first_row = tile_idx * items.tile_tokens.value();
    if (request.rows.count <= params_.short_rows || tile_idx < 0 || first_row >= request.rows.count)
      return {};
    const int tokens = std::min(request.rows.count - first_row, items.tile_tokens.value());
    const int visible = ceil_div(request.key_end(first_row + tokens - 1), kListBlockKeys);
    if (visible > kMostBlocks) return {};

    // Calls `visit(block, its bit's number, token)`. A lane takes a share of one token's list.
    const auto for_each_choice = [&](const auto& visit) {
      const int token = tile::lane_index() % params_.token_lanes;
      const int key_end = token < tokens ? request.key_end(first_row + token) : 0;
      const int row = request.rows.first + first_row + std::min(token, tokens - 1);
      const int shares = int{tile::kWarpThreads} / params_.token_lanes;
      const int length = problem.lists.length;
#pragma unroll 1
      for (int first = tile::lane_index() / params_.token_lanes; first < length;
           first += kAtOnce * shares) {
        int blocks[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          blocks[i] =
              problem.lists.block(row, kv_head, std::min(first + i * shares, length - 1), key_end);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (blocks[i] >= 0)
            visit(blocks[i], static_cast<unsigned>(visible - 1 - blocks[i]), token);
        }
      }
      arch::sync_warp();
    };

    const int words = ceil_div(visible, kWordBlocks);
    clear(marks_.words, words);
    for_each_choice([&](int /*block*/, unsigned bit, int /*token*/) {
      arch::atomic_or(&marks_.words[bit / kWordBlocks], 1U << bit % kWordBlocks);
    });
    const int steps = count_marks(words);
    if (steps > params_.most_steps) return {};

    clear(marks_.choosers, steps);
    for_each_choice([&](int block, unsigned bit, int token) {
      const std::uint32_t earlier =
          marks_.words[bit / kWordBlocks] & ((1U << bit % kWordBlocks) - 1);
      const int step = marks_.before[bit / kWordBlocks] + arch::count_bits(earlier);
      marks_.blocks[step] = block;
      arch::atomic_or(&marks_.choosers[step], 1U << token);
    });
    if (!write_steps(request_idx, params_.steps + first_step, steps)) return {};
    return {request_idx * problem.kv_heads + kv_head, tile_idx, first_step, steps};
  }

 private:
  static constexpr int kAtOnce = 4;  // entries on their way to a lane

  FOVEAL_DEVICE static void clear(std::uint32_t* words, int count) {
    for (int index = tile::lane_index(); index < count; index += tile::kWarpThreads)
      words[index] = 0;
    arch::sync_warp();
  }

  [[nodiscard]] FOVEAL_DEVICE int count_marks(int words) const {
    int total = 0;
    for (int first = 0; first < words; first += tile::kWarpThreads) {
      const int index = first + tile::lane_index();
      const int own = index < words ? arch::count_bits(marks_.words[index]) : 0;
      const int through = total + tile::running_sum(own);
      marks_.before[index] = through - own;
      total = arch::shuffle(through, tile::kWarpThreads - 1);
    }
    return total;
  }

  // Returns whether they are the cheaper way.
  FOVEAL_DEVICE bool write_steps(int request_idx, dense::UnionStep* steps, int count) const {
    const PagedProblem& problem = params_.problem;
    int own_choices = 0;
    for (int index = tile::lane_index(); index < count; index += tile::kWarpThreads) {
      const int block = marks_.blocks[index];
      const int page = problem.batch.page(request_idx, block);
      steps[index] = {block * kListBlockKeys, page, page < 0 ? 0 : marks_.choosers[index]};
      own_choices += arch::count_bits(marks_.choosers[index]);
    }
    const int choices = arch::shuffle(tile::running_sum(own_choices), tile::kWarpThreads - 1);
    // Starting and finishing an item costs about a step.
    return (count + 1) * kStepRows <= choices * (problem.heads / problem.kv_heads);
  }

  const Params& params_;
  Marks& marks_;
};

FOVEAL_KERNEL(kUniteWarps* tile::kWarpThreads, 8)
void unite_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  const int warp = tile::warp_index();
  const int number = arch::block_index() * kUniteWarps + warp;
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  if (number >= params.item_count()) return;
  const Items& items = params.items;
  const int kv_head = number / items.places;
  const int place = number % items.places;
  const dense::UnionItem item = Uniter(params, arch::shared_storage<UniteStorage>().marks[warp])
                                    .unite(kv_head, place, number * params.most_steps);
  if (tile::lane_index() == 0) items.all[items.index(kv_head, place)] = item;
}

struct QueueStorage {
  int warp_counts[kQueueThreads / tile::kWarpThreads];
};

// One block, in which each thread has a run of items.
FOVEAL_KERNEL(kQueueThreads, 1)
void queue_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  auto& shared = arch::shared_storage<QueueStorage>();
  const int run = ceil_div(params.item_count(), kQueueThreads);
  const int first = arch::thread_index() * run;
  const int end = std::min(first + run, params.item_count());
  arch::allow_next_kernel();
  arch::wait_for_previous_kernel();
  int own_count = 0;
  for (int index = first; index < end; ++index)
    own_count += params.items.all[index].steps > 0 ? 1 : 0;

  const int lane = tile::lane_index();
  const int warp = tile::warp_index();
  const int through_thread = tile::running_sum(own_count);
  if (lane == tile::kWarpThreads - 1) shared.warp_counts[warp] = through_thread;
  arch::sync_block();
  const int through_warp = tile::running_sum(shared.warp_counts[lane]);
  const int total = arch::shuffle(through_warp, tile::kWarpThreads - 1);
  const bool enough = total >= params.least_items;
  if (arch::thread_index() == 0)
    *params.counts = {static_cast<std::uint32_t>(enough ? total : 0), 0};

  int queued =
      arch::shuffle(through_warp, warp) - shared.warp_counts[warp] + through_thread - own_count;
  for (int index = first; own_count > 0 && index < end; ++index) {
    dense::UnionItem& item = params.items.all[index];
    if (!enough) item.steps = 0;
    if (item.steps > 0) params.queue[queued++] = item;
  }
}

}  // namespace

void launch_planning(const Params& params, void* stream) {
  arch::launch<unite_kernel>({.blocks = ceil_div(params.item_count(), kUniteWarps),
                              .threads = kUniteWarps * tile::kWarpThreads,
                              .shared_bytes = sizeof(UniteStorage),
                              .overlap_previous = true},
                             stream, params);
  arch::launch<queue_kernel>(
      {.threads = kQueueThreads, .shared_bytes = sizeof(QueueStorage), .overlap_previous = true},
      stream, params);
}

}  // namespace foveal::gpu::paged::unions
