#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "api/argument.h"
#include "core/views.h"
#include "foveal/attention.h"

namespace foveal::api {

// The tensors that a call writes. None may share memory with itself, another or an input.
class Outputs {
 public:
  // Every tensor of the call must be on the device of `anchor`.
  explicit Outputs(const Argument& anchor) : anchor_(anchor) {}

  // Adds those that are not null. `shape` is out's: [B, L, H, Dv] or [T, H, Dv].
  SoftmaxOutputs add_softmax(std::span<const std::int64_t> shape, const Tensor* out,
                             const Tensor* lse, const RowStatistics* statistics);

  const Argument& add(const Argument& output);

  // Each of these follows the last `add`, and checks an input's device and its memory.
  void check_input(const Argument& input) const;
  [[nodiscard]] Argument input(Name name, const Tensor& tensor, DTypes accepted) const;
  [[nodiscard]] FloatVector sinks(const std::optional<Tensor>& tensor, int heads) const;

  // As check_input, for an input whose rows are read before they are written: an output may be
  // exactly that input or, if it is `stacked`, exactly one entry of its first axis.
  void check_replaceable_input(const Argument& input, bool stacked) const;

 private:
  static constexpr std::size_t kCapacity = 8;

  Argument anchor_;
  std::array<std::optional<Argument>, kCapacity> outputs_{};
  std::size_t count_ = 0;
};

template <class T>
const T* pointer_to(const std::optional<T>& value) {
  return value ? &*value : nullptr;
}

}  // namespace foveal::api
