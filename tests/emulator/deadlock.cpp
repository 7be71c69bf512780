#include "deadlock.h"

#include <bit>
#include <cstddef>
#include <string>

#include "failure.h"
#include "machine.h"

namespace foveal::emulator {
namespace {

std::string describe(const Warp& warp) {
  if (warp.live == 0) return "exited";
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    if ((warp.live & bit(lane)) == 0) continue;
    if (const PhaseBarrier* const barrier = warp.lanes[lane].awaited) {
      return join("waiting for phase ", barrier->phase, " of the barrier at shared offset ",
                  barrier->offset, ", which lacks ", barrier->missing_arrivals, " of ",
                  barrier->arrivals_per_phase, " arrivals and ", barrier->missing_bytes, " bytes");
    }
  }
  for (int id = 0; id < kNamedBarriers; ++id) {
    const NamedBarrier& barrier = warp.block->named_barriers[id];
    if ((barrier.waiting & bit(warp.index)) != 0) {
      return join("waiting at named barrier ", id, ", which has ",
                  std::popcount(barrier.arrived) * kWarpLanes, " of ", barrier.threads, " threads");
    }
  }
  return join("waiting at ", warp.instruction);
}

}  // namespace

std::string describe_deadlock(const Block& block) {
  std::string text = "deadlock";
  for (std::size_t first = 0, last = 0; first < block.warps.size(); first = ++last) {
    const std::string state = describe(block.warps[first]);
    while (last + 1 < block.warps.size() && describe(block.warps[last + 1]) == state) ++last;
    const std::string warps =
        first == last ? join("warp ", first) : join("warps ", first, " to ", last);
    text += join("\n  block ", block.index, ", ", warps, ": ", state);
  }
  return text;
}

}  // namespace foveal::emulator
