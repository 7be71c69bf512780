#include "arch/sm80/barrier.cuh"
#include "arch/sm80/memory.cuh"

#include <cstdint>
#include <vector>

#include "arch/sm80/async_copy.cuh"
#include "arch/sm90/gather.cuh"
#include "arch/sm90/memory.cuh"
#include "device.h"

namespace foveal::testing {
namespace {

using Memory = KernelTest;
using arch::Bytes16;

// Each kernel starts with word i of its 32 x 4 words equal to i, and scatters the rows.
FOVEAL_DEVICE Bytes16 numbered_words(std::uint32_t lane) {
  return {{4 * lane, 4 * lane + 1, 4 * lane + 2, 4 * lane + 3}};
}

FOVEAL_KERNEL(32, 1) void load_fragments(std::uint32_t* out) {
  auto& rows = arch::shared_storage<Bytes16[32]>();
  const int lane = arch::thread_index();
  arch::store_shared(&rows[lane], numbered_words(lane));
  arch::sync_warp();
  Bytes16 fragment{};
  arch::load_matrices(fragment.words, &rows[lane * 7 % 32]);
  arch::store_global(out + 4 * lane, fragment);
}

TEST_F(Memory, LoadMatricesDealsRowsToLanes) {
  const DeviceArray<std::uint32_t> out(128, ~0U);
  run<load_fragments>({.shared_bytes = 512}, out.data());
  EXPECT_EQ(out.read(), tabulate<std::uint32_t>(128, [](int i) {
              const int lane = i / 4;
              const int naming_lane = 8 * (i % 4) + lane / 4;
              return naming_lane * 7 % 32 * 4 + lane % 4;
            }));
}

FOVEAL_KERNEL(32, 1) void store_fragments(std::uint32_t* out) {
  auto& rows = arch::shared_storage<Bytes16[32]>();
  const int lane = arch::thread_index();
  arch::store_matrices(&rows[31 - lane], numbered_words(lane).words);
  arch::sync_warp();
  arch::store_global(out + 4 * lane, arch::load_shared(&rows[lane]));
}

TEST_F(Memory, StoreMatricesGathersRowsFromLanes) {
  const DeviceArray<std::uint32_t> out(128, ~0U);
  run<store_fragments>({.shared_bytes = 512}, out.data());
  EXPECT_EQ(out.read(), tabulate<std::uint32_t>(128, [](int i) {
              const int naming_lane = 31 - i / 4;
              const int holding_lane = naming_lane % 8 * 4 + i % 4;
              return 4 * holding_lane + naming_lane / 8;
            }));
}

// As `numbered_words`, but it is the 32 x 8 elements of 16 bits that are numbered.
FOVEAL_DEVICE Bytes16 numbered_elements(std::uint32_t lane) {
  Bytes16 row = numbered_words(lane);
  for (std::uint32_t& word : row.words) word = 2 * word | (2 * word + 1) << 16;
  return row;
}

FOVEAL_KERNEL(32, 1) void load_transposed_fragments(std::uint16_t* out) {
  auto& rows = arch::shared_storage<Bytes16[32]>();
  const int lane = arch::thread_index();
  arch::store_shared(&rows[lane], numbered_elements(lane));
  arch::sync_warp();
  Bytes16 fragment{};
  arch::load_transposed_matrices(fragment.words, &rows[lane * 7 % 32]);
  arch::store_global(out + 8 * lane, fragment);
}

// Of each matrix, lane l holds rows 2 * (l % 4) and the next of column l / 4.
TEST_F(Memory, LoadTransposedMatricesDealsColumnsToLanes) {
  const DeviceArray<std::uint16_t> out(256, 0xFFFF);
  run<load_transposed_fragments>({.shared_bytes = 512}, out.data());
  EXPECT_EQ(out.read(), tabulate<std::uint16_t>(256, [](int i) {
              const int lane = i / 8;
              const int matrix = i % 8 / 2;
              const int naming_lane = 8 * matrix + 2 * (lane % 4) + i % 2;
              return naming_lane * 7 % 32 * 8 + lane / 4;
            }));
}

FOVEAL_KERNEL(32, 1) void store_transposed_fragments(std::uint16_t* out) {
  auto& rows = arch::shared_storage<Bytes16[32]>();
  const int lane = arch::thread_index();
  arch::store_transposed_matrices(&rows[31 - lane], numbered_elements(lane).words);
  arch::sync_warp();
  arch::store_global(out + 8 * lane, arch::load_shared(&rows[lane]));
}

TEST_F(Memory, StoreTransposedMatricesGathersColumnsFromLanes) {
  const DeviceArray<std::uint16_t> out(256, 0xFFFF);
  run<store_transposed_fragments>({.shared_bytes = 512}, out.data());
  EXPECT_EQ(out.read(), tabulate<std::uint16_t>(256, [](int i) {
              const int naming_lane = 31 - i / 8;
              const int matrix = naming_lane / 8;
              const int row = naming_lane % 8;
              const int holding_lane = 4 * (i % 8) + row / 2;
              return 8 * holding_lane + 2 * matrix + row % 2;
            }));
}

FOVEAL_KERNEL(32, 1) void copy_first_half_reversed(std::uint32_t* words) {
  const int lane = arch::thread_index();
  arch::store_global(words + 4 * lane, numbered_words(lane));
  arch::sync_warp();
  arch::prefetch_global(words + lane);
  arch::store_global(words + 128 + 4 * lane, arch::load_streaming(words + 4 * (31 - lane)));
}

TEST_F(Memory, StreamingLoadsSeeEarlierStores) {
  const DeviceArray<std::uint32_t> words(256, ~0U);
  run<copy_first_half_reversed>({}, words.data());
  EXPECT_EQ(words.read(), tabulate<std::uint32_t>(
                              256, [](int i) { return i < 128 ? i : (63 - i / 4) * 4 + i % 4; }));
}

// Two groups of 32 rows are on their way at once. Each is written back reversed as soon as it
// lands.
FOVEAL_KERNEL(32, 1) void reverse_through_copies(std::uint32_t* words) {
  auto& rows = arch::shared_storage<Bytes16[64]>();
  const int lane = arch::thread_index();
  for (int row = lane; row < 64; row += 32) {
    arch::copy_async(&rows[row], words + 4 * row, row % 3 != 0);
    arch::commit_copies();
  }
  arch::commit_copies();  // an empty group counts too
  arch::wait_for_copies<2>();
  arch::sync_warp();
  arch::store_global(words + 4 * lane, arch::load_shared(&rows[31 - lane]));
  arch::wait_for_copies<1>();
  arch::sync_warp();
  arch::store_global(words + 128 + 4 * lane, arch::load_shared(&rows[63 - lane]));
}

TEST_F(Memory, AsyncCopiesLandByGroupAndFillWithZeros) {
  const DeviceArray<std::uint32_t> words(tabulate<std::uint32_t>(256, [](int i) { return i + 1; }));
  run<reverse_through_copies>({.shared_bytes = 1024}, words.data());
  EXPECT_EQ(words.read(), tabulate<std::uint32_t>(256, [](int i) {
              const int row = i / 4 ^ 31;
              return row % 3 != 0 ? 4 * row + i % 4 + 1 : 0;
            }));
}

struct Gathered {
  Bytes16 rows[32];
  float numbers[32];
  arch::Barrier landed;
};

FOVEAL_KERNEL(32, 1) void reverse_through_a_barrier(std::uint32_t* words) {
  auto& shared = arch::shared_storage<Gathered>();
  const int lane = arch::thread_index();
  if (lane == 0) arch::init_barrier(shared.landed, 1);
  arch::publish_barriers();
  arch::sync_warp();
  arch::copy_async(&shared.rows[lane], words + 4 * lane);
  arch::copy_float_async(&shared.numbers[lane], reinterpret_cast<float*>(words) + 128 + lane,
                         lane % 3 != 0);
  arch::report_copies(shared.landed);
  arch::sync_warp();
  if (lane == 0) arch::arrive(shared.landed);
  arch::wait(shared.landed, 0);
  arch::store_global(words + 4 * lane, arch::load_shared(&shared.rows[31 - lane]));
  reinterpret_cast<float*>(words)[128 + lane] = shared.numbers[31 - lane];
}

TEST_F(Memory, ABarrierWaitsForReportedCopies) {
  const DeviceArray<std::uint32_t> words(tabulate<std::uint32_t>(160, [](int i) { return i + 1; }));
  run<reverse_through_a_barrier>({.shared_bytes = sizeof(Gathered)}, words.data());
  EXPECT_EQ(words.read(), tabulate<std::uint32_t>(160, [](int i) {
              if (i < 128) return 4 * (i / 4 ^ 31) + i % 4 + 1;
              return (159 - i) % 3 != 0 ? 128 + (159 - i) + 1 : 0;
            }));
}

constexpr int kMostSharedBytes = 227 * 1024;

FOVEAL_KERNEL(32, 1) void locate_shared_memory(std::uint32_t* out) {
  auto& bytes = arch::shared_storage<unsigned char[kMostSharedBytes]>();
  *out = arch::shared_address(&bytes[kMostSharedBytes - 1]);
}

TEST_F(Memory, SharedAddressesStartAtOneKilobyte) {
  const DeviceArray<std::uint32_t> out(1, 0);
  run<locate_shared_memory>({.threads = 1, .shared_bytes = kMostSharedBytes}, out.data());
  EXPECT_EQ(out.read()[0], 0x0003'8FFFU);
}

}  // namespace
}  // namespace foveal::testing
