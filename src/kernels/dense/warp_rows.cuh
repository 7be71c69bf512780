// What a consumer warp's 16 rows stand for in a work item: which keys they see, and where they go.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/attention_problem.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/dense/params.h"
#include "kernels/dense/storage.cuh"
#include "tile/elements.cuh"
#include "tile/fragments.cuh"
#include "tile/masks.cuh"
#include "tile/row_result.cuh"
#include "tile/softmax.cuh"
#include "tile/store.cuh"
#include "tile/warp.cuh"

namespace foveal::gpu::dense {

class WarpRows {
 public:
  FOVEAL_DEVICE WarpRows(const Params& params, const Work& work, int consumer_warp)
      : params_(params), work_(work), warp_(consumer_warp) {}

  // For this thread's row 0 or 1.
  [[nodiscard]] FOVEAL_DEVICE bool is_live(int row) const {
    return place_of(tile::fragment_row(row)).token < work_.live_tokens;
  }

  template <int Keys>
  FOVEAL_DEVICE void mask(tile::Accumulator<Keys>& logits, const TileNote& note) const {
    const ElementMask& mask = params_.problem.mask;
    const bool masked = (note.flags & TileNote::kMasked) != 0;
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const Place place = place_of(tile::fragment_row(row));
      const bool live = place.token < work_.live_tokens;
      const int begin = std::max(work_.key_begin, work_.window_begin + place.token);
      const int end = live ? work_.window_end + place.token : begin;
      auto visible = tile::VisibleColumns::between(begin - note.first_key, end - note.first_key);
      const int token = work_.first_token + place.token;
      if (masked && mask.dtype != DType::boolean) {
        const std::int64_t offset = mask.strides.offset(work_.q_batch, token, place.head) +
                                    note.first_key * mask.key_stride;
        tile::with_elements(mask.data, mask.dtype, [&](const auto* bias) {
          tile::add_bias(logits, row, visible, bias, offset, mask.key_stride);
        });
        continue;
      }
      if (masked && live) {
        visible.intersect(params_.mask_summary.visible.row(work_.q_batch, token, place.head),
                          note.first_key);
      }
      tile::hide(logits, row, visible);
    }
  }

  template <int Columns>
  FOVEAL_DEVICE void store(const tile::Accumulator<Columns>& output,
                           const tile::OnlineSoftmax& softmax, tile::StoreStaging& staging) const {
    const AttentionProblem& problem = params_.problem;
    const SoftmaxOutputs& outputs = problem.outputs;
    float factors[tile::kThreadRows];
#pragma unroll
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const Place place = place_of(tile::fragment_row(row));
      tile::RowResult result{.reference = softmax.reference[row], .sum = softmax.row_sum(row)};
      if (problem.sinks.data != nullptr) result.add_sink(problem.sinks, place.head);
      if (outputs.normalized()) result.normalize();
      factors[row] = result.factor;
      if (params_.has_row_outputs && place.token < work_.tokens && tile::fragment_column() == 0) {
        result.store(outputs, work_.out_batch, work_.first_token + place.token, place.head);
      }
    }

    const Rows& out = outputs.out;
    const auto row_offset = [&](int warp_row) {
      const Place place = place_of(warp_row);
      if (place.token >= work_.tokens) return tile::kNoRow;
      return out.strides.offset(work_.out_batch, work_.first_token + place.token, place.head);
    };
    const int width = problem.value_dim;
    if (out.dtype == DType::bfloat16) {
      tile::store_rows(static_cast<BFloat16*>(out.data), width, output, factors, row_offset,
                       staging);
    } else if (out.dtype == DType::float16) {
      tile::store_rows(static_cast<Half*>(out.data), width, output, factors, row_offset, staging);
    } else {
      tile::store_rows(static_cast<float*>(out.data), width, output, factors, row_offset);
    }
  }

 private:
  struct Place {
    int token;  // within the item; past its end for a row that packing leaves unused
    int head;
  };

  [[nodiscard]] FOVEAL_DEVICE Place place_of(int warp_row) const {
    const Plan& plan = params_.plan;
    const int row = (warp_ & (tile::kWarpgroupWarps - 1)) * tile::kWarpRows + warp_row;
    const int token = row * params_.packed_heads_reciprocal >> 16;
    const int warpgroup = warp_ / tile::kWarpgroupWarps;
    return {.token = token < plan.warpgroup_tokens ? warpgroup * plan.warpgroup_tokens + token
                                                   : plan.block_tokens,
            .head = work_.first_head + row - token * plan.packed_heads};
  }

  const Params& params_;
  const Work& work_;
  int warp_;
};

}  // namespace foveal::gpu::dense
