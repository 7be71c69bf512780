// Mirrors src/arch/sm90/wgmma.cuh.
#pragma once

#include <cstdint>

#include "arch/sm80/thread.cuh"
#include "core/half.h"
#include "foveal/tensor.h"

namespace foveal::arch {

enum class Major : std::uint8_t { k, mn };

}  // namespace foveal::arch

namespace foveal::emulator {

// The part of a product that the instruction's text fixes.
struct ProductForm {
  std::uint16_t n;
  DType a_type;
  DType b_type;
  arch::Major a_major;
  arch::Major b_major;

  friend bool operator==(const ProductForm&, const ProductForm&) = default;
};

template <class A, class B, int N>
constexpr ProductForm product_form(arch::Major a_major, arch::Major b_major) {
  static_assert(N >= 16 && N <= 256 && N % 16 == 0);
  return {.n = N, .a_type = A::kDType, .b_type = B::kDType, .a_major = a_major, .b_major = b_major};
}

// A is in `a_registers`, or if that is null, where the descriptor `a` says.
void issue_product(ProductForm form, float* d, const std::uint32_t* a_registers, std::uint64_t a,
                   std::uint64_t b, bool accumulate);
void wait_for_products(int pending_groups);

}  // namespace foveal::emulator

namespace foveal::arch {

void wgmma_fence();
void wgmma_commit();

template <int Pending>
void wgmma_wait() {
  emulator::wait_for_products(Pending);
}

inline void pin(float& /*value*/) {}
inline void pin(std::uint32_t& /*value*/) {}

template <class T, int N, Major AMajor, Major BMajor>
void wgmma(float* d, std::uint64_t a, std::uint64_t b, bool accumulate) {
  static_assert(sizeof(T) == 2);
  emulator::issue_product(emulator::product_form<T, T, N>(AMajor, BMajor), d, nullptr, a, b,
                          accumulate);
}

template <class T, int N, Major BMajor>
void wgmma(float* d, const std::uint32_t (&a)[4], std::uint64_t b, bool accumulate) {
  static_assert(sizeof(T) == 2);
  emulator::issue_product(emulator::product_form<T, T, N>(Major::k, BMajor), d, &a[0], 0, b,
                          accumulate);
}

template <class A, class B, int N>
void wgmma_fp8(float* d, std::uint64_t a, std::uint64_t b, bool accumulate) {
  static_assert(is_fp8(A::kDType) && is_fp8(B::kDType));
  emulator::issue_product(emulator::product_form<A, B, N>(Major::k, Major::k), d, nullptr, a, b,
                          accumulate);
}

template <class A, class B, int N>
void wgmma_fp8(float* d, const std::uint32_t (&a)[4], std::uint64_t b, bool accumulate) {
  static_assert(is_fp8(A::kDType) && is_fp8(B::kDType));
  emulator::issue_product(emulator::product_form<A, B, N>(Major::k, Major::k), d, &a[0], 0, b,
                          accumulate);
}

}  // namespace foveal::arch
