// The recurrent kernel's shape, and everything in it that is a matter of tuning.
#pragma once

namespace foveal::gpu::delta {

// A thread holds squares of this many rows and keys, so that either axis moves in one access.
inline constexpr int kSquare = 4;

// 1, 2 or 4. More puts more bytes in flight for each thread and prepares a token fewer times; less
// spreads a small batch over more SMs.
inline constexpr int kSquaresPerThread = 2;

// These set the register budget, which is 64K divided by them. Scattered pools need more.
inline constexpr int kThreadsPerSm = 768;
inline constexpr int kScatteredThreadsPerSm = 256;

// Whether the caches are told that an fp32 state is read only once.
inline constexpr bool kStreamStateLoads = true;

// For heads of up to `Keys` key channels.
template <int Keys, int Squares = kSquaresPerThread>
struct RecurrentShape {
  static constexpr int kKeys = Keys;
  static constexpr int kThreads = Keys;  // each prepares one channel

  // Neighbouring threads share a group of rows. Past a warp, they take more squares each instead.
  static constexpr int kRowLanes =
      Keys / (kSquare * Squares) < 32 ? Keys / (kSquare * Squares) : 32;
  static constexpr int kSquares = Keys / (kSquare * kRowLanes);
  static constexpr int kSquareStep = kRowLanes * kSquare;       // keys from one to the next
  static constexpr int kRows = kThreads / kRowLanes * kSquare;  // of the state, in a block

  static_assert(kRowLanes >= kSquare && kRows <= kThreads);
};

// A thread's place in the problem. Unsigned numbers multiply a stride in fewer instructions.
template <class Shape>
struct Work {
  unsigned sequence;
  unsigned head;
  unsigned key_head;
  int first_row;  // of its block
  unsigned thread;

  [[nodiscard]] constexpr int lane_in_row() const { return thread % Shape::kRowLanes; }

  // Each gives the first of kSquare.
  [[nodiscard]] constexpr int rows_in_block() const { return thread / Shape::kRowLanes * kSquare; }
  [[nodiscard]] constexpr int own_rows() const { return first_row + rows_in_block(); }
  [[nodiscard]] constexpr int own_keys(int square) const {
    return lane_in_row() * kSquare + square * Shape::kSquareStep;
  }
};

}  // namespace foveal::gpu::delta
