#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "foveal/export.h"

namespace foveal {

enum class ErrorKind : std::uint8_t {
  value,            // a shape, stride, device or number that makes no sense
  type,             // an element type that the operation does not take
  not_implemented,  // a sensible request that this build or device cannot serve
  runtime,          // CUDA or the allocator failed
};

// Every failure is one of these. All kinds but `runtime` are thrown before any output is written.
class FOVEAL_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace foveal
