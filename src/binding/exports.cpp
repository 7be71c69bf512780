// The exports that run no operation.
#include "binding/exports.h"

#include <tvm/ffi/c_api.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <optional>
#include <string>

#include "binding/arguments.h"
#include "binding/operation.h"
#include "foveal/info.h"
#include "foveal/pending_errors.h"

namespace foveal::binding {
namespace {

// A line for each operation: its name, and then those of its fields.
void operations(Arguments& /*arguments*/, TVMFFIAny& result) {
  std::string text;
  for (const auto& [name, operation] : all_operations()) {
    text += name;
    for (const Field& field : operation.fields) text.append(" ").append(field.name);
    text += '\n';
  }
  set_string(result, text);
}

// One "field=value" line for each value.
void info(Arguments& /*arguments*/, TVMFFIAny& result) {
  const Info facts = foveal::info();
  std::string text = "version=" + facts.version;
  text += facts.cuda ? "\ncuda=1" : "\ncuda=0";
  text += "\ncpu_instruction_set=" + facts.cpu_instruction_set;
  text += "\ncpu_threads=" + std::to_string(facts.cpu_threads);
  for (const auto& kernel : facts.kernels) text += "\nkernels=" + kernel;
  for (const auto& device : facts.devices) text += "\ndevices=" + device;
  set_string(result, text);
}

void set_cpu_threads(Arguments& arguments, TVMFFIAny& /*result*/) {
  const auto count = arguments.take<std::int64_t>("count");
  foveal::set_cpu_threads(static_cast<int>(std::clamp<std::int64_t>(count, INT_MIN, INT_MAX)));
}

// For the CPU, a GPU with an index, or else every GPU.
void raise_pending_errors(Arguments& arguments, TVMFFIAny& /*result*/) {
  if (!arguments.take<bool>("cuda")) return foveal::raise_pending_errors(Device{});
  const auto index = arguments.take<std::optional<std::int64_t>>("device");
  if (!index) return foveal::raise_pending_errors();
  foveal::raise_pending_errors(Device{
      DeviceKind::cuda, static_cast<int>(std::clamp<std::int64_t>(*index, INT_MIN, INT_MAX))});
}

// NumPy cannot export ml_dtypes' types, so Python exports the bits as unsigned integers, and has
// them relabelled with DLPack's code for the type.
void relabel(Arguments& arguments, TVMFFIAny& /*result*/) {
  DLDataType& type = dlpack_tensor("bits", arguments.next()).dtype;
  type.code = static_cast<std::uint8_t>(arguments.take<std::int64_t>("code"));
}

}  // namespace

FOVEAL_EXPORT(operations)
FOVEAL_EXPORT(info)
FOVEAL_EXPORT(set_cpu_threads)
FOVEAL_EXPORT(raise_pending_errors)
FOVEAL_EXPORT(relabel)

}  // namespace foveal::binding
