#include "shared_memory.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "failure.h"

namespace foveal::emulator {

SharedMemory::SharedMemory(int bytes, int threads)
    : size_(bytes),
      bytes_(static_cast<std::byte*>(::operator new(bytes, kAlignment))),
      chunks_(bytes / kChunkBytes),
      fence_counts_(threads) {}

void SharedMemory::reset(int stale_byte) {
  std::memset(at(0), stale_byte, size_);
  std::ranges::fill(chunks_, Chunk{});
}

bool SharedMemory::contains(const void* pointer) const {
  return reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(at(0)) <
         static_cast<std::uintptr_t>(size_);
}

int SharedMemory::offset_of(const void* pointer, int alignment, const char* name) const {
  if (!contains(pointer)) fail(name, " is outside the block's ", size_, " bytes of shared memory");
  const int offset = static_cast<int>(static_cast<const std::byte*>(pointer) - at(0));
  if ((offset & (alignment - 1)) != 0) {
    fail(name, " is at shared offset ", offset, ", which is not a multiple of ", alignment);
  }
  return offset;
}

[[gnu::flatten]] void SharedMemory::load(const void* address, void* value) {
  claim_to_read(offset_of(address, kChunkBytes, "a load"), "a load");
  std::memcpy(value, address, kChunkBytes);
}

void SharedMemory::store(void* address, const void* value, int thread) {
  Chunk& chunk = claim_to_write(offset_of(address, kChunkBytes, "a store"), "a store");
  chunk.writer = static_cast<std::int16_t>(thread);
  chunk.writer_fence_count = fence_counts_[thread];
  std::memcpy(address, value, kChunkBytes);
}

void SharedMemory::begin_copy(std::span<const int> offsets) {
  for (const int offset : offsets) {
    claim_to_write(offset, "a copy") = {.copying = true};
    std::memset(at(offset), kPoisonByte, kChunkBytes);
  }
}

void SharedMemory::end_copy(std::span<const int> offsets) {
  for (const int offset : offsets) chunks_[offset / kChunkBytes].copying = false;
}

void SharedMemory::begin_read(std::span<const int> offsets, const char* actor) {
  for (const int offset : offsets) {
    Chunk& chunk = claim_to_read(offset, actor);
    if (chunk.writer >= 0 && chunk.writer_fence_count == fence_counts_[chunk.writer]) {
      fail(actor, " reads shared offset ", offset, ", which thread ", chunk.writer,
           " stored with no fence_async_proxy after it");
    }
    ++chunk.readers;
  }
}

void SharedMemory::end_read(std::span<const int> offsets) {
  for (const int offset : offsets) --chunks_[offset / kChunkBytes].readers;
}

SharedMemory::Chunk& SharedMemory::claim_to_read(int offset, const char* actor) {
  if (offset < 0 || offset + kChunkBytes > size_) {
    fail(actor, " touches shared offset ", offset, ", outside the block's ", size_, " bytes");
  }
  Chunk& chunk = chunks_[offset / kChunkBytes];
  if (chunk.copying) {
    fail(actor, " touches shared offset ", offset, " while a copy to it is in flight");
  }
  return chunk;
}

SharedMemory::Chunk& SharedMemory::claim_to_write(int offset, const char* actor) {
  Chunk& chunk = claim_to_read(offset, actor);
  if (chunk.readers != 0) {
    fail(actor, " overwrites shared offset ", offset, " while a wgmma or store_box is reading it");
  }
  return chunk;
}

}  // namespace foveal::emulator
