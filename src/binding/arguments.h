// The arguments of a tvm-ffi call, as foveal's types. The binding uses tvm-ffi's C interface alone,
// which is the part that stays binary compatible from one version to the next.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "foveal/tensor.h"

namespace foveal::binding {

struct Function {
  TVMFFIObjectHandle handle = nullptr;
};

// `name` is what an error calls the argument. None leaves a float or a function as it is.
DLTensor& dlpack_tensor(std::string_view name, const TVMFFIAny& value);
void read(std::string_view name, const TVMFFIAny& value, Tensor& target);
void read(std::string_view name, const TVMFFIAny& value, bool& target);
void read(std::string_view name, const TVMFFIAny& value, std::int64_t& target);
void read(std::string_view name, const TVMFFIAny& value, float& target);
void read(std::string_view name, const TVMFFIAny& value, Function& target);

template <class T>
void read(std::string_view name, const TVMFFIAny& value, std::optional<T>& target) {
  if (value.type_index != kTVMFFINone) read(name, value, target.emplace());
}

// Reads arguments from left to right. Those that are left out at the end are None.
class Arguments {
 public:
  explicit Arguments(std::span<const TVMFFIAny> values) : values_(values) {}

  const TVMFFIAny& next() {
    static constexpr TVMFFIAny kNone{};
    return place_ < values_.size() ? values_[place_++] : kNone;
  }

  template <class T>
  T take(std::string_view name) {
    T result{};
    read(name, next(), result);
    return result;
  }

 private:
  std::span<const TVMFFIAny> values_;
  std::size_t place_ = 0;
};

// The address of a tensor's first element.
void* first_element(const DLTensor& tensor);

}  // namespace foveal::binding
