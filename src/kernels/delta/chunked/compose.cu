// Chains a sequence's slices: the state before one is S F + Z, with S the state before the last.
// Rows of the state never mix, so a block takes 16 or 32 through every slice, and each warp 16 keys
// of those. S and F are two bf16 numbers each.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/async_copy.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "kernels/common/target.h"
#include "kernels/delta/chunked/item.cuh"
#include "kernels/delta/chunked/params.h"
#include "kernels/delta/chunked/plan.h"
#include "kernels/delta/chunked/records.cuh"
#include "kernels/delta/chunked/records.h"
#include "kernels/delta/chunked/token_square.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::delta::chunked {
namespace {

struct ComposeParams {
  Plan plan;
  WideSquares starts;
  Squares transitions;
  std::int64_t remainder_words;  // from a square of F to its remainder
  std::int64_t slot_words;
  std::int64_t slot_squares;  // of `starts`
  int chain_blocks;           // for one chain
};

// A stripe is 16 rows of the state.
template <int Warps, int Stripes>
struct ComposeStorage {
  static constexpr int kThreads = Warps * tile::kWarpThreads;
  static constexpr int kStripes = Stripes;
  // Squares of F that a warp has on their way. They go to shared memory, since a wait for a load
  // into registers would also wait for the later loads.
  static constexpr int kAhead = 64 / Warps;

  arch::Bytes16 state[2][Warps][Stripes][2][tile::kWarpThreads];  // [turn][keys][stripe][number]
  Square ahead[Warps][kAhead][2];                                 // [warp][place][number]
};

template <class Shared>
class Composer {
 public:
  FOVEAL_DEVICE Composer(const ComposeParams& params, int block, Chain chain)
      : params_(params), links_(chain.slices - 1), coming_links_(links_) {
    const Squares& transitions = params.transitions;
    const int head = block % transitions.heads;
    const int row = block / transitions.heads * kStripes;
    stripes_left_ = params.starts.rows - row;
    own_ = params.starts.at(chain.first_slot, head, row, warp_);
    coming_ = transitions.at(chain.first_slot + 1, head, 0, warp_)->words + 4 * lane_;
  }

  FOVEAL_DEVICE void run() {
    arch::wait_for_previous_kernel();
#pragma unroll
    for (int place = 0; place < kAhead; ++place) fetch(place);
    pass_batch();
    Slab state = load(own_);
    Slab next = load(own_ += params_.slot_squares);
#pragma unroll 1
    for (int link = 0; link < links_; ++link, own_ += params_.slot_squares) {
      const int turn = link % 2;
      publish(state, turn);
      state = next;
      if (link + 1 < links_) next = load(own_ + params_.slot_squares);
      arch::sync_block();
      Slab small[2]{};
#pragma unroll 1
      for (int first = 0; first < squares(); first += kAhead) {
        // Each batch has all its places, so that the waits can count.
#pragma unroll
        for (int place = 0; place < kAhead; ++place) {
          arch::wait_for_copies<kAhead - 1>();
          arch::sync_warp();
          if (first + place < squares()) multiply(state, small, turn, place, first + place);
          arch::sync_warp();
          fetch(place);
        }
        pass_batch();
      }
#pragma unroll
      for (int i = 0; i < Slab::kValues; ++i)
        state.values[i] += small[0].values[i] + small[1].values[i];
      store(state);
    }
  }

 private:
  static constexpr int kStripes = Shared::kStripes;
  static constexpr int kAhead = Shared::kAhead;

  // A warp's 16 keys of each stripe, side by side.
  using Slab = tile::Accumulator<kStripes * kSquareSide>;

  [[nodiscard]] FOVEAL_DEVICE int squares() const { return params_.transitions.columns; }

  [[nodiscard]] FOVEAL_DEVICE Slab load(const WideSquare* own) const {
    Slab slab{};
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe, own += squares())
      if (stripe < stripes_left_) load_wide(slab.values + 8 * stripe, *own, lane_);
    return slab;
  }

  FOVEAL_DEVICE void store(const Slab& slab) const {
    WideSquare* own = own_;
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe, own += squares())
      if (stripe < stripes_left_) store_wide(*own, slab.values + 8 * stripe, lane_);
  }

  FOVEAL_DEVICE void publish(const Slab& state, int turn) {
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      arch::Bytes16 coarse;
      arch::Bytes16 fine;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* const pair = state.values + 8 * stripe + 2 * i;
        coarse.words[i] = arch::pack<BFloat16>(pair[0], pair[1]);
        fine.words[i] = remainder_of(pair[0], pair[1], coarse.words[i]);
      }
      arch::store_shared(&shared_.state[turn][warp_][stripe][0][lane_], coarse);
      arch::store_shared(&shared_.state[turn][warp_][stripe][1][lane_], fine);
    }
  }

  FOVEAL_DEVICE void fetch(int place) {
    const int square = coming_square_ + place;
    if (coming_links_ > 0 && square < squares()) {
      const std::uint32_t* const coarse = coming_ + square * squares() * kSquareWords;
      auto& [to_coarse, to_fine] = shared_.ahead[warp_][place];
      arch::copy_async(to_coarse.words + 4 * lane_, coarse);
      arch::copy_async(to_fine.words + 4 * lane_, coarse + params_.remainder_words);
    }
    arch::commit_copies();
  }

  FOVEAL_DEVICE void pass_batch() {
    coming_square_ += kAhead;
    if (coming_square_ < squares()) return;
    coming_square_ = 0;
    coming_ += params_.slot_words;
    --coming_links_;
  }

  FOVEAL_DEVICE void multiply(Slab& sum, Slab (&small)[2], int turn, int place, int square) {
    Fragment transition[2];
#pragma unroll
    for (int number = 0; number < 2; ++number)
      load_right<Form::plain>(transition[number],
                              lane_row(shared_.ahead[warp_][place][number], lane_));
#pragma unroll
    for (int stripe = 0; stripe < kStripes; ++stripe) {
      const arch::Bytes16 coarse =
          arch::load_shared(&shared_.state[turn][square][stripe][0][lane_]);
      const arch::Bytes16 fine = arch::load_shared(&shared_.state[turn][square][stripe][1][lane_]);
      add_product(sum.values + 8 * stripe, coarse.words, transition[0]);
      add_product(small[0].values + 8 * stripe, fine.words, transition[0]);
      add_product(small[1].values + 8 * stripe, coarse.words, transition[1]);
    }
  }

  const ComposeParams& params_;
  Shared& shared_ = arch::shared_storage<Shared>();
  int warp_ = tile::warp_index();
  int lane_ = tile::lane_index();
  int links_;
  int stripes_left_;
  WideSquare* own_;  // this warp's first, in the slot at hand
  // The next batch of F to fetch.
  const std::uint32_t* coming_;
  int coming_square_ = 0;
  int coming_links_;
};

template <class Shared>
FOVEAL_KERNEL(Shared::kThreads, 1)
void compose_kernel(const FOVEAL_GRID_CONSTANT ComposeParams params) {
  arch::allow_next_kernel();
  const int stride = arch::block_count() / params.chain_blocks;
  for (int index = arch::block_index() / params.chain_blocks; index < params.plan.chains;
       index += stride) {
    const Chain chain = params.plan.chain(index);
    if (chain.slices < 2) break;  // the longest come first
    Composer<Shared>(params, arch::block_index() % params.chain_blocks, chain).run();
    arch::sync_block();
  }
  end_after_previous_kernel();
}

template <class Shared>
void launch_instance(ComposeParams params, const Target& target, void* stream) {
  params.chain_blocks = params.starts.heads * ceil_div(params.starts.rows, Shared::kStripes);
  const int blocks =
      std::clamp(target.num_sms / params.chain_blocks, 1, params.plan.chains) * params.chain_blocks;
  // They start early, and would crowd onto the first SMs to fall idle if more than one fitted.
  const bool spreads = target.hopper && blocks <= target.num_sms;
  arch::launch<compose_kernel<Shared>>(
      {.blocks = blocks,
       .threads = params.transitions.columns * tile::kWarpThreads,
       .shared_bytes = spreads ? target.sm_shared_bytes / 2 : int{sizeof(Shared)},
       .overlap_previous = true},
      stream, params);
}

}  // namespace

void launch_compose(const Params& params, const Target& target, void* stream) {
  const Squares& transitions = params.transitions[0];
  const ComposeParams own{
      .plan = params.plan,
      .starts = params.starts,
      .transitions = transitions,
      .remainder_words = (params.transitions[1].data - transitions.data) * kSquareWords,
      .slot_words = transitions.count(1) * kSquareWords,
      .slot_squares = params.starts.count(1),
      .chain_blocks = 0};
  if (transitions.columns > 8) return launch_instance<ComposeStorage<16, 1>>(own, target, stream);
  // Every block reads all of F, so with many of them L2 is the limit.
  const bool many = params.starts.heads * params.starts.rows > target.num_sms;
  (many ? launch_instance<ComposeStorage<8, 2>>
        : launch_instance<ComposeStorage<8, 1>>)(own, target, stream);
}

}  // namespace foveal::gpu::delta::chunked
