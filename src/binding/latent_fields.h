// `Latents` in an operation's table. python/foveal/_latents.py has the same names.
#pragma once

#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "binding/arguments.h"
#include "binding/operation.h"
#include "foveal/latents.h"

namespace foveal::binding {

// A cache whose bytes may come as uint8 or int8, which are then read as e4m3.
struct CacheField {
  Tensor* target;
  bool* is_given = nullptr;  // null if it must be
};

inline void read(std::string_view name, const TVMFFIAny& value, CacheField& field) {
  if (field.is_given != nullptr) {
    *field.is_given = value.type_index != kTVMFFINone;
    if (!*field.is_given) return;
  }
  DLTensor relabelled = dlpack_tensor(name, value);
  DLDataType& type = relabelled.dtype;
  if (type.bits == 8 && (type.code == kDLUInt || type.code == kDLInt)) {
    type.code = kDLFloat8_e4m3fn;
  }
  TVMFFIAny view{};
  view.type_index = kTVMFFIDLTensorPtr;
  view.v_ptr = &relabelled;
  read(name, view, *field.target);
}

inline void latent_arrays(Table& table, Latents& keys) {
  table.field("cache", CacheField{&keys.cache});
  table.field("cache_scale", keys.scale);
  FOVEAL_FIELDS(keys.block_table, keys.seq_lens, keys.tokens, keys.counts);
}

inline void latent_options(Table& table, Latents& keys) {
  table.window(keys.window);
  std::optional<std::int64_t> ratio;
  FOVEAL_FIELDS(ratio);
  keys.ratio = ratio.value_or(1);
}

}  // namespace foveal::binding
