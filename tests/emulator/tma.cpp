// Tensor maps and TMA.
#include "arch/sm90/tma.cuh"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <optional>
#include <span>
#include <vector>

#include "arch/sm90/barrier.cuh"
#include "arch/sm90/reduce.cuh"
#include "arch/sm90/tensor_map.h"
#include "barrier.h"
#include "failure.h"
#include "global_memory.h"
#include "machine.h"
#include "scheduler.h"
#include "settings.h"
#include "shared_memory.h"

namespace foveal::emulator {
namespace {

using arch::kTensorMapRank;
using arch::TensorMapSpec;

// A map holds its spec, and then this in its last word.
constexpr std::uint64_t kMapSignature = 0x7E4502'3A9;
static_assert(sizeof(TensorMapSpec) <= sizeof(arch::TensorMap) - sizeof(kMapSignature));

int row_bytes(const TensorMapSpec& spec) { return spec.box[0] * spec.element_bytes; }

template <class Value>
void require(bool holds, const char* name, Value value, const char* rule) {
  if (!holds) fail("the emulator refused a tensor map: ", name, " is ", value, "; it must ", rule);
}

void validate(const TensorMapSpec& spec) {
  const int element = spec.element_bytes;
  const int width = spec.swizzle_bytes;
  require(reinterpret_cast<std::uintptr_t>(spec.data) % 16 == 0, "the address", spec.data,
          "be a multiple of 16");
  require(element == 1 || element == 2 || element == 4, "element_bytes", element, "be 1, 2 or 4");
  require(width == 0 || width == 32 || width == 64 || width == 128, "swizzle_bytes", width,
          "be 0, 32, 64 or 128");
  for (const std::int64_t extent : spec.extents) {
    require(extent >= 1 && extent <= std::int64_t{1} << 32, "an extent", extent, "be 1 to 2^32");
  }
  for (const std::int64_t stride : spec.stride_bytes) {
    require(stride >= 0 && stride < std::int64_t{1} << 40 && stride % 16 == 0, "a stride in bytes",
            stride, "be a multiple of 16, from 0 and below 2^40");
  }
  std::int64_t box_bytes = element;
  for (const int side : spec.box) {
    require(side >= 1 && side <= 256, "a side of the box", side, "be 1 to 256");
    box_bytes *= side;
  }
  require(box_bytes <= std::int64_t{228} * 1024, "the box in bytes", box_bytes,
          "fit in shared memory");
  require(row_bytes(spec) % 16 == 0 && (width == 0 || row_bytes(spec) == width),
          "the box's first side in bytes", row_bytes(spec),
          "be a multiple of 16, and equal swizzle_bytes unless that is 0");
}

TensorMapSpec decode(const arch::TensorMap& map, const arch::BoxOrigin& origin) {
  if (map.opaque.back() != kMapSignature) fail("a tensor map did not come from make_tensor_map");
  TensorMapSpec spec;
  std::memcpy(static_cast<void*>(&spec), map.opaque.data(), sizeof(spec));
  if (std::int64_t{origin.at[0]} * spec.element_bytes % kChunkBytes != 0) {
    fail("a box starts at element ", origin.at[0], " of axis 0; it must start at a multiple of ",
         kChunkBytes / spec.element_bytes);
  }
  for (int axis = 0; spec.starts_outside && axis < kTensorMapRank; ++axis) {
    if (origin.at[axis] < spec.extents[axis] && origin.at[axis] + spec.box[axis] > 0) continue;
    fail("a box is empty along axis ", axis, ", in a map that starts outside its tensor");
  }
  return spec;
}

// Where each 16 bytes of the box are in shared memory, in the box's own order.
std::vector<int> box_chunks(const TensorMapSpec& spec, int start) {
  int count = row_bytes(spec) / kChunkBytes;
  for (int axis = 1; axis < kTensorMapRank; ++axis) count *= spec.box[axis];
  std::vector<int> chunks(count);
  for (int i = 0; i < count; ++i) chunks[i] = swizzle(start + i * kChunkBytes, spec.swizzle_bytes);
  return chunks;
}

// The offset in bytes of the tensor's row that is row `row` of the box, if there is one.
std::optional<std::int64_t> row_offset(const TensorMapSpec& spec, const arch::BoxOrigin& origin,
                                       int row) {
  std::int64_t offset = 0;
  for (int axis = 1; axis < kTensorMapRank; ++axis) {
    const std::int64_t coordinate = std::int64_t{origin.at[axis]} + row % spec.box[axis];
    if (coordinate < 0 || coordinate >= spec.extents[axis]) return std::nullopt;
    offset += coordinate * spec.stride_bytes[axis - 1];
    row /= spec.box[axis];
  }
  return offset;
}

// Calls `visit(shared_offset, global_address, bytes)` for what each chunk has inside the tensor.
template <class Visit>
void match_chunks(const TensorMapSpec& spec, const arch::BoxOrigin& origin,
                  std::span<const int> chunks, Visit visit) {
  auto* const tensor = static_cast<std::byte*>(const_cast<void*>(spec.data));
  const int chunks_per_row = row_bytes(spec) / kChunkBytes;
  const std::int64_t end = spec.extents[0] * spec.element_bytes;
  for (int row = 0; row < std::ssize(chunks) / chunks_per_row; ++row) {
    const std::optional<std::int64_t> offset = row_offset(spec, origin, row);
    if (!offset) continue;
    if (tensor == nullptr) fail("a copy touches a tensor whose address is null");
    std::int64_t at = std::int64_t{origin.at[0]} * spec.element_bytes;
    for (int i = 0; i < chunks_per_row && at < end; ++i, at += kChunkBytes) {
      if (at < 0) continue;
      visit(chunks[row * chunks_per_row + i], tensor + *offset + at,
            std::min<std::int64_t>(kChunkBytes, end - at));
    }
  }
}

std::vector<int> adjacent_chunks(const char* function, const void* in_shared, const void* global,
                                 int bytes) {
  require_global(function, global);
  if (bytes <= 0 || bytes % kChunkBytes != 0) {
    fail(function, " got ", bytes, " bytes; it needs a positive multiple of 16");
  }
  const int start = this_block().shared.offset_of(in_shared, kChunkBytes, "a copy's shared side");
  std::vector<int> chunks(bytes / kChunkBytes);
  for (int i = 0; i < std::ssize(chunks); ++i) chunks[i] = start + i * kChunkBytes;
  return chunks;
}

void land(const TensorMapSpec& spec, const arch::BoxOrigin& origin, std::span<const int> chunks,
          SharedMemory& shared) {
  for (const int chunk : chunks) std::memset(shared.at(chunk), 0, kChunkBytes);
  match_chunks(spec, origin, chunks, [&](int chunk, const void* global, std::size_t bytes) {
    std::memcpy(shared.at(chunk), global, bytes);
  });
  shared.end_copy(chunks);
}

}  // namespace
}  // namespace foveal::emulator

namespace foveal::arch {

using namespace emulator;

TensorMap make_tensor_map(const TensorMapSpec& spec) {
  if (!read_settings().hopper) fail("a tensor map needs sm_90a, but only portable kernels may run");
  validate(spec);
  TensorMap map{};
  std::memcpy(map.opaque.data(), &spec, sizeof(spec));
  map.opaque.back() = kMapSignature;
  return map;
}

void prefetch_box_to_l2(const TensorMap& map, const BoxOrigin& origin) {
  require_hopper("prefetch_box_to_l2");
  decode(map, origin);
}

void load_box(void* destination, const TensorMap& map, const BoxOrigin& origin, Barrier& barrier) {
  require_hopper("load_box");
  const TensorMapSpec spec = decode(map, origin);
  SharedMemory& shared = this_block().shared;
  const std::vector<int> chunks =
      box_chunks(spec, shared.offset_of(destination, 128, "a copy's destination"));
  shared.begin_copy(chunks);
  write_async(this_block(), barrier, static_cast<int>(chunks.size()) * kChunkBytes,
              [spec, origin, chunks, &shared] { land(spec, origin, chunks, shared); });
}

void load_bytes(void* destination, const void* source, int bytes, Barrier& barrier) {
  require_hopper("load_bytes");
  const std::vector<int> chunks = adjacent_chunks("load_bytes", destination, source, bytes);
  SharedMemory& shared = this_block().shared;
  shared.begin_copy(chunks);
  write_async(this_block(), barrier, bytes, [destination, source, bytes, chunks, &shared] {
    std::memcpy(destination, source, bytes);
    shared.end_copy(chunks);
  });
}

void store_box(const TensorMap& map, const BoxOrigin& origin, const void* source) {
  require_hopper("store_box");
  const TensorMapSpec spec = decode(map, origin);
  const int least = std::ranges::min(origin.at);
  if (least < 0) fail("a store_box has the coordinate ", least, "; none may be negative");
  SharedMemory& shared = this_block().shared;
  const std::vector<int> chunks =
      box_chunks(spec, shared.offset_of(source, 128, "a copy's source"));
  shared.begin_read(chunks, "a store_box");
  const auto finish = [spec, origin, chunks, &shared] {
    match_chunks(spec, origin, chunks, [&](int chunk, void* global, std::size_t bytes) {
      std::memcpy(global, shared.at(chunk), bytes);
    });
    shared.end_read(chunks);
  };
  this_block().stores.push_back({.thread = &this_thread(), .committed = false, .finish = finish});
}

void add_floats(float* destination, const void* source, int bytes) {
  require_hopper("add_floats");
  const std::vector<int> chunks = adjacent_chunks("add_floats", source, destination, bytes);
  SharedMemory& shared = this_block().shared;
  shared.begin_read(chunks, "an add_floats");
  const auto finish = [destination, source, bytes, chunks, &shared] {
    for (std::size_t i = 0; i < bytes / sizeof(float); ++i) {
      destination[i] += static_cast<const float*>(source)[i];
    }
    shared.end_read(chunks);
  };
  this_block().stores.push_back({.thread = &this_thread(), .committed = false, .finish = finish});
}

void commit_stores() {
  require_hopper("commit_stores");
  for (BoxStore& store : this_block().stores) store.committed |= store.thread == &this_thread();
}

void wait_for_store_sources() {
  require_hopper("wait_for_store_sources");
  const auto is_awaited = [](const BoxStore& store) {
    return store.thread == &this_thread() && store.committed;
  };
  auto& stores = this_block().stores;
  if (std::ranges::any_of(stores, is_awaited)) yield();  // to whoever would overwrite a source
  for (const BoxStore& store : stores) {
    if (is_awaited(store)) store.finish();
  }
  std::erase_if(stores, is_awaited);
}

}  // namespace foveal::arch
