// The lightning indexer's scores on every GPU, and for every type and page size.
//
// A group's queries lie in shared memory, widened to 16 bits. Each warp takes 32 keys at a time
// straight into registers, as the rows of its products. A product may take its channels in any
// order, so lane c of a row holds the 32 channels from 32 * c, of keys and queries alike.
#include <algorithm>
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/dequantize.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/mma.cuh"
#include "arch/sm80/nan_max.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "core/token_problem.h"
#include "kernels/common/alignment.h"
#include "kernels/common/audit/team.cuh"
#include "kernels/common/audit/tokens.cuh"
#include "kernels/common/route.h"
#include "kernels/indexer/tokens/params.h"
#include "kernels/indexer/tokens/plan.cuh"
#include "kernels/indexer/tokens/score_row.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::indexer::tokens::sm80 {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * tile::kWarpThreads;
constexpr int kResident = 2;
constexpr int kWarpKeys = 32;
constexpr int kLaneKeys = kWarpKeys / kRunKeys;
constexpr int kLaneChannels = kIndexChannels / tile::kRowLanes;
constexpr int kLaneChunks = kLaneChannels / 8;  // of 16 bytes, when they are widened

struct Costs {
  static constexpr int kStart = 16;
  static constexpr int tile(int tokens) { return std::min(tokens, 8) + 1; }
};

struct Storage {
  arch::Bytes16 queries[kColumns / kHeadStep][kLaneChunks][tile::kWarpThreads];
  float weights[kColumns];
  Plan<kThreads, Costs> plan;
};

struct ScoreParams : Params {
  bool keys_aligned;  // to 16 bytes; small packed pages have only 4
};

// A lane's channels of a row, as they are stored and then as T.
template <class T>
struct LaneRow {
  arch::Bytes16 chunks[kLaneChunks] = {};

  FOVEAL_DEVICE void load(const Rows& rows, std::int64_t offset, bool aligned) {
    const int bytes = size_of(rows.dtype);
    const char* const first =
        static_cast<const char*>(rows.data) +
        (offset + tile::lane_index() % tile::kRowLanes * kLaneChannels) * bytes;
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) {
      if (i >= kLaneChunks / 2 && bytes == 1) break;
      if (aligned || i >= kLaneChunks / 2) {
        chunks[i] = reinterpret_cast<const arch::Bytes16*>(first)[i];
        continue;
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        chunks[i].words[j] = reinterpret_cast<const std::uint32_t*>(first)[4 * i + j];
      }
    }
  }

  FOVEAL_DEVICE void widen(DType stored) {
    if (!is_fp8(stored)) return;
#pragma unroll
    for (int i = kLaneChunks - 1; i >= 0; --i) {
      const arch::Bytes16 codes = chunks[i / 2];
      auto& words = chunks[i].words;
      arch::dequantize_e4m3(codes.words[i % 2 * 2], words[0], words[1]);
      arch::dequantize_e4m3(codes.words[i % 2 * 2 + 1], words[2], words[3]);
      tile::convert<Half, T>(words);
    }
  }
};

// Each warp takes some steps of heads. The heads that pad a token's last step are zeros.
template <class T>
FOVEAL_DEVICE void load_queries(const Params& params, const Item& item, Storage& shared) {
  const TokenProblem& problem = params.problem;
  const int steps = ceil_div(problem.heads, int{kHeadStep});
#pragma unroll 1
  for (int step = tile::warp_index(); step < item.tokens.count * steps; step += kWarps) {
    const int token = params.slice.first + item.tokens.first + step / steps;
    const int head = step % steps * kHeadStep + tile::fragment_row(0);
    LaneRow<T> row;
    float weight = 0;
    if (head < problem.heads) {
      row.load(problem.q, problem.q.strides.offset(0, token, head), true);
      weight = problem.weights.data[problem.weights.strides.offset(0, token, head)];
    }
    row.widen(problem.q.dtype);
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i)
      shared.queries[step][i][tile::lane_index()] = row.chunks[i];
    if (tile::fragment_column() == 0) {
      shared.weights[step * kHeadStep + tile::fragment_row(0)] = weight;
    }
  }
}

template <class T>
class WarpKeys {
 public:
  FOVEAL_DEVICE WarpKeys(const ScoreParams& params, const Item& item, int first)
      : own_key_(first + tile::lane_index() % tile::kRowLanes * kRunKeys + tile::fragment_row(0)) {
    const TokenProblem& problem = params.problem;
    const Cache& cache = problem.cache;
    const int own_page = own_key_ < item.end_key ? problem.page_of(item.request_idx, own_key_) : -1;
    const int own_slot = problem.keys.batch.slot_of(own_key_);
    if (own_page >= 0) scale_ = cache.scale.at(own_page, own_slot, 0);
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) {
      const int owner = (tile::lane_index() & -tile::kRowLanes) + i;
      const int page = arch::shuffle(own_page, owner);
      const int slot = arch::shuffle(own_slot, owner);
      if (page >= 0) {
        rows_[i].load(cache.rows, cache.rows.strides.offset(page, slot, 0), params.keys_aligned);
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i) rows_[i].widen(cache.rows.dtype);
  }

  [[nodiscard]] FOVEAL_DEVICE int own_key() const { return own_key_; }

  // Of that key, for the token whose heads are these steps.
  [[nodiscard]] FOVEAL_DEVICE float score(const Storage& shared, Span steps) const {
    float sums[kLaneKeys] = {};
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      float products[2 * kLaneKeys] = {};
      multiply(products, shared.queries[step]);
      const auto weights =
          tile::load_vector<2>(shared.weights + step * kHeadStep + tile::fragment_column());
#pragma unroll
      for (int i = 0; i < 2 * kLaneKeys; ++i) {
        sums[i / 2] =
            arch::fma(weights.elements[i % 2], arch::max_or_nan(products[i], 0), sums[i / 2]);
      }
    }
    const float sum =
        split_sums(split_sums(sums[0], sums[1], 1), split_sums(sums[2], sums[3], 1), 2);
    return arch::rounded_product(sum, scale_);
  }

 private:
  FOVEAL_DEVICE void multiply(
      float* products, const arch::Bytes16 (&queries)[kLaneChunks][tile::kWarpThreads]) const {
#pragma unroll
    for (int chunk = 0; chunk < kLaneChunks; ++chunk) {
      const arch::Bytes16 q = queries[chunk][tile::lane_index()];
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
#pragma unroll
        for (int key = 0; key < kLaneKeys; key += 2) {
          const auto& top = rows_[key].chunks[chunk].words;
          const auto& bottom = rows_[key + 1].chunks[chunk].words;
          arch::mma<T>(products + 2 * key,
                       {top[word], bottom[word], top[word + 1], bottom[word + 1]}, q.words[word],
                       q.words[word + 1]);
        }
      }
    }
  }

  int own_key_;  // whose score this lane ends with
  float scale_ = 0;
  LaneRow<T> rows_[kLaneKeys];
};

template <class T>
FOVEAL_KERNEL(kThreads, kResident)
void score_tokens_kernel(const FOVEAL_GRID_CONSTANT ScoreParams params) {
  auto& shared = arch::shared_storage<Storage>();
  const int heads = params.problem.heads;
  const int steps = ceil_div(heads, int{kHeadStep});
  const int warp = tile::warp_index();
  arch::allow_next_kernel();
  shared.plan.make(params, group_tokens(heads));
  arch::wait_for_previous_kernel();
  shared.plan.for_each_item(params, [&](const Item& item) {
    arch::sync_block();
    load_queries<T>(params, item, shared);
    arch::sync_block();
    const int end = std::min(item.tiles.end * kTileKeys, item.end_key);
#pragma unroll 1
    for (int first = item.tiles.begin * kTileKeys + warp * kWarpKeys; first < end;
         first += kWarps * kWarpKeys) {
      const WarpKeys<T> keys(params, item, first);
#pragma unroll 1
      for (int member = 0; member < item.tokens.count; ++member) {
        const int index = item.tokens.first + member;
        const float score[] = {keys.score(shared, {member * steps, (member + 1) * steps})};
        if (params.ranks != nullptr) {
          ScoreRow<true>(params, index, shared.plan.keys(index)).store(keys.own_key(), score);
        } else {
          ScoreRow<false>(params, index, shared.plan.keys(index)).store(keys.own_key(), score);
        }
      }
    }
  });
  if (warp == kWarps - 1) audit::check(params.problem, params.log, audit::Team::across_blocks());
}

}  // namespace

void launch_score(const Params& params, const Call& call) {
  const TokenProblem& problem = params.problem;
  const PagedBatch& batch = problem.keys.batch;
  const Rows& keys = problem.cache.rows;
  const ScoreParams own{params, is_aligned(keys, {batch.pages, batch.page_size(), 1})};
  const arch::LaunchShape shape{
      .blocks = call.target.num_sms * call.target.resident_blocks(sizeof(Storage), kResident),
      .threads = kThreads,
      .shared_bytes = sizeof(Storage),
      .overlap_previous = params.slice.first > 0};
  if (problem.q.dtype == DType::bfloat16 || keys.dtype == DType::bfloat16) {
    arch::launch<score_tokens_kernel<BFloat16>>(shape, call.context.stream, own);
  } else {
    arch::launch<score_tokens_kernel<Half>>(shape, call.context.stream, own);
  }
}

}  // namespace foveal::gpu::indexer::tokens::sm80
