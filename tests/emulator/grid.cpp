// The life of a launch: blocks start, threads exit, and a fault becomes an `Error`.
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "arch/launch.cuh"
#include "arch/runtime.h"
#include "arch/sm80/thread.cuh"
#include "arch/sm90/cluster.cuh"
#include "cluster.h"
#include "core/arithmetic.h"
#include "core/trace.h"
#include "deadlock.h"
#include "failure.h"
#include "fiber.h"
#include "machine.h"
#include "registers.h"
#include "scheduler.h"
#include "settings.h"
#include "sync.h"

namespace foveal::emulator {
namespace {

// More would find no new faults, and each thread's stack costs the process two mappings.
constexpr int kMostResidentBlocks = 16;

struct Launch {
  arch::LaunchShape shape;
  void (*body)(const void*) = nullptr;
  const void* params = nullptr;
  int started_blocks = 0;
  std::vector<std::span<Block>> vacant;
  std::string failure;
};

Launch launch;

void validate(const arch::LaunchShape& shape, int cluster_blocks, const Settings& settings) {
  const auto require = [](const char* name, int value, int least, int most) {
    if (value >= least && value <= most) return;
    fail("cannot launch a kernel with ", name, " = ", value, "; it must be from ", least, " to ",
         most);
  };
  require("blocks", shape.blocks, 1, INT32_MAX);
  require("threads", shape.threads, 1, 1024);
  require("shared_bytes", shape.shared_bytes, 0, (settings.hopper ? 227 : 99) * 1024);
  require("cluster_blocks", cluster_blocks, 1, settings.hopper ? arch::kMostClusterBlocks : 1);
  if (shape.blocks % cluster_blocks != 0) {
    fail("cannot launch ", shape.blocks, " blocks in clusters of ", cluster_blocks);
  }
}

bool has_exited(const Block& block) { return block.live == 0; }

void exit_block(Block& block) {
  if (block.incoming_writes != 0) {
    fail("the block exits while a copy to its shared memory is in flight");
  }
  if (!block.stores.empty()) fail("the block exits while a store_box is in flight");
  check_register_budget(block);
  if (std::ranges::all_of(block.cluster, has_exited)) launch.vacant.push_back(block.cluster);
}

void exit_thread() {
  const Thread& thread = this_thread();
  Warp& warp = this_warp();
  Block& block = this_block();
  if (thread.products_in_flight != 0) fail("the thread exits while a wgmma is in flight");
  if (!thread.copies.empty()) fail("the thread exits while a copy_async is in flight");
  warp.live &= ~bit(thread.lane);
  if (warp.live == 0) {
    block.live &= ~bit(warp.index);
    finish_block_sync(block);
    finish_cluster_sync(block.cluster);
    if (has_exited(block)) exit_block(block);
  } else if (warp.gathered == warp.live) {
    warp.leader = std::countr_zero(warp.live);
    wake(warp, bit(warp.leader));
  }
  suspend();
}

// An exception cannot pass from a fiber to the host thread, so its text does.
void thread_main() {
  try {
    launch.body(launch.params);
    exit_thread();
  } catch (const std::exception& error) {
    launch.failure = join("block ", this_block().index, ", warp ", this_warp().index, ", lane ",
                          this_thread().lane, ": ", error.what());
  }
  leave_kernel();
}

void start_block(Block& block) {
  const int warps = ceil_div(launch.shape.threads, kWarpLanes);
  block.index = launch.started_blocks++;
  block.shared.reset(read_settings().stale_byte);
  block.barriers.clear();
  block.named_barriers = {};
  block.cluster_sync = {};
  block.warps.assign(warps, {});
  block.warpgroups.resize(warps / kWarpgroupWarps);
  for (int index = 0; index < launch.shape.threads; ++index) {
    Thread& thread = block.threads[index];
    Warp& warp = block.warps[index / kWarpLanes];
    const int lane = index % kWarpLanes;
    if (lane == 0) warp = {.block = &block, .lanes = &thread, .index = index / kWarpLanes};
    thread = {.fiber = thread.fiber, .warp = &warp, .block = &block, .index = index, .lane = lane};
    thread.fiber->restart(thread_main);
    warp.live |= bit(lane);
    block.live |= bit(warp.index);
  }
  wake_warps(block, block.live);
}

// The places in which the grid's blocks run, one after another.
std::vector<Block> make_places(const arch::LaunchShape& shape, int cluster_blocks, int num_sms) {
  static std::deque<Fiber> fibers;  // kept, because mapping stacks costs more than most kernels
  const int resident_blocks =
      round_up(std::min({shape.blocks, num_sms, kMostResidentBlocks}), cluster_blocks);
  std::vector<Block> places;
  places.reserve(resident_blocks);
  std::size_t fibers_used = 0;
  for (int place = 0; place < resident_blocks; ++place) {
    Block& block = places.emplace_back(shape.threads, shape.shared_bytes);
    block.threads.resize(shape.threads);
    for (Thread& thread : block.threads) {
      if (fibers_used == fibers.size()) fibers.emplace_back();
      thread.fiber = &fibers[fibers_used++];
    }
  }
  for (int place = 0; place < resident_blocks; ++place) {
    places[place].cluster =
        std::span(places).subspan(place - place % cluster_blocks, cluster_blocks);
  }
  return places;
}

void run_blocks(std::vector<Block>& places) {
  for (Block& block : places) {
    if (&block == block.cluster.data()) launch.vacant.push_back(block.cluster);
  }
  do {
    if (!launch.failure.empty()) fail(launch.failure);
    while (!launch.vacant.empty() && launch.started_blocks < launch.shape.blocks) {
      for (Block& block : launch.vacant.back()) start_block(block);
      launch.vacant.pop_back();
    }
  } while (step());
  for (const Block& block : places) {
    if (!has_exited(block)) fail(describe_deadlock(block));
  }
}

}  // namespace

void run_grid(const trace::KernelName& name, const arch::LaunchShape& shape, int cluster_blocks,
              void (*body)(const void*), const void* params) {
  trace::record(name, shape.blocks, shape.threads, shape.shared_bytes);
  static std::mutex one_launch_at_a_time;
  const std::scoped_lock lock(one_launch_at_a_time);
  const Settings settings = read_settings();
  validate(shape, cluster_blocks, settings);
  reset_scheduler(settings);
  launch = {.shape = shape, .body = body, .params = params, .vacant = {}, .failure = {}};
  std::vector<Block> places = make_places(shape, cluster_blocks, settings.num_sms);
  try {
    run_blocks(places);
  } catch (const Error& error) {
    fail("the emulated kernel failed: ", error.what());
  }
}

}  // namespace foveal::emulator

int foveal::arch::block_count() { return emulator::launch.shape.blocks; }
