// The arguments of a tvm-ffi call, as foveal's types. The binding uses tvm-ffi's C interface alone,
// which is the part that stays binary compatible from one version to the next.
#pragma once

#include <tvm/ffi/c_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "foveal/tensor.h"

namespace foveal::binding {

// Reads arguments from left to right. `name` is what an error calls the argument. Optional ones
// at the end may be left out, which is cheaper than passing None.
class Arguments {
 public:
  explicit Arguments(std::span<const TVMFFIAny> values) : values_(values) {}

  DLTensor& dlpack_tensor(std::string_view name);
  Tensor tensor(std::string_view name);
  bool flag(std::string_view name);
  std::int64_t integer(std::string_view name);
  std::optional<Tensor> optional_tensor(std::string_view name);
  std::optional<std::int64_t> optional_integer(std::string_view name);
  std::optional<float> optional_number(std::string_view name);
  TVMFFIObjectHandle optional_function(std::string_view name);

  // `Count` integers, or as many Nones.
  template <std::size_t Count>
  std::optional<std::array<std::int64_t, Count>> optional_integers(std::string_view name) {
    std::array<std::int64_t, Count> result{};
    bool given = false;
    for (std::int64_t& value : result) {
      const auto entry = optional_integer(name);
      given |= entry.has_value();
      value = entry.value_or(0);
    }
    return given ? std::optional(result) : std::nullopt;
  }

 private:
  const TVMFFIAny& next(std::string_view name);
  bool skip_none();

  std::span<const TVMFFIAny> values_;
};

// The address of a tensor's first element.
void* first_element(const DLTensor& tensor);

}  // namespace foveal::binding
