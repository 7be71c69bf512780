#include "foveal/short_conv.h"

#include <cstdint>
#include <optional>

#include "api/argument.h"
#include "api/dispatch.h"
#include "api/index_values.h"
#include "api/outputs.h"
#include "api/state_slots.h"
#include "core/fail.h"
#include "core/short_conv_problem.h"
#include "cpu/cpu.h"
#include "kernels/gpu.h"

namespace foveal {
namespace api {
namespace {

constexpr int kNoAxis = -1;

ChannelRows channel_rows(const Argument& argument, int entry_axis, int row_axis, int channel_axis) {
  if (argument.empty()) return {.dtype = argument.tensor().dtype};
  const auto stride = [&](int axis) { return axis == kNoAxis ? 0 : argument.stride(axis); };
  return {argument.tensor().data, argument.tensor().dtype, stride(entry_axis), stride(row_axis),
          stride(channel_axis)};
}

// What the forward and the backward pass check alike.
class ConvCall {
 public:
  explicit ConvCall(const ShortConvArgs& args)
      : args_(&args), x_({"x"}, args.x, kFloatTypes), outputs_(x_) {
    x_.require_rank(args.cu_seqlens ? 2 : 3, args.cu_seqlens
                                                 ? "[T, C], since cu_seqlens is given"
                                                 : "[B, T, C], or pass cu_seqlens to pack it");
    problem_.device = args.x.device;
    problem_.tokens = x_.count(-2, "tokens");
    problem_.channels = x_.count(-1, "channels");
    problem_.x = token_rows(x_);
    problem_.sequences = args.cu_seqlens
                             ? packed_sequences({{"cu_seqlens"}, *args.cu_seqlens, kIndexTypes})
                             : x_.count(0, "batch entries");
    set_width({{"weight"}, args.weight, kFloatTypes});
    if (args.activation > Activation::silu) {
      fail(ErrorKind::value, "activation is ", static_cast<int>(args.activation),
           ", but must be none or silu");
    }
    problem_.silu = args.activation == Activation::silu;
    set_optional_inputs();
  }

  void forward(const Context& context) {
    const ShortConvArgs& args = *args_;
    if (args.state_slots && !args.initial_state && !args.final_state) {
      fail(ErrorKind::value,
           "state_slots is given, but there is no state for it to index: pass a pool");
    }
    problem_.out = token_rows(output("out", args.out));
    // The initial state must be apart from out, and may be the very same view as the final one.
    if (initial_state_) outputs_.check_input(*initial_state_);
    if (args.final_state) {
      problem_.final_state = state_rows(output("final_state", *args.final_state));
      if (initial_state_) outputs_.check_replaceable_input(*initial_state_, false);
    }
    add_inputs();

    const Backend backend = backend_for(x_);
    check_indices(backend, context);
    if (!problem_.out.present() && !problem_.final_state.present()) return;
    if (backend == Backend::gpu) {
      gpu::short_conv(problem_, context);
    } else {
      cpu::short_conv(problem_);
    }
  }

  void backward(const ShortConvGradients& gradients, const Context& context) {
    if (args_->state_slots) {
      fail(ErrorKind::not_implemented,
           "state_slots is given, but a pool of states has no backward pass: pass each sequence's "
           "own state");
    }
    ShortConvBackwardProblem problem;
    problem.d_x = token_rows(output("d_x", gradients.d_x));
    problem.d_weight = weight_rows(output("d_weight", gradients.d_weight));
    if (gradients.d_bias) problem.d_bias = bias_row(output("d_bias", *gradients.d_bias));
    if (gradients.d_initial_state) {
      problem.d_initial_state = state_rows(output("d_initial_state", *gradients.d_initial_state));
    }
    if (initial_state_) outputs_.check_input(*initial_state_);
    add_inputs();
    problem.d_out = token_rows(input("d_out", gradients.d_out));
    if (gradients.d_final_state) {
      problem.d_final_state = state_rows(input("d_final_state", *gradients.d_final_state));
    }
    problem.conv = problem_;

    const Backend backend = backend_for(x_);
    check_indices(backend, context);
    if (problem_.channels == 0) return;
    if (backend == Backend::gpu) {
      gpu::short_conv_backward(problem, context);
    } else {
      cpu::short_conv_backward(problem);
    }
  }

 private:
  Argument output(const char* name, const Tensor& tensor) {
    return outputs_.add({{name}, tensor, kFloatTypes});
  }

  [[nodiscard]] Argument input(const char* name, const Tensor& tensor) const {
    return outputs_.input({name}, tensor, kFloatTypes);
  }

  void set_width(const Argument& weight) {
    weight.require_rank(2, "[C, W]");
    problem_.width = weight.count(1, "columns");
    if (problem_.width < 1 || problem_.width > kMaxConvWidth) {
      fail(ErrorKind::value, "weight has width ", problem_.width, " (shape ", weight.shape(),
           "), but it must be from 1 to ", kMaxConvWidth);
    }
    problem_.weight = weight_rows(weight);
  }

  [[nodiscard]] ChannelRows token_rows(const Argument& rows) const {
    rows.require_shape(x_.shape().values, "the same as x");
    rows.require_dtype_of(x_);
    const int token_axis = rows.rank() - 2;
    return channel_rows(rows, token_axis == 0 ? kNoAxis : 0, token_axis, token_axis + 1);
  }

  [[nodiscard]] ChannelRows weight_rows(const Argument& weight) const {
    weight.require_shape({problem_.channels, problem_.width}, "[C, W], with x's channels");
    return channel_rows(weight, kNoAxis, 1, 0);
  }

  [[nodiscard]] ChannelRows bias_row(const Argument& bias) const {
    bias.require_shape({problem_.channels}, "one number for each channel of x");
    return channel_rows(bias, kNoAxis, kNoAxis, 0);
  }

  // The first state of a call sets the shape of the others.
  ChannelRows state_rows(const Argument& states) {
    states.require_rank(3, "[count, C, columns]");
    states.require_dtype_of(x_);
    if (!has_states_) {
      has_states_ = true;
      problem_.state_count = args_->state_slots ? states.count(0, "states") : problem_.sequences;
      problem_.state_columns = states.count(2, "columns");
      if (problem_.state_columns < problem_.width - 1 || problem_.state_columns > kMaxConvWidth) {
        fail(ErrorKind::value, states.name(), " has ", problem_.state_columns, " columns (shape ",
             states.shape(), "), but must have from ", problem_.width - 1, " to ", kMaxConvWidth,
             ", as weight has width ", problem_.width);
      }
    }
    states.require_shape({problem_.state_count, problem_.channels, problem_.state_columns},
                         "[count, C, columns], like any other state of the call, with a state for "
                         "each sequence unless state_slots is given");
    return channel_rows(states, 0, 2, 1);
  }

  void set_optional_inputs() {
    const ShortConvArgs& args = *args_;
    if (args.bias) problem_.bias = bias_row({{"bias"}, *args.bias, kFloatTypes});
    if (args.initial_state) {
      initial_state_.emplace(Name{"initial_state"}, *args.initial_state, kFloatTypes);
      problem_.initial_state = state_rows(*initial_state_);
    }
  }

  // It follows the last output, from which they must be apart.
  void add_inputs() {
    const ShortConvArgs& args = *args_;
    outputs_.check_input(x_);
    outputs_.check_input({{"weight"}, args.weight, kFloatTypes});
    if (args.bias) outputs_.check_input({{"bias"}, *args.bias, kFloatTypes});
    if (args.cu_seqlens) {
      problem_.cu_seqlens =
          outputs_.input({"cu_seqlens"}, *args.cu_seqlens, kIndexTypes).index_vector();
    }
    if (args.state_slots) {
      const Argument slots = outputs_.input({"state_slots"}, *args.state_slots, kIndexTypes);
      slots.require_shape({problem_.sequences}, "one number for each sequence");
      problem_.state_slots = slots.index_vector();
    }
  }

  void check_indices(Backend backend, const Context& context) const {
    if (!problem_.packed() && !problem_.state_slots.present()) return;
    if (!checks_index_values(backend)) return;
    const IndexReader reader{backend, problem_.device, context};
    reader.vector("cu_seqlens", problem_.cu_seqlens, problem_.sequences + 1)
        .require_offsets(problem_.tokens);
    if (!problem_.state_slots.present()) return;
    const HostIndices slots =
        reader.vector("state_slots", problem_.state_slots, problem_.sequences);
    SlotWriters writers("state_slots");
    for (int sequence = 0; sequence < problem_.sequences; ++sequence) {
      const std::int64_t slot = checked_state_slot(slots, sequence, problem_.state_count);
      if (slot >= 0 && problem_.final_state.present()) writers.add(slot, sequence);
    }
  }

  const ShortConvArgs* args_;
  Argument x_;
  std::optional<Argument> initial_state_;
  Outputs outputs_;
  ShortConvProblem problem_;
  bool has_states_ = false;
};

}  // namespace
}  // namespace api

void short_conv(const ShortConvArgs& args, const Context& context) {
  api::ConvCall(args).forward(context);
}

void short_conv_backward(const ShortConvArgs& forward, const ShortConvGradients& gradients,
                         const Context& context) {
  api::ConvCall(forward).backward(gradients, context);
}

}  // namespace foveal
