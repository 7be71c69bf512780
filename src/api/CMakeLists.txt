add_library(foveal_api OBJECT
  append_kv.cpp
  argument.cpp
  attention.cpp
  attention_call.cpp
  attention_inputs.cpp
  backward.cpp
  block_mask.cpp
  delta_backward.cpp
  delta_indices.cpp
  delta_inputs.cpp
  delta_rule.cpp
  dispatch.cpp
  extend_cache.cpp
  index_values.cpp
  info.cpp
  latent.cpp
  latent_inputs.cpp
  merge.cpp
  outputs.cpp
  overlap.cpp
  paged_attention.cpp
  paged_indices.cpp
  paged_inputs.cpp
  pending_errors.cpp
  quantize.cpp
  select_blocks.cpp
  select_tokens.cpp
  short_conv.cpp
  tensor.cpp
  trace.cpp
  video.cpp
  video_call.cpp)
target_link_libraries(foveal_api PUBLIC foveal_options)

if(NOT FOVEAL_VERSION)
  set(FOVEAL_VERSION "${PROJECT_VERSION}")
endif()
set_source_files_properties(info.cpp PROPERTIES COMPILE_DEFINITIONS
  "FOVEAL_VERSION=\"${FOVEAL_VERSION}\"")
