// Implements src/arch/runtime.h: one device, whose memory is the host's.
#include "arch/runtime.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <forward_list>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "arch/architectures.h"
#include "failure.h"
#include "foveal/tensor.h"
#include "settings.h"

namespace foveal::arch {
namespace {

void require_device(int index) {
  if (index != 0) emulator::fail("the emulator has only device 0, not device ", index);
}

// From the CUDA programming guide's table of compute capabilities.
int sm_shared_kib(int capability) {
  if (capability == 80 || capability == 87) return 164;
  return capability >= 90 && capability < 120 ? 228 : 100;
}

}  // namespace

std::string_view compiled_architectures() {
  const char* const setting = std::getenv("FOVEAL_EMULATOR_ARCHITECTURES");
  return setting != nullptr && *setting != '\0' ? setting : "80,90a,100,120,80-ptx";
}

bool addressable(Device device) { return device.kind == DeviceKind::cpu; }

int device_count() { return 1; }

const DeviceInfo& device_info(int index) {
  require_device(index);
  const emulator::Settings settings = emulator::read_settings();
  // Callers keep the reference, so each choice of settings has an entry that never changes.
  static std::mutex mutex;
  static std::map<std::pair<int, int>, DeviceInfo> known;
  const std::scoped_lock lock(mutex);
  const DeviceInfo info{.name = "emulator",
                        .capability = settings.capability,
                        .num_sms = settings.num_sms,
                        .sm_shared_bytes = sm_shared_kib(settings.capability) * 1024,
                        .l2_bytes = std::size_t{50} << 20};
  return known.try_emplace({info.capability, info.num_sms}, info).first->second;
}

DeviceGuard::DeviceGuard(int index) { require_device(index); }

DeviceGuard::~DeviceGuard() {}  // nothing was changed

std::uint64_t context_id() { return 1; }

void* allocate_host_page() {
  static std::mutex mutex;
  static std::forward_list<std::array<std::uint32_t, kHostPageBytes / 4>> pages;
  const std::scoped_lock lock(mutex);
  return pages.emplace_front().data();
}

void* map_host_page(void* page) { return page; }

bool is_capturing(void* /*stream*/) { return false; }

void wait_for_device() {}  // a launch has finished when it returns

void copy_to_host(void* destination, const void* source, std::size_t bytes, void* /*stream*/) {
  if (bytes != 0) std::memcpy(destination, source, bytes);
}

}  // namespace foveal::arch
