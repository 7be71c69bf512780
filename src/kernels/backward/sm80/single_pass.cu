// The backward pass on mma.sync with five products, for calls without masks that need not repeat.
//
// A block owns 128 keys, and 32 queries a step stream past. Reads of shared memory set the speed,
// so a warp has 32 keys, which each fragment of a step then serves. Its registers hold only one of
// their two gradients, so two warps share the keys:
//
//   warp      holds     first product    then                 second product
//   weigher   k, d_v    k q^T            P, for its partner   d_v += P d_out
//   partner   v, d_k    v d_out^T        dS, for all warps    d_k += dS q
//
// A step later the warps multiply all of dS by the keys, and add that to the sums of d_q.
//
//   barrier        who waits     for what
//   the block's    everyone      the step's copies and the last step's dS; P and the rest are free
//   a pair's       the partner   P
//
// It fails where Hopper's kernels do, and the same careful passes follow it (launch.h).
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/dropout.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/backward/sm80/item.cuh"
#include "kernels/backward/sm80/params.h"
#include "kernels/backward/sm80/products.cuh"
#include "kernels/backward/sm80/query_shares.cuh"
#include "kernels/backward/sm80/rows.cuh"
#include "kernels/backward/sm80/steps.cuh"
#include "kernels/common/row_terms.h"
#include "tile/dropout.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/masks.cuh"
#include "tile/shared_tile.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::backward::sm80 {
namespace {

constexpr int kPairs = kSinglePassThreads / tile::kWarpThreads / 2;
constexpr int kBands = kSinglePassKeys / kPairs / tile::kWarpRows;  // of 16 keys, in a warp
constexpr int kWidth = kSinglePassWidth;

// The first warp describes a step two steps ahead, and it is read until a step later.
struct StepNote {
  static constexpr int kSlots = 4;

  PaddedTerm terms[kStepRows];
  const char* rows[2];  // of its first query, in q and in d_out
  float* sums;
  int query;  // its first, from the sequence's start; it may be negative
  int head;
};

template <class T>
struct SinglePassStorage {
  // The last index tells q from d_out.
  tile::SharedTile<T, kStepRows, kWidth> streamed[2][2];
  QueryShares<T> shares;
  // In fragments. A dropped weight is negative.
  tile::Vector<float, 4> weights[kPairs][kBands * kStepRows / 8][tile::kWarpThreads];
  StepNote notes[StepNote::kSlots];
  // Read from here, these take no registers in the loop.
  Item item;
  int origin;  // of the steps: a query that starts a run of the sums
  int steps;   // for all heads of the group

  FOVEAL_DEVICE void start(const Item& found, int group) {
    const int first = std::max(found.begin + found.band.low, 0);
    const int end = std::min(found.end + found.band.high, found.streamed.count);
    item = found;
    origin = first - (found.streamed.first + first) % QuerySums::kRunTokens;
    steps = first < end ? ceil_div(end - origin, int{kStepRows}) * group : 0;
  }
};

template <class T>
class SinglePass {
 public:
  using Storage = SinglePassStorage<T>;

  FOVEAL_DEVICE SinglePass(const Params& params, Storage& shared)
      : params_(params), shared_(shared), item_(shared.item) {}

  FOVEAL_DEVICE void run() {
    write_note(0);
    write_note(1);
    arch::commit_copies();
    load_keys();
    arch::wait_for_copies<0>();
    arch::sync_block();
    copy_step(0);
    arch::commit_copies();
#pragma unroll 1
    for (int index = 0; index < shared_.steps; ++index) {
      arch::wait_for_copies<0>();
      arch::sync_block();
      copy_step(index + 1);
      write_note(index + 2);
      arch::commit_copies();
      add_step(index);
    }
    arch::sync_block();
    share(shared_.steps - 1);
    store();
  }

 private:
  using Tile = tile::Accumulator<kStepRows>;

  [[nodiscard]] FOVEAL_DEVICE bool weighs() const { return warp_ < kPairs; }
  [[nodiscard]] FOVEAL_DEVICE int pair() const { return warp_ & (kPairs - 1); }

  // Of a band, from the tile's first key.
  [[nodiscard]] FOVEAL_DEVICE int first_key(int band) const {
    return (pair() * kBands + band) * tile::kWarpRows;
  }

  [[nodiscard]] FOVEAL_DEVICE bool is_live(int query) const {
    return static_cast<unsigned>(query) < static_cast<unsigned>(item_.streamed.count);
  }

  [[nodiscard]] FOVEAL_DEVICE StepNote& note_of(unsigned index) const {
    return shared_.notes[index % StepNote::kSlots];
  }

  FOVEAL_DEVICE void write_note(int index) const {
    if (warp_ != 0 || index >= shared_.steps) return;
    const Candidate<true> candidate(params_, index);
    const int query = shared_.origin + candidate.step * kStepRows;
    const int head = candidate.query_head(item_);
    const int batch = item_.streamed.batch;
    const int token = item_.streamed.first + query;
    const int lane = tile::lane_index();
    StepNote& note = note_of(index);
    arch::copy_async(&note.terms[lane], params_.streamed_terms.terms_of(batch, head) + token + lane,
                     is_live(query + lane));
    if (lane != 0) return;
    const auto start_of = [&](const Rows& rows) {
      return static_cast<const char*>(rows.data) + rows.strides.offset(batch, token, head) * 2;
    };
    note.rows[0] = start_of(params_.streamed.scored);
    note.rows[1] = start_of(params_.streamed.valued);
    note.sums = params_.query_sums.of_token(batch, head, token);
    note.query = query;
    note.head = head;
  }

  // An idle row may hold NaN, so zeros take its place.
  FOVEAL_DEVICE void copy_step(int index) const {
    if (index >= shared_.steps) return;
    const StepNote& note = note_of(index);
    const int row = arch::thread_index() / tile::kPanelChunks;
    const int chunk = arch::thread_index() % tile::kPanelChunks;
    const bool counts = is_live(note.query + row) && !note.terms[row].term.idle();
    const auto copy = [&](int side, const Rows& rows, int width) {
      const T* const source =
          reinterpret_cast<const T*>(note.rows[side]) + row * rows.strides.token + 8 * chunk;
      arch::Bytes16* const target = shared_.streamed[index & 1][side].chunk(row, chunk);
#pragma unroll
      for (int panel = 0; panel < kWidth / 64; ++panel) {
        arch::copy_async(target + panel * kStepRows * tile::kPanelChunks, source + 64 * panel,
                         counts && 64 * panel + 8 * chunk < width);
      }
    };
    copy(0, params_.streamed.scored, params_.problem.head_dim);
    copy(1, params_.streamed.valued, params_.problem.value_dim);
  }

  FOVEAL_DEVICE void load_keys() {
    const AttentionProblem& problem = params_.problem;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      load_owned(owned_[band], weighs() ? params_.owned.scored : params_.owned.valued,
                 weighs() ? problem.head_dim : problem.value_dim, item_, first_key(band));
      if (weighs()) shared_.shares.keep_keys(owned_[band], first_key(band));
    }
  }

  // The weigher finds P while its partner shares, and shares while its partner ends the step.
  FOVEAL_DEVICE void add_step(int index) {
    const int stage = index & 1;
    const int side = weighs() ? 0 : 1;
    if (!weighs()) share(index - 1);
    Tile tiles[kBands];
    sum_over_channels<kBands>(tiles, from_registers(owned_), shared_.streamed[stage][side], 0);
    tile::Operand<T, kStepRows> rounded[kBands];
    if (weighs()) {
      weigh(tiles, index);
#pragma unroll
      for (int band = 0; band < kBands; ++band) rounded[band].round(tiles[band]);
    } else {
      differentiate(tiles, index);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        rounded[band].round(tiles[band]);
        shared_.shares.leave(rounded[band], stage, first_key(band));
      }
    }
    sum_over_rows<kBands>(sums_, rounded, shared_.streamed[stage][1 - side], 0);
    if (weighs()) share(index - 1);
  }

  // Calls `body` with each of the tiles' numbers and its query's term.
  template <class Body>
  FOVEAL_DEVICE static void for_each_pair(Tile (&tiles)[kBands], const StepNote& note,
                                          float RowTerm::* term, const Body& body) {
#pragma unroll
    for (int group = 0; group < Tile::kGroups; ++group) {
      const PaddedTerm* const own = &note.terms[8 * group + tile::fragment_column()];
      const float terms[] = {own[0].term.*term, own[1].term.*term};
#pragma unroll
      for (int i = 0; i < 4 * kBands; ++i) {
        body(i / 4, 4 * group + i % 4, tiles[i / 4].values[4 * group + i % 4], terms[i % 2]);
      }
    }
  }

  [[nodiscard]] FOVEAL_DEVICE tile::Vector<float, 4>& passed(int band, int group) const {
    return shared_.weights[pair()][band * Tile::kGroups + group][tile::lane_index()];
  }

  FOVEAL_DEVICE void weigh(Tile (&tiles)[kBands], int index) const {
    const StepNote& note = note_of(index);
    for_each_pair(tiles, note, &RowTerm::lse2,
                  [&](int /*band*/, int /*i*/, float& score, float lse2) {
                    score = arch::exp2(arch::fma(score, params_.scale.outer_log2, -lse2));
                  });
    const int key = item_.begin + first_key(0);
    const int last_key = key + kBands * tile::kWarpRows - 1;
    const int begin = std::max(last_key + item_.band.low, 0);
    const int end = std::min(key + item_.band.high + 1, item_.streamed.count);
    if (note.query < begin || note.query + kStepRows > end || last_key >= item_.end) {
      hide(tiles, key, note.query);
    }
    const bool drops = params_.problem.dropout.present();
    if (drops) mark_dropped(tiles, key, note);
#pragma unroll
    for (int i = 0; i < kBands * Tile::kGroups; ++i) {
      const float* const four = &tiles[i / Tile::kGroups].values[i % Tile::kGroups * 4];
      passed(i / Tile::kGroups, i % Tile::kGroups) = {{four[0], four[1], four[2], four[3]}};
    }
    arch::named_barrier_arrive(1 + pair(), 2 * tile::kWarpThreads);
    if (!drops) return;
#pragma unroll
    for (Tile& band : tiles) band.update([](float weight) { return weight < 0 ? 0 : weight; });
  }

  // Selects, since a hidden weight may be NaN.
  FOVEAL_DEVICE void hide(Tile (&tiles)[kBands], int first, int query) const {
#pragma unroll
    for (int row = 0; row < kBands * tile::kThreadRows; ++row) {
      const int key = first + tile::fragment_row(row);
      const int end =
          key < item_.end ? std::min(key + item_.band.high + 1, item_.streamed.count) : 0;
      const auto visible =
          tile::VisibleColumns::between(std::max(key + item_.band.low, 0) - query, end - query);
#pragma unroll
      for (int i = 0; i < 2 * Tile::kGroups; ++i) {
        if (!visible.has(i / 2, i % 2)) tiles[row / 2].at(row % 2, i / 2, i % 2) = 0;
      }
    }
  }

  FOVEAL_DEVICE void mark_dropped(Tile (&tiles)[kBands], int key, const StepNote& note) const {
    const DropoutWords queries = item_.seed.queries(item_.sequence_idx, note.head);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const auto words = tile::RowWords::from(item_.seed.keys(), key + band * tile::kWarpRows);
      const tile::KeptWeights kept(params_.problem.dropout, words, queries, note.query);
#pragma unroll
      for (int i = 0; i < Tile::kValues; ++i) {
        if (!kept.has(i)) tiles[band].values[i] = -tiles[band].values[i];
      }
    }
  }

  FOVEAL_DEVICE void differentiate(Tile (&tiles)[kBands], int index) const {
    const float gain = params_.problem.dropout.gain;
    arch::named_barrier_sync(1 + pair(), 2 * tile::kWarpThreads);
    tile::Vector<float, 4> weights{};
    for_each_pair(
        tiles, note_of(index), &RowTerm::delta, [&](int band, int i, float& d_weight, float delta) {
          if (i % 4 == 0) weights = passed(band, i / 4);
          const float weight = weights.elements[i % 4];
          // A weight of 0 may meet a value that is NaN.
          d_weight = arch::abs(weight) * arch::fma(weight > 0 ? d_weight : 0, gain, -delta);
        });
  }

  FOVEAL_DEVICE void share(int index) const {
    if (index < 0) return;
    const StepNote& note = note_of(index);
    shared_.shares.add(index & 1, warp_ & (2 * kPairs - 1), note.sums,
                       item_.streamed.count - note.query, params_.problem.head_dim);
  }

  FOVEAL_DEVICE void store() {
    const AttentionProblem& problem = params_.problem;
    const float factor = weighs() ? problem.dropout.gain : problem.options.scale;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      sums_[band].scale_rows({factor, factor});
      store_owned<T>(sums_[band], weighs() ? params_.results.valued : params_.results.scored,
                     weighs() ? problem.value_dim : problem.head_dim, params_, item_,
                     first_key(band));
    }
  }

  const Params& params_;
  Storage& shared_;
  const Item& item_;
  int warp_ = tile::warp_index();
  tile::Operand<T, kWidth> owned_[kBands]{};
  tile::Accumulator<kWidth> sums_[kBands]{};
};

// Heads go in order, for L2, but the last few are interleaved, so that their short items come last.
FOVEAL_DEVICE int item_index(const Params& params) {
  const int early_items = params.items - params.tail_lines.value() * params.tiles.value();
  const int in_tail = arch::block_index() - early_items;
  if (in_tail < 0) return arch::block_index();
  return early_items + in_tail % params.tail_lines * params.tiles.value() +
         in_tail / params.tail_lines;
}

template <class T>
FOVEAL_KERNEL(kSinglePassThreads, 1)
void single_pass_kernel(const FOVEAL_GRID_CONSTANT Params params) {
  auto& shared = arch::shared_storage<SinglePassStorage<T>>();
  if (arch::thread_index() == 0) {
    shared.start(find_item<true, kSinglePassKeys>(params, item_index(params)),
                 params.group.value());
  }
  arch::sync_block();
  if (shared.item.begin != shared.item.end) SinglePass<T>(params, shared).run();
}

}  // namespace

void launch_single_pass(const Params& params, void* stream) {
  const auto launch = [&]<class T>(T /*element*/) {
    constexpr int kSharedBytes = sizeof(SinglePassStorage<T>);
    static_assert(kSharedBytes <= 99 * 1024);
    arch::launch<single_pass_kernel<T>>({params.items, kSinglePassThreads, kSharedBytes}, stream,
                                        params);
  };
  params.problem.q.dtype == DType::float16 ? launch(Half{}) : launch(BFloat16{});
}

}  // namespace foveal::gpu::backward::sm80
