#include "settings.h"

#include <charconv>
#include <cstdlib>
#include <string_view>
#include <system_error>

#include "failure.h"
#include "shared_memory.h"

namespace foveal::emulator {
namespace {

std::string_view variable(const char* name) {
  const char* const text = std::getenv(name);
  return text == nullptr ? "" : text;
}

int number(const char* name, int least, int otherwise) {
  const std::string_view text = variable(name);
  if (text.empty()) return otherwise;
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || end != text.end() || value < least) {
    fail(name, " is '", text, "'; it must be a whole number from ", least, " to 2^31 - 1");
  }
  return value;
}

Order order(const char* name) {
  const std::string_view text = variable(name);
  if (text.empty() || text == "late") return Order::late;
  if (text == "early") return Order::early;
  if (text == "random") return Order::random;
  fail(name, " is '", text, "'; it must be early, late or random");
}

}  // namespace

Settings read_settings() {
  const int capability = number("FOVEAL_EMULATOR_CAPABILITY", 1, 90);
  return {.num_sms = number("FOVEAL_EMULATOR_SMS", 1, 4),
          .capability = capability,
          .order = order("FOVEAL_EMULATOR_ORDER"),
          .seed = number("FOVEAL_EMULATOR_SEED", 0, 0),
          .timeout_seconds = number("FOVEAL_EMULATOR_TIMEOUT", 1, 300),
          .stale_byte = number("FOVEAL_EMULATOR_STALE_BYTE", 0, kPoisonByte),
          .hopper = capability == 90 && variable("FOVEAL_KERNELS") != "portable"};
}

}  // namespace foveal::emulator
