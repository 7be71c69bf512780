// Checks of what index tensors hold. On a GPU they wait for the stream, so they are optional there:
// the device holds indices to the same rules, in src/kernels/common/audit.
#pragma once

#include <cstdint>
#include <vector>

#include "api/argument.h"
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

  // They must never fall, and stay within [0, limit]. `meaning` says what the limit is.
  void require_offsets(int limit, const char* meaning = "the number of packed tokens") const;

  // One, or each, must be within [0, limit].
  void require_within(int index, std::int64_t limit, const char* meaning) const;
  void require_sizes(std::int64_t limit, const char* meaning) const;

  // Each must fit its sequence, which `offsets` delimits if present and else has all the tokens.
  void require_lengths(const HostIndices& offsets, int tokens) const;

  [[nodiscard]] std::int64_t operator[](int index) const {
    return copy_.empty() ? indices_[index] : copy_[static_cast<std::size_t>(index)];
  }

  [[nodiscard]] IndexVector view() const {
    return copy_.empty() ? indices_ : IndexVector{.wide = copy_.data(), .stride = 1};
  }

 private:
  const char* name_;
  IndexVector indices_;
  int count_;
  std::vector<std::int64_t> copy_;
};

// An index tensor of any rank, where the host can read it.
class HostTable {
 public:
  HostTable(const Argument& table, Backend backend, const Context& context);

  // `offset` counts elements from the first, by the tensor's own strides.
  [[nodiscard]] std::int64_t operator[](std::int64_t offset) const {
    return copy_.empty() ? elements_.element(offset)
                         : copy_[static_cast<std::size_t>(offset - lowest_offset_)];
  }

  // From the first element, along an axis with this stride.
  [[nodiscard]] IndexVector view(std::int64_t stride) const {
    if (copy_.empty()) return {elements_.narrow, elements_.wide, stride};
    return {.wide = copy_.data() - lowest_offset_, .stride = stride};
  }

 private:
  IndexVector elements_;
  std::int64_t lowest_offset_ = 0;
  std::vector<std::int64_t> copy_;
};

// Brings the index tensors of one call to the host.
struct IndexReader {
  Backend backend;
  Device device;
  const Context& context;  // NOLINT(cppcoreguidelines-avoid-const-or-ref-data-members)

  [[nodiscard]] HostIndices vector(const char* name, const IndexVector& indices, int count) const {
    return {name, indices, count, backend, device, context};
  }

  [[nodiscard]] HostTable table(const char* name, const Tensor& tensor) const {
    return {Argument({name}, tensor, kIndexTypes), backend, context};
  }
};

}  // namespace foveal::api
