#pragma once

#include <cstddef>

namespace foveal::emulator {

// A stack and a place to resume. One that was never started stands for the host thread.
class Fiber {
 public:
  Fiber() = default;
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  Fiber(Fiber&&) = delete;
  Fiber& operator=(Fiber&&) = delete;

  // Drops whatever the fiber was doing. The next switch to it calls `entry`, which must not return.
  void restart(void (*entry)());

  // Leaves this fiber, which is the running one. Returns when another switches back.
  void switch_to(Fiber& next);

 private:
  static void begin(Fiber* fiber);
  void finish_switch();

  void* stack_pointer_ = nullptr;
  std::byte* mapping_ = nullptr;
  std::byte* stack_top_ = nullptr;
  void (*entry_)() = nullptr;

  // For AddressSanitizer, which must be told of every switch.
  struct {
    const void* bottom = nullptr;
    std::size_t bytes = 0;
    void* fake_stack = nullptr;
    Fiber* previous = nullptr;
  } sanitizer_;
};

}  // namespace foveal::emulator
