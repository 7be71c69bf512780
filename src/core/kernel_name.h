// Every compiled kernel's name, for the launch trace.
#pragma once

#include <source_location>
#include <string_view>

namespace foveal::trace {

// They form a list, which is complete once the library has loaded.
struct KernelName {
  static inline const KernelName* last = nullptr;

  explicit KernelName(std::string_view its_signature) noexcept
      : signature(its_signature), previous(last) {
    last = this;
  }

  std::string_view signature;  // of `signature_with`
  const KernelName* previous;
};

template <auto Kernel>
constexpr std::string_view signature_with() noexcept {
  return std::source_location::current().function_name();
}

template <auto Kernel>
inline const KernelName kNameOf(signature_with<Kernel>());

}  // namespace foveal::trace
