#include "kernels/dispatch/devices.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "arch/architectures.h"
#include "arch/runtime.h"
#include "foveal/error.h"
#include "foveal/tensor.h"
#include "kernels/common/target.h"
#include "kernels/gpu.h"

namespace foveal::gpu {
namespace {

constexpr int kAmpere = 80;
constexpr int kHopper = 90;

// The newest of each kind in the build that a device can run, or 0. The driver prefers the first.
struct Code {
  int machine = 0;
  int ptx = 0;
  bool hopper = false;

  [[nodiscard]] bool exists() const { return machine != 0 || ptx != 0; }
};

Code code_for(int capability) {
  Code code;
  for (std::string_view rest = arch::compiled_architectures(); !rest.empty();) {
    const std::string_view entry = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(entry.size() + 1, rest.size()));
    int compiled = 0;
    std::from_chars(entry.begin(), entry.end(), compiled);
    if (compiled > capability) continue;
    if (entry.ends_with("-ptx")) {
      code.ptx = std::max(code.ptx, compiled);
    } else if (entry.ends_with('a') ? compiled == capability : compiled / 10 == capability / 10) {
      code.machine = std::max(code.machine, compiled);
      code.hopper = code.hopper || entry.ends_with('a');
    }
  }
  return code;
}

std::string_view chosen_kernels() {
  const char* setting = std::getenv("FOVEAL_KERNELS");
  const std::string_view choice = setting != nullptr && *setting != '\0' ? setting : "best";
  if (choice == "best" || choice == "general" || choice == "portable") return choice;
  throw Error(ErrorKind::value, "FOVEAL_KERNELS is '" + std::string(choice) +
                                    "'; it must be 'best', 'general' or 'portable'");
}

bool portable_kernels_forced() { return chosen_kernels() == "portable"; }

std::string describe(int index, const arch::DeviceInfo& info) {
  return "cuda:" + std::to_string(index) + " (" + info.name + ", compute capability " +
         std::to_string(info.capability / 10) + "." + std::to_string(info.capability % 10) + ")";
}

std::string why_refused(int capability) {
  if (capability < kAmpere) return "the GPU kernels need compute capability 8.0 (Ampere) or later";
  return "this build has code only for " + std::string(arch::compiled_architectures()) +
         " (rebuild it with -DFOVEAL_ARCHITECTURES=" + std::to_string(capability) +
         (capability == kHopper ? "a)" : ")");
}

std::string describe_kernels(int capability) {
  const Code code = code_for(capability);
  if (!code.exists()) return why_refused(capability) + ": not supported";
  if (code.hopper) {
    return portable_kernels_forced() ? "portable kernels for sm_90a, as FOVEAL_KERNELS asks"
                                     : "Hopper's kernels";
  }
  if (code.machine != 0) return "portable kernels for sm_" + std::to_string(code.machine);
  return "portable kernels, which the driver compiles from PTX for sm_" + std::to_string(code.ptx);
}

}  // namespace

bool has_hopper_kernels() { return code_for(kHopper).hopper; }

bool general_kernels_forced() { return chosen_kernels() == "general"; }

Target target_of(Device device, const char* argument) {
  const arch::DeviceInfo& info = arch::device_info(device.index);
  const Code code = code_for(info.capability);
  if (!code.exists()) {
    throw Error(ErrorKind::not_implemented,
                std::string(argument) + " is on " + describe(device.index, info) + ", but " +
                    why_refused(info.capability) + ". Tensors on the CPU work in any build");
  }
  return {.num_sms = info.num_sms,
          .sm_shared_bytes = info.sm_shared_bytes,
          .hopper = !portable_kernels_forced() && code.hopper};
}

std::vector<std::string> describe_devices() {
  std::vector<std::string> lines;
  for (int index = 0; index < arch::device_count(); ++index) {
    const arch::DeviceInfo& info = arch::device_info(index);
    lines.push_back(describe(index, info) + ": " + describe_kernels(info.capability));
  }
  return lines;
}

}  // namespace foveal::gpu
