#include "fiber.h"

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

#include "failure.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

// Saves the registers that a callee must keep, changes stacks and restores the other side's.
// `argument` is what a new fiber's first function receives. swapcontext would add a system call.
extern "C" void foveal_switch_stacks(void* argument, void** save, void* resume);

asm(R"(
  .pushsection .text
  .globl foveal_switch_stacks
  .hidden foveal_switch_stacks
  .type foveal_switch_stacks, @function
foveal_switch_stacks:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rsi)
  mov %rdx, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .size foveal_switch_stacks, . - foveal_switch_stacks
  .popsection
)");

namespace foveal::emulator {
namespace {

constexpr std::size_t kPageBytes = 4096;
constexpr std::size_t kMappingBytes = 65 * kPageBytes;  // the lowest page is a guard

// What foveal_switch_stacks pops when it first enters a fiber.
struct FirstFrame {
  std::uintptr_t saved_registers[6];
  void (*function)(Fiber*);
  void* return_address;  // null, which ends a backtrace
};

}  // namespace

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
  ASAN_UNPOISON_MEMORY_REGION(mapping_, kMappingBytes);
  munmap(mapping_, kMappingBytes);
}

void Fiber::restart(void (*entry)()) {
  if (mapping_ == nullptr) {
    void* const mapping = mmap(nullptr, kMappingBytes, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (mapping == MAP_FAILED) fail("the host has no memory for a thread's stack");
    mprotect(mapping, kPageBytes, PROT_NONE);
    mapping_ = static_cast<std::byte*>(mapping);
    // Stacks that all began at the same place in a page would fight over a few cache sets.
    const std::size_t stagger = reinterpret_cast<std::uintptr_t>(mapping) / kPageBytes * 23 % 64;
    stack_top_ = mapping_ + kMappingBytes - 64 * stagger;
    sanitizer_.bottom = mapping_;
    sanitizer_.bytes = kMappingBytes;
  } else {
    ASAN_UNPOISON_MEMORY_REGION(stack_pointer_,
                                stack_top_ - static_cast<std::byte*>(stack_pointer_));
  }
  entry_ = entry;
  stack_pointer_ = new (stack_top_ - sizeof(FirstFrame))
      FirstFrame{.saved_registers = {}, .function = begin, .return_address = nullptr};
}

void Fiber::switch_to(Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
  next.sanitizer_.previous = this;
  __sanitizer_start_switch_fiber(&sanitizer_.fake_stack, next.sanitizer_.bottom,
                                 next.sanitizer_.bytes);
#endif
  foveal_switch_stacks(&next, &stack_pointer_, next.stack_pointer_);
  finish_switch();
}

void Fiber::begin(Fiber* fiber) {
  fiber->finish_switch();
  fiber->entry_();
}

void Fiber::finish_switch() {
#ifdef __SANITIZE_ADDRESS__
  // This is also how the bounds of the host thread's stack become known.
  auto& previous = sanitizer_.previous->sanitizer_;
  __sanitizer_finish_switch_fiber(sanitizer_.fake_stack, &previous.bottom, &previous.bytes);
#endif
}

}  // namespace foveal::emulator
