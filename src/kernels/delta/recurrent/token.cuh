// A token's way from global memory, through the activations, to shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arch/sm80/math.cuh"
#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/half.h"
#include "core/views.h"
#include "foveal/tensor.h"
#include "kernels/delta/activations.cuh"
#include "kernels/delta/recurrent/access.h"
#include "kernels/delta/recurrent/config.h"
#include "tile/warp.cuh"

namespace foveal::gpu::delta {

// Loading and converting are apart, so that a thread can have many loads in flight.
class RawElement {
 public:
  FOVEAL_DEVICE void load(const void* address, DType dtype) {
    bits_ = dtype == DType::float32 ? *static_cast<const std::uint32_t*>(address)
                                    : *static_cast<const std::uint16_t*>(address);
  }

  // Nothing happens if the vector is absent.
  FOVEAL_DEVICE void load(const FloatVector& vector, std::int64_t offset) {
    if (vector.data == nullptr) return;
    const std::int64_t bytes = offset << (vector.dtype == DType::float32 ? 2 : 1);
    load(static_cast<const char*>(vector.data) + bytes, vector.dtype);
  }

  // Zero if nothing was loaded.
  [[nodiscard]] FOVEAL_DEVICE float value(DType dtype) const {
    if (dtype == DType::float16) return arch::to_float(Half{static_cast<std::uint16_t>(bits_)});
    return arch::float_from_bits(dtype == DType::float32 ? bits_ : bits_ << 16);
  }

 private:
  std::uint32_t bits_ = 0;
};

struct alignas(16) TokenProducts {
  float query_query;
  float key_key;
  float query_key;
};

// Channels past the head's end are zero in q and k, which are not yet normalised.
template <class Shape>
struct alignas(16) SharedToken {
  float query[Shape::kKeys];
  float key[Shape::kKeys];
  float decay[Shape::kKeys];  // exp(g)
  float value[Shape::kRows];
  float beta[Shape::kRows];
  TokenProducts warp_products[Shape::kThreads / tile::kWarpThreads];

  [[nodiscard]] FOVEAL_DEVICE TokenProducts products() const {
    TokenProducts total = warp_products[0];
#pragma unroll
    for (int warp = 1; warp < Shape::kThreads / tile::kWarpThreads; ++warp) {
      const TokenProducts part = warp_products[warp];
      total = {total.query_query + part.query_query, total.key_key + part.key_key,
               total.query_key + part.query_key};
    }
    return total;
  }
};

// Thread i reads key channel i and the block's row i, or the last of each that exists.
template <class Shape>
class TokenReader {
 public:
  FOVEAL_DEVICE TokenReader(const DeltaProblem& problem, const Streams& streams,
                            const Work<Shape>& work)
      : problem_(problem),
        streams_(streams),
        work_(work),
        channel_(std::min<int>(work.thread, problem.key_dim - 1)),
        row_(std::min<int>(work.first_row + work.thread % Shape::kRows, problem.value_dim - 1)) {
    const DeltaGate& gate = problem.gate;
    const auto channel = static_cast<unsigned>(channel_);
    bias_.load(gate.dt_bias,
               work.head * gate.dt_bias.stride + channel * gate.dt_bias_channel_stride);
    // The added term is zero, which the compiler cannot tell. It would move a number that all
    // threads share to a uniform register at once, and wait for it before the other loads.
    a_log_.load(gate.a_log, work.head * gate.a_log.stride + channel / kMaxDeltaHeadSize);
  }

  // `token` counts along the tensors' token axis. Nothing here waits for memory.
  FOVEAL_DEVICE void request(int token) {
    const DType input_type = streams_.q.dtype;
    g_.load(streams_.g.address(work_, token, work_.head, channel_), streams_.g.dtype);
    q_.load(streams_.q.address(work_, token, work_.key_head, channel_), input_type);
    k_.load(streams_.k.address(work_, token, work_.key_head, channel_), input_type);
    v_.load(streams_.v.address(work_, token, work_.head, row_), input_type);
    beta_.load(streams_.beta.address(work_, token, work_.head, row_), streams_.beta.dtype);
  }

  // Shares the token that was last requested.
  FOVEAL_DEVICE void publish(SharedToken<Shape>& token) const {
    const unsigned thread = work_.thread;
    const bool inside = static_cast<int>(thread) == channel_;
    const float query = inside ? q_.value(streams_.q.dtype) : 0;
    const float key = inside ? k_.value(streams_.q.dtype) : 0;
    const TokenProducts products{tile::sum_over_lanes<tile::kWarpThreads>(query * query),
                                 tile::sum_over_lanes<tile::kWarpThreads>(key * key),
                                 tile::sum_over_lanes<tile::kWarpThreads>(query * key)};

    const DeltaGate& gate = problem_.gate;
    const float x = g_.value(streams_.g.dtype) + bias_.value(gate.dt_bias.dtype);
    const float rate = exponential(a_log_.value(gate.a_log.dtype));
    token.query[thread] = query;
    token.key[thread] = key;
    token.decay[thread] = decay_factor(log_decay(gate, x, rate));
    if (thread < Shape::kRows) {
      token.value[thread] = v_.value(streams_.q.dtype);
      token.beta[thread] = activated_beta(problem_, beta_.value(streams_.beta.dtype));
    }
    if (thread % tile::kWarpThreads == 0) {
      token.warp_products[thread / tile::kWarpThreads] = products;
    }
  }

 private:
  const DeltaProblem& problem_;
  const Streams& streams_;
  const Work<Shape>& work_;
  int channel_;
  int row_;
  RawElement a_log_, bias_, q_, k_, v_, g_, beta_;
};

}  // namespace foveal::gpu::delta
