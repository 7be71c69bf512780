#pragma once

#include <cstdint>

namespace foveal::emulator {

// When asynchronous work finishes: as it is issued, when no thread can go on without it, or by lot.
enum class Order : std::uint8_t { early, late, random };

struct Settings {
  int num_sms;          // FOVEAL_EMULATOR_SMS
  int capability;       // FOVEAL_EMULATOR_CAPABILITY
  Order order;          // FOVEAL_EMULATOR_ORDER
  int seed;             // FOVEAL_EMULATOR_SEED
  int timeout_seconds;  // FOVEAL_EMULATOR_TIMEOUT
  int stale_byte;       // FOVEAL_EMULATOR_STALE_BYTE
  bool hopper;          // the capability is 9.0, and FOVEAL_KERNELS is not `portable`
};

// Reads the environment each time, so that a test can change it between calls.
Settings read_settings();

}  // namespace foveal::emulator
