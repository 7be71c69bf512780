// Reads the raw inputs, one element at a time.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/delta_problem.h"
#include "core/views.h"
#include "kernels/delta/activations.cuh"
#include "tile/elements.cuh"

namespace foveal::gpu::delta::backward::recurrent {

struct Place {
  int batch;
  int token;
  int head;
  int channel;

  [[nodiscard]] FOVEAL_DEVICE float load(const Rows& rows) const {
    return tile::load_element(rows.data, rows.dtype, offset(rows));
  }

  FOVEAL_DEVICE void store(const Rows& rows, float value) const {
    tile::store_as<1>(rows.data, rows.dtype, offset(rows), {value});
  }

  [[nodiscard]] FOVEAL_DEVICE std::int64_t offset(const Rows& rows) const {
    return rows.strides.offset(batch, token, head) + channel;
  }
};

// Zero if the vector is absent.
FOVEAL_DEVICE float parameter(const FloatVector& vector, std::int64_t offset) {
  return vector.data != nullptr ? tile::load_element(vector.data, vector.dtype, offset) : 0;
}

FOVEAL_DEVICE float rate_of(const DeltaGate& gate, int head) {
  return exponential(parameter(gate.a_log, head * gate.a_log.stride));
}

FOVEAL_DEVICE float bias_of(const DeltaGate& gate, int head, int channel) {
  return parameter(gate.dt_bias,
                   head * gate.dt_bias.stride + channel * gate.dt_bias_channel_stride);
}

// The one for an element of v.
FOVEAL_DEVICE float raw_beta(const DeltaProblem& problem, Place place) {
  if (!problem.beta_per_channel) place.channel = 0;
  return place.load(problem.beta);
}

}  // namespace foveal::gpu::delta::backward::recurrent
