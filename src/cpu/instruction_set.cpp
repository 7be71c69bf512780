#include <array>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>

#include "core/fail.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"

namespace foveal::cpu {
namespace {

// Those that this processor runs, narrowest first.
std::span<const Kernels* const> available_kernels() {
#ifdef __x86_64__
  static constexpr std::array kAll{&baseline::kKernels, &avx2::kKernels, &avx512::kKernels};
  __builtin_cpu_init();
  // Every processor with these two has F16C, which older compilers cannot ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (!has_avx2) return std::span(kAll).first(1);
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return std::span(kAll).first(has_avx512 ? 3 : 2);
#else
  static constexpr std::array kAll{&baseline::kKernels};
  return kAll;
#endif
}

}  // namespace

const Kernels& chosen_kernels() {
  const auto available = available_kernels();
  const char* setting = std::getenv("FOVEAL_CPU_ISA");
  if (setting == nullptr || *setting == '\0') return *available.back();

  std::string names;
  for (const Kernels* kernels : available) {
    if (std::string_view(setting) == kernels->instruction_set) return *kernels;
    names.append(names.empty() ? "" : ", ").append(kernels->instruction_set);
  }
  fail(ErrorKind::value, "FOVEAL_CPU_ISA is '", setting,
       "', but on this processor must be one of: ", names);
}

const char* instruction_set() { return chosen_kernels().instruction_set; }

}  // namespace foveal::cpu
