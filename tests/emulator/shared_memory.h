#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <span>
#include <vector>

namespace foveal::emulator {

inline constexpr int kChunkBytes = 16;
inline constexpr int kPoisonByte = 0xFF;  // a NaN in every floating-point format

// The GPU keeps a block's first kilobyte for itself, so this is the address of offset 0.
inline constexpr int kFirstSharedAddress = 1024;

// Where TMA and the tensor cores find byte `offset` of a swizzled tile: the number of
// the 16-byte chunk is XORed with the low bits of the number of the 128-byte line.
constexpr int swizzle(int offset, int swizzle_bytes) {
  return swizzle_bytes == 0 ? offset : offset ^ (offset >> 3 & (swizzle_bytes - kChunkBytes));
}

// A block's shared memory, and who is using each 16-byte chunk of it. Offsets count bytes.
class SharedMemory {
 public:
  SharedMemory(int bytes, int threads);

  // Makes it as a new block finds it.
  void reset(int stale_byte);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] std::byte* at(int offset) const { return bytes_.get() + offset; }
  [[nodiscard]] bool contains(const void* pointer) const;
  // `name` says, in an error, what the pointer is.
  int offset_of(const void* pointer, int alignment, const char* name) const;

  // Ordinary instructions. Each moves one chunk.
  void load(const void* address, void* value);
  void store(void* address, const void* value, int thread);
  void fence(int thread) { ++fence_counts_[thread]; }

  // Asynchronous work owns its chunks from beginning to end.
  void begin_copy(std::span<const int> offsets);
  void end_copy(std::span<const int> offsets);
  void begin_read(std::span<const int> offsets, const char* actor);
  void end_read(std::span<const int> offsets);

 private:
  static constexpr std::align_val_t kAlignment{1024};

  struct Free {
    void operator()(std::byte* bytes) const { ::operator delete(bytes, kAlignment); }
  };

  struct Chunk {
    bool copying = false;
    std::uint16_t readers = 0;
    std::int16_t writer = -1;  // the thread of the last ordinary store, unless a copy came after
    int writer_fence_count = 0;
  };

  Chunk& claim_to_read(int offset, const char* actor);
  Chunk& claim_to_write(int offset, const char* actor);

  int size_;
  std::unique_ptr<std::byte, Free> bytes_;
  std::vector<Chunk> chunks_;
  std::vector<int> fence_counts_;
};

}  // namespace foveal::emulator
