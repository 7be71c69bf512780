// A block reads one meeting of an element mask. Its threads take the elements as a warpgroup that
// owns the keys will want them, and copy a bias in that order.
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/attention_problem.h"
#include "core/geometry.h"
#include "foveal/tensor.h"
#include "kernels/masks/sm90/meeting_kernels.h"
#include "kernels/masks/sm90/tile_bits.cuh"
#include "kernels/masks/tile_meetings.h"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu {
namespace {

constexpr int kThreads = tile::kWarpgroupThreads;
constexpr int kOwnElements = kMeetingTokens * kMeetingTokens / kThreads;

struct TableParams {
  AttentionProblem problem;
  TileMeetings meetings;
  Divisor key_tiles;
  Divisor query_tiles;
  Divisor heads;
  int bias_tiles;  // fewer than the meetings, if only lengths tell the batch entries apart
};

struct Findings {
  std::uint64_t of_key[kMeetingTokens];
  bool adds[tile::kWarpgroupWarps];  // a visible element is not 0

  [[nodiscard]] FOVEAL_DEVICE bool any_adds() const {
    return adds[0] || adds[1] || adds[2] || adds[3];
  }
};

struct Place {
  int batch;
  int head;
  int query_tile;
  int key_tile;
};

FOVEAL_DEVICE int own_key(int row) {
  return arch::thread_index() / tile::kWarpThreads * tile::kWarpRows + tile::fragment_row(row);
}

FOVEAL_DEVICE int query_of(int element) { return element / 4 * 8 + element % 2; }

template <class Stored, class T>
FOVEAL_DEVICE void copy_bias(void* tiles, const T (&elements)[kOwnElements]) {
  constexpr int kCount = 16 / sizeof(Stored);
  auto* const target = static_cast<tile::Vector<Stored, kCount>*>(tiles) +
                       (std::int64_t{arch::block_index()} * (kOwnElements / kCount * kThreads) +
                        arch::thread_index());
#pragma unroll
  for (int first = 0; first < kOwnElements; first += kCount) {
    tile::Vector<Stored, kCount> chunk;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<Stored, T>) {
        chunk.elements[i] = elements[first + i];
      } else {
        chunk.elements[i] = arch::to_float(elements[first + i]);
      }
    }
    target[first / kCount * kThreads] = chunk;
  }
}

// Tokens past the end repeat the last.
template <class T>
FOVEAL_DEVICE void read_tile(const TableParams& params, const Place& place, const T* mask,
                             Findings& findings) {
  const AttentionProblem& problem = params.problem;
  const Strides& strides = problem.mask.strides;
  const int first_query = place.query_tile * kMeetingTokens + tile::fragment_column();
  const T* keys[tile::kThreadRows];
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const int key = std::min(place.key_tile * kMeetingTokens + own_key(row), problem.kv_tokens - 1);
    keys[row] = mask + strides.offset(place.batch, 0, place.head) + key * problem.mask.key_stride;
  }
  T elements[kOwnElements];
#pragma unroll
  for (int i = 0; i < kOwnElements; ++i) {
    const int query = std::min(first_query + query_of(i), problem.q_tokens - 1);
    elements[i] = keys[i / 2 % 2][query * strides.token];
  }

  std::uint64_t shown[tile::kThreadRows] = {};
  bool adds = false;
#pragma unroll
  for (int i = 0; i < kOwnElements; ++i) {
    bool visible = false;
    if constexpr (sizeof(T) == 1) {
      visible = elements[i] != 0;
    } else {
      visible = arch::to_float(elements[i]) != -kInfinity;
      adds = adds || (visible && arch::to_float(elements[i]) != 0);
    }
    if (visible) shown[i / 2 % 2] |= std::uint64_t{1} << query_of(i);
  }
#pragma unroll
  for (int row = 0; row < tile::kThreadRows; ++row) {
    std::uint64_t word = shown[row] << tile::fragment_column();
    word |= arch::shuffle_xor(word, 1);
    word |= arch::shuffle_xor(word, 2);
    if (tile::fragment_column() == 0) findings.of_key[own_key(row)] = word;
  }
  adds = arch::any_lane(adds);
  if (tile::lane_index() == 0) findings.adds[arch::thread_index() / tile::kWarpThreads] = adds;
  arch::sync_block();

  if constexpr (sizeof(T) > 1) {
    if (arch::block_index() >= params.bias_tiles || !findings.any_adds()) return;
    params.meetings.bias_chunks == 8 ? copy_bias<float>(params.meetings.bias, elements)
                                     : copy_bias<T>(params.meetings.bias, elements);
  }
}

FOVEAL_DEVICE Meeting meet(const TableParams& params, const Place& place) {
  const AttentionProblem& problem = params.problem;
  const TileMeetings& meetings = params.meetings;
  const OpenPairs open =
      meetings.same_for_queries
          ? OpenPairs{kMeetingTokens, problem.kv_tokens, {-kMaxTokens, kMaxTokens}}
          : OpenPairs::of(problem, place.batch);
  // Other batch entries may need the copy of the bias.
  const bool shared = params.bias_tiles < arch::block_count();
  const Span reach =
      shared ? Span{0, problem.kv_tokens} : open.keys_of(span_of_tile(place.query_tile));
  if (reach.within(span_of_tile(place.key_tile)).size() == 0) return {};

  auto& findings = arch::shared_storage<Findings>();
  const auto read = [&](const auto* elements) { read_tile(params, place, elements, findings); };
  if (problem.mask.dtype == DType::boolean) {
    read(static_cast<const std::uint8_t*>(problem.mask.data));
  } else {
    tile::with_elements(problem.mask.data, problem.mask.dtype, read);
  }
  if (tile::warp_index() > 0) return {};
  const int lane = tile::lane_index();
  TileBits bits = TileBits{{findings.of_key[lane], findings.of_key[32 + lane]}}.transposed();
  return {bits.settle(open, place.query_tile, place.key_tile, meetings.bits, arch::block_index()),
          findings.any_adds() ? arch::block_index() % params.bias_tiles : -1};
}

FOVEAL_KERNEL(kThreads, 6) void tabulate_kernel(const FOVEAL_GRID_CONSTANT TableParams params) {
  arch::allow_next_kernel();
  const int row = arch::block_index() / params.key_tiles;
  const int unit = row / params.query_tiles;
  const Meeting meeting =
      meet(params, {unit / params.heads, unit % params.heads, row % params.query_tiles,
                    arch::block_index() % params.key_tiles});
  if (arch::thread_index() == 0) params.meetings.by_query[arch::block_index()] = meeting;
  // So that this kernel cannot end before the one ahead of it.
  if (arch::block_index() == 0) arch::wait_for_previous_kernel();
}

}  // namespace

void tabulate_mask(const AttentionProblem& problem, const TileMeetings& meetings, void* stream) {
  const int in_entry = meetings.heads * meetings.query_tiles * meetings.key_tiles;
  const int blocks = meetings.batches * in_entry;
  const bool shares_bias = meetings.bias != nullptr && problem.mask.strides.batch == 0;
  arch::launch<tabulate_kernel>(
      {blocks, kThreads, sizeof(Findings), true}, stream,
      TableParams{problem, meetings, Divisor(meetings.key_tiles), Divisor(meetings.query_tiles),
                  Divisor(meetings.heads), shares_bias ? in_entry : blocks});
}

}  // namespace foveal::gpu
