// Ordinary loads and stores.
#include "arch/sm80/memory.cuh"

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "arch/sm80/thread.cuh"
#include "arch/sm90/memory.cuh"
#include "failure.h"
#include "global_memory.h"
#include "machine.h"
#include "scheduler.h"
#include "shared_memory.h"

namespace foveal::emulator {
namespace {

// A lane's part in moving four 8 x 8 matrices.
template <class Row>
struct MatrixLane {
  Row* address;
  arch::Bytes16 row;
  std::uint32_t fragment[4];
};

// Calls `visit` with each word of a row and the word of a fragment that it matches.
template <class Lane, class Visit>
void match_words(Visit visit) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      visit(operand_of<Lane>(8 * matrix + lane / 4).row.words[lane % 4],
            operand_of<Lane>(lane).fragment[matrix]);
    }
  }
}

// Transposes each of the four matrices that the warp's fragments hold.
void transpose(std::uint32_t (&fragment)[4]) {
  struct Lane {
    std::uint16_t before[4][2];
    std::uint16_t after[4][2];
  } mine{};
  std::memcpy(&mine.before, &fragment, sizeof(fragment));
  if (gather_full_warp("a transposing matrix move", &mine)) {
    for (int i = 0; i < 4 * 64; ++i) {
      const int matrix = i / 64;
      const int row = i / 8 % 8;
      const int column = i % 8;
      operand_of<Lane>(4 * row + column / 2).after[matrix][column % 2] =
          operand_of<Lane>(4 * column + row / 2).before[matrix][row % 2];
    }
    release_warp();
  }
  std::memcpy(&fragment, &mine.after, sizeof(fragment));
}

}  // namespace

void* shared_storage(std::size_t bytes) {
  const SharedMemory& shared = this_block().shared;
  if (bytes > static_cast<std::size_t>(shared.size())) {
    fail("the kernel's shared storage has ", bytes, " bytes, but the launch gave ", shared.size());
  }
  return shared.at(0);
}

}  // namespace foveal::emulator

namespace foveal::arch {

using namespace emulator;

std::uint32_t shared_address(const void* pointer) {
  return kFirstSharedAddress +
         this_block().shared.offset_of(pointer, 1, "the argument of shared_address");
}

Bytes16 load_shared(const void* address) {
  Bytes16 value{};
  this_block().shared.load(address, &value);
  return value;
}

void store_shared(void* address, const Bytes16& value) {
  this_block().shared.store(address, &value, this_thread().index);
}

Bytes16 load_streaming(const void* address) {
  require_global("load_streaming", address);
  Bytes16 value{};
  std::memcpy(&value, address, sizeof(value));
  return value;
}

void store_global(void* address, const Bytes16& value) {
  require_global("store_global", address);
  std::memcpy(address, &value, sizeof(value));
}

void load_matrices(std::uint32_t (&fragment)[4], const void* row) {
  using Lane = MatrixLane<const void>;
  Lane mine{.address = row, .row = {}, .fragment = {}};
  if (gather_full_warp("load_matrices", &mine)) {
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      operand_of<Lane>(lane).row = load_shared(operand_of<Lane>(lane).address);
    }
    match_words<Lane>([](auto in_row, auto& in_fragment) { in_fragment = in_row; });
    release_warp();
  }
  std::memcpy(&fragment, &mine.fragment, sizeof(fragment));
}

void store_matrices(void* row, const std::uint32_t (&fragment)[4]) {
  using Lane = MatrixLane<void>;
  Lane mine{.address = row, .row = {}, .fragment = {}};
  std::memcpy(&mine.fragment, &fragment, sizeof(fragment));
  if (!gather_full_warp("store_matrices", &mine)) return;
  match_words<Lane>([](auto& in_row, auto in_fragment) { in_row = in_fragment; });
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const Lane& part = operand_of<Lane>(lane);
    this_block().shared.store(part.address, &part.row, this_warp().lanes[lane].index);
  }
  release_warp();
}

void load_transposed_matrices(std::uint32_t (&fragment)[4], const void* row) {
  load_matrices(fragment, row);
  transpose(fragment);
}

void store_transposed_matrices(void* row, const std::uint32_t (&fragment)[4]) {
  std::uint32_t transposed[4] = {fragment[0], fragment[1], fragment[2], fragment[3]};
  transpose(transposed);
  store_matrices(row, transposed);
}

void fence_async_proxy() { this_block().shared.fence(this_thread().index); }

}  // namespace foveal::arch
