// Bad indices on a GPU. The host cannot read an index without waiting, so the device records a bad
// one, and a later call on that device throws before it does anything else there.
#pragma once

#include <optional>
#include <string>

#include "foveal/error.h"
#include "foveal/export.h"
#include "foveal/tensor.h"

namespace foveal {

// It is about an earlier call, whose operation and argument it names, and is thrown once. The call
// that throws it has written nothing, and may be made again.
class FOVEAL_API PendingError : public Error {
 public:
  explicit PendingError(const std::string& message) : Error(ErrorKind::value, message) {}
};

// Waits for the device, and throws a `PendingError` if it has recorded any. With no device, it does
// so for each GPU on which a call has taken indices. The CPU never has any.
FOVEAL_API void raise_pending_errors(std::optional<Device> device = std::nullopt);

}  // namespace foveal
