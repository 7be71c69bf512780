// Joins each query row's partial results, in the order of its list. Four lanes take a row.
#include <cstdint>

#include "arch/launch.cuh"
#include "arch/sm80/math.cuh"
#include "arch/sm80/memory.cuh"
#include "arch/sm80/overlap.cuh"
#include "arch/sm80/thread.cuh"
#include "core/arithmetic.h"
#include "core/half.h"
#include "core/paged_problem.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/paged/topk_prefill/params.h"
#include "kernels/paged/topk_prefill/partials.cuh"
#include "kernels/paged/topk_prefill/partials.h"
#include "tile/fragments.cuh"
#include "tile/row_result.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::paged::topk_prefill {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockRows = kThreads / tile::kRowLanes;

template <int HeadDim>
class RowSum {
 public:
  // `links` are the row's list, and `member` is its head's number in the pack.
  FOVEAL_DEVICE void add_list(const Pass& pass, const Link* links, int entries, int member) {
    const auto* const groups = static_cast<const typename Part::Group*>(pass.partials);
    int places[kBatch];
    const auto fetch_places = [&](int first) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        places[i] = first + i < entries ? links[first + i].place : Link::kSkipped;
      }
    };
    fetch_places(0);
#pragma unroll 1
    for (int first = 0; first < entries; first += kBatch) {
      Part parts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        parts[i] = {{}, {-kInfinity, 0}};
        const unsigned row = places[i] * pass.plan.pack_heads.value() + member;
        if (places[i] >= 0) parts[i].load(groups[row / kGroupRows], row % kGroupRows);
      }
      fetch_places(first + kBatch);
      add(parts);
    }
  }

  [[nodiscard]] FOVEAL_DEVICE tile::RowResult result() const {
    return {.reference = total_.reference * kLn2, .sum = total_.sum};
  }

  // Columns 8 * index + fragment_column() and the next.
  [[nodiscard]] FOVEAL_DEVICE std::uint32_t pair(int index, float factor, DType dtype) const {
    const float left = values_[index][0] * factor;
    const float right = values_[index][1] * factor;
    return dtype == DType::float16 ? arch::pack<Half>(left, right)
                                   : arch::pack<BFloat16>(left, right);
  }

 private:
  using Part = Partial<HeadDim>;
  static constexpr int kBatch = Part::kChunks > 3 ? 2 : 4;  // results on their way, for each row

  FOVEAL_DEVICE void add(const Part (&parts)[kBatch]) {
    // Each part has been normalized, so its weights sum to 1.
    const auto statistics_of = [&](int i) {
      return i == 0 ? total_ : tile::Statistics{parts[i - 1].scale.level, 1};
    };
    float weights[1 + kBatch];
    total_ = tile::join<tile::LogBase::kTwo, 1 + kBatch>(
        statistics_of, [&](int i, float weight) { weights[i] = weight; });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float factor = weights[1 + i] * parts[i].scale.factor;
      if (parts[i].is_bfloat16()) [[unlikely]] {
        add_values<BFloat16>(parts[i], -factor, i == 0 ? weights[0] : 1);
      } else {
        add_values<Half>(parts[i], factor, i == 0 ? weights[0] : 1);
      }
    }
  }

  template <class Stored>
  FOVEAL_DEVICE void add_values(const Part& part, float factor, float rescale) {
#pragma unroll
    for (int column = 0; column < 2 * Part::kPairs; ++column) {
      float& value = values_[column / 2][column % 2];
      value = arch::fma(tile::unpack<Stored>(part.pair(column / 2), column % 2), factor,
                        value * rescale);
    }
  }

  tile::Statistics total_;
  float values_[Part::kPairs][2] = {};
};

// Lanes trade columns here, so that each stores 16 bytes at a time. The padding spreads the rows
// over the banks.
template <int HeadDim>
struct Staging {
  arch::Bytes16 rows[kBlockRows][HeadDim / 8 + 1];
};

template <int HeadDim>
FOVEAL_KERNEL(kThreads, HeadDim == kSmallHead ? 6 : 5)
void merge_kernel(const FOVEAL_GRID_CONSTANT Pass pass) {
  const Plan& plan = pass.plan;
  const PagedProblem& problem = plan.problem;
  const int block_row = arch::thread_index() / tile::kRowLanes;
  const int quarter = arch::thread_index() % tile::kRowLanes;
  const int row = arch::block_index() * kBlockRows + block_row;
  const int member = row % plan.pack_heads;
  const int list = pass.first_pack * plan.tokens.value() + row / plan.pack_heads;
  const int pack = list / plan.tokens;
  const int token = plan.first_token + list % plan.tokens;
  const int head = pack * plan.pack_heads.value() + member;
  const int entries = pack < pass.first_pack + pass.packs ? plan.entries.value() : 0;
  const Link* const links = plan.links + static_cast<std::int64_t>(list) * entries;
  arch::wait_for_previous_kernel();
  arch::allow_next_kernel();
  const bool owned = entries > 0 && links->place != Link::kForeign;
  if (!arch::any_lane(owned)) return;

  RowSum<HeadDim> sum;
  sum.add_list(pass, links, entries, member);
  tile::RowResult result = sum.result();
  if (owned && problem.options.sinks.data != nullptr) result.add_sink(problem.options.sinks, head);
  result.normalize();

  const Rows& out = problem.outputs.out;
  auto& staged = arch::shared_storage<Staging<HeadDim>>().rows[block_row];
#pragma unroll
  for (int chunk = 0; chunk < HeadDim / 8; ++chunk) {
    staged[chunk].words[quarter] = sum.pair(chunk, result.factor, out.dtype);
  }
  arch::sync_warp();
  if (!owned) return;
  auto* const target = static_cast<std::uint16_t*>(out.data) + out.strides.offset(0, token, head);
  for (int chunk = quarter; 8 * chunk < problem.head_dim; chunk += tile::kRowLanes) {
    arch::store_global(target + 8 * chunk, arch::load_shared(&staged[chunk]));
  }
  if (quarter == 0) result.store(problem.outputs, 0, token, head);
}

template <int HeadDim>
void launch_kernel(const Pass& pass, void* stream) {
  const int rows = pass.packs * pass.plan.tokens.value() * pass.plan.pack_heads.value();
  arch::launch<merge_kernel<HeadDim>>({.blocks = ceil_div(rows, kBlockRows),
                                       .threads = kThreads,
                                       .shared_bytes = sizeof(Staging<HeadDim>),
                                       .overlap_previous = true},
                                      stream, pass);
}

}  // namespace

void launch_merge(const Pass& pass, int head_dim, void* stream) {
  if (head_dim == kSmallHead) return launch_kernel<kSmallHead>(pass, stream);
  launch_kernel<kLargeHead>(pass, stream);
}

}  // namespace foveal::gpu::paged::topk_prefill
