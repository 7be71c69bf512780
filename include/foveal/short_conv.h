// The causal depthwise convolution in front of the delta rule. For each channel and token t:
//
//   out[t] = activation(bias + weight[0] x[t - W + 1] + ... + weight[W - 1] x[t])
//
// Before a sequence's first token, x comes from its initial state, or is 0.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.h"
#include "foveal/export.h"
#include "foveal/tensor.h"

namespace foveal {

inline constexpr int kMaxConvWidth = 4;

enum class Activation : std::uint8_t { none, silu };

// Tensors of numbers are fp32, fp16 or bf16, and have x's type, except weight and bias. All may
// have any strides. With cu_seqlens, x and out lose their batch axis.
struct ShortConvArgs {
  Tensor x;       // [B, T, C]
  Tensor weight;  // [C, W], where W is from 1 to kMaxConvWidth
  Tensor out;     // as x; packed rows outside every sequence become 0

  std::optional<Tensor> bias{};  // [C]
  Activation activation = Activation::silu;
  std::optional<Tensor> cu_seqlens{};  // [N + 1] offsets; without it N is B

  // A state is a sequence's latest inputs, oldest first: [count, C, columns], with W - 1 to
  // kMaxConvWidth columns. The count is N, unless slots index the tensor. The two have one shape.
  // To update in place, pass one view as both.
  std::optional<Tensor> initial_state{};  // zeros if absent
  std::optional<Tensor> final_state{};

  // [N]: each sequence's slot in initial_state and final_state. A negative slot marks padding:
  // that sequence starts from zeros and writes no state. No two sequences may write one slot.
  std::optional<Tensor> state_slots{};
};

// Each is the loss's gradient with respect to the tensor of that name, and has its shape and type.
// But d_weight and d_bias may have any of the three types.
struct ShortConvGradients {
  Tensor d_out;
  std::optional<Tensor> d_final_state{};

  // Results. Every element is written.
  Tensor d_x;
  Tensor d_weight;
  std::optional<Tensor> d_bias{};
  std::optional<Tensor> d_initial_state{};
};

FOVEAL_API void short_conv(const ShortConvArgs& args, const Context& context = {});

// It does not use `forward.out` or `forward.final_state`, and refuses `forward.state_slots`.
// Results repeat bit for bit.
FOVEAL_API void short_conv_backward(const ShortConvArgs& forward,
                                    const ShortConvGradients& gradients,
                                    const Context& context = {});

}  // namespace foveal
