// Checks of what index tensors hold. On a GPU they wait for the stream, so they are optional there.
#pragma once

#include <cstdint>
#include <vector>

#include "api/dispatch.h"
#include "core/views.h"
#include "foveal/context.h"

namespace foveal::api {

// Always on the CPU; on a GPU, if the environment has FOVEAL_CHECK=1.
bool checks_index_values(Backend backend);

// An index vector, which may be absent, where the host can read it.
class HostIndices {
 public:
  HostIndices(const char* name, const IndexVector& indices, int count, Backend backend,
              Device device, const Context& context);

  // They must never fall, and stay within [0, tokens].
  void require_offsets(int tokens) const;

  // Each must fit its sequence, which `offsets` delimits if present and else has all the tokens.
  void require_lengths(const HostIndices& offsets, int tokens) const;

  [[nodiscard]] std::int64_t operator[](int index) const {
    return copy_.empty() ? indices_[index] : copy_[static_cast<std::size_t>(index)];
  }

 private:
  const char* name_;
  IndexVector indices_;
  int count_;
  std::vector<std::int64_t> copy_;
};

}  // namespace foveal::api
