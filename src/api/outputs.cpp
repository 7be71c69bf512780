#include "api/outputs.h"

#include "api/overlap.h"
#include "core/fail.h"

namespace foveal::api {
namespace {

void require_same_or_apart(const Argument& output, const Argument& input) {
  if (same_view(output, input) || !may_overlap(output, input)) return;
  fail(ErrorKind::value, output.name(), " overlaps ", input.name(),
       " in memory, but must be either exactly the same view or apart from it");
}

void require_exact_overlap(const Argument& output, const Argument& input, bool stacked) {
  if (!stacked) return require_same_or_apart(output, input);
  const Tensor& stack = input.tensor();
  Tensor entry{.dtype = stack.dtype, .device = stack.device, .rank = stack.rank - 1};
  for (int axis = 0; axis < entry.rank; ++axis) {
    entry.shape[axis] = stack.shape[axis + 1];
    entry.strides[axis] = stack.strides[axis + 1];
  }
  for (std::int64_t index = 0; index < stack.shape[0]; ++index) {
    entry.data = static_cast<char*>(stack.data) + index * stack.strides[0] * size_of(stack.dtype);
    require_same_or_apart(output, Argument(input.name(), entry, kFloatTypes));
  }
}

}  // namespace

SoftmaxOutputs Outputs::add_softmax(std::span<const std::int64_t> shape, const Tensor* out,
                                    const Tensor* lse, const RowStatistics* statistics) {
  const bool batched = shape.size() == 4;
  const auto add_scalars = [&](const char* name, const Tensor& tensor) {
    const Argument scalars({name}, tensor, kFloat32Only);
    scalars.require_shape(shape.first(shape.size() - 1), "one number for each query and head");
    return add(scalars).row_scalars(batched);
  };

  SoftmaxOutputs result;
  if (out != nullptr) {
    const Argument rows({"out"}, *out, kFloatTypes);
    rows.require_shape(shape, "one value vector for each query and head");
    result.out = rows.rows(batched);
    add(rows);
  }
  if (lse != nullptr) result.lse = add_scalars("lse", *lse);
  if (statistics != nullptr) {
    result.row_max = add_scalars("row_max", statistics->row_max);
    result.row_sum = add_scalars("row_sum", statistics->row_sum);
  }
  return result;
}

const Argument& Outputs::add(const Argument& output) {
  if (may_overlap_itself(output)) {
    fail(ErrorKind::value, output.name(), " has shape ", output.shape(), " and strides ",
         output.strides(), ", so it overlaps itself, but an output needs a place for each element");
  }
  check_input(output);
  return outputs_.at(count_++).emplace(output);
}

void Outputs::check_input(const Argument& input) const {
  input.require_device_of(anchor_);
  for (const auto& output : std::span(outputs_).first(count_)) {
    if (output && may_overlap(*output, input)) {
      fail(ErrorKind::value, output->name(), " overlaps ", input.name(),
           " in memory, but an output must be apart from every other tensor of the call");
    }
  }
}

Argument Outputs::input(Name name, const Tensor& tensor, DTypes accepted) const {
  const Argument argument(name, tensor, accepted);
  check_input(argument);
  return argument;
}

FloatVector Outputs::sinks(const std::optional<Tensor>& tensor, int heads) const {
  if (!tensor) return {};
  const Argument logits = input({"sinks"}, *tensor, kFloatTypes);
  logits.require_shape({heads}, "one logit for each query head");
  return logits.float_vector();
}

void Outputs::check_replaceable_input(const Argument& input, bool stacked) const {
  input.require_device_of(anchor_);
  for (const auto& output : outputs_) {
    if (output && may_overlap(*output, input)) require_exact_overlap(*output, input, stacked);
  }
}

}  // namespace foveal::api
