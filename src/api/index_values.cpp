#include "api/index_values.h"

#include <cstdlib>
#include <string_view>

#include "core/fail.h"
#include "kernels/gpu.h"

namespace foveal::api {

bool checks_index_values(Backend backend) {
  if (backend == Backend::cpu) return true;
  const char* setting = std::getenv("FOVEAL_CHECK");
  return setting != nullptr && std::string_view(setting) == "1";
}

HostIndices::HostIndices(const char* name, const IndexVector& indices, int count, Backend backend,
                         Device device, const Context& context)
    : name_(name), indices_(indices), count_(indices.present() ? count : 0) {
  if (backend == Backend::gpu && count_ > 0) {
    copy_ = gpu::read_indices(indices, count_, device, context);
  }
}

void HostIndices::require_offsets(int tokens) const {
  for (int i = 0; i < count_; ++i) {
    const std::int64_t offset = (*this)[i];
    if (offset < 0 || offset > tokens) {
      fail(ErrorKind::value, name_, "[", i, "] is ", offset, ", but must be from 0 to ", tokens,
           ", the number of packed tokens");
    }
    if (i > 0 && offset < (*this)[i - 1]) {
      fail(ErrorKind::value, name_, "[", i, "] is ", offset, " after ", (*this)[i - 1],
           ", but offsets must not decrease");
    }
  }
}

void HostIndices::require_lengths(const HostIndices& offsets, int tokens) const {
  for (int i = 0; i < count_; ++i) {
    const std::int64_t length = (*this)[i];
    const std::int64_t limit = offsets.count_ > 0 ? offsets[i + 1] - offsets[i] : tokens;
    if (length < 0 || length > limit) {
      fail(ErrorKind::value, name_, "[", i, "] is ", length, ", but must be from 0 to ", limit,
           ", the number of tokens in that sequence");
    }
  }
}

}  // namespace foveal::api
