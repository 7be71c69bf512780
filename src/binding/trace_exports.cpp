// The exports for the launch trace. Their results are lines of fields, with tabs between.
#include <tvm/ffi/c_api.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "binding/arguments.h"
#include "binding/exports.h"
#include "foveal/trace.h"

namespace foveal::binding {
namespace {

void start_trace(Arguments& /*arguments*/, TVMFFIAny& result) {
  set_string(result, std::to_string(foveal::start_trace()));
}

void stop_trace(Arguments& arguments, TVMFFIAny& result) {
  std::string text;
  for (const Launch& each :
       foveal::stop_trace(static_cast<std::size_t>(arguments.take<std::int64_t>("mark")))) {
    text += each.route + '\t' + each.kernel + '\t' + each.plan;
    for (const int number : {each.blocks, each.threads, each.shared_bytes})
      text += '\t' + std::to_string(number);
    text += '\n';
  }
  set_string(result, text);
}

void compiled_kernels(Arguments& /*arguments*/, TVMFFIAny& result) {
  std::string text;
  for (const std::string& name : foveal::compiled_kernels()) text += name + '\n';
  set_string(result, text);
}

}  // namespace

FOVEAL_EXPORT(start_trace)
FOVEAL_EXPORT(stop_trace)
FOVEAL_EXPORT(compiled_kernels)

}  // namespace foveal::binding
