#include "api/index_values.h"

#include <algorithm>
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

void HostIndices::require_within(int index, std::int64_t limit, const char* meaning) const {
  const std::int64_t value = (*this)[index];
  if (value >= 0 && value <= limit) return;
  fail(ErrorKind::value, name_, "[", index, "] is ", value, ", but must be from 0 to ", limit, ", ",
       meaning);
}

void HostIndices::require_offsets(int limit, const char* meaning) const {
  for (int i = 0; i < count_; ++i) {
    require_within(i, limit, meaning);
    if (i > 0 && (*this)[i] < (*this)[i - 1]) {
      fail(ErrorKind::value, name_, "[", i, "] is ", (*this)[i], " after ", (*this)[i - 1],
           ", but offsets must not decrease");
    }
  }
}

void HostIndices::require_sizes(std::int64_t limit, const char* meaning) const {
  for (int i = 0; i < count_; ++i) require_within(i, limit, meaning);
}

void HostIndices::require_lengths(const HostIndices& offsets, int tokens) const {
  for (int i = 0; i < count_; ++i) {
    const std::int64_t limit = offsets.count_ > 0 ? offsets[i + 1] - offsets[i] : tokens;
    require_within(i, limit, "the number of tokens in that sequence");
  }
}

HostTable::HostTable(const Argument& table, Backend backend, const Context& context)
    : elements_(table.index_vector()) {
  if (backend == Backend::cpu || table.empty()) return;
  // Everything from its lowest element to its highest, in pieces whose length fits an int.
  constexpr std::int64_t kPiece = std::int64_t{1} << 28;
  const Tensor& tensor = table.tensor();
  const auto address = static_cast<std::int64_t>(reinterpret_cast<std::intptr_t>(tensor.data));
  lowest_offset_ = (table.bytes().begin - address) / size_of(tensor.dtype);
  const std::int64_t end = (table.bytes().end - address) / size_of(tensor.dtype);
  for (std::int64_t first = lowest_offset_; first < end; first += kPiece) {
    const IndexVector piece = elements_.narrow != nullptr
                                  ? IndexVector{.narrow = elements_.narrow + first, .stride = 1}
                                  : IndexVector{.wide = elements_.wide + first, .stride = 1};
    const auto count = static_cast<int>(std::min(kPiece, end - first));
    const auto values = gpu::read_indices(piece, count, tensor.device, context);
    copy_.insert(copy_.end(), values.begin(), values.end());
  }
}

}  // namespace foveal::api
