find_package(Threads REQUIRED)

add_library(
  foveal_cpu STATIC any_head_size.cpp append_kv.cpp attention.cpp attention_backward.cpp
                    block_attention.cpp block_keys.cpp block_tasks.cpp delta_backward.cpp
                    delta_rule.cpp delta_tasks.cpp extend_cache.cpp instruction_set.cpp
                    key_gradients.cpp mask_gradient.cpp merge.cpp paged_attention.cpp quantize.cpp
                    select_blocks.cpp short_conv.cpp thread_pool.cpp video.cpp video_backward.cpp
                    video_parts.cpp)
target_sources(foveal_cpu PRIVATE append_latent.cpp latent_attention.cpp select_tokens.cpp)
target_link_libraries(foveal_cpu PUBLIC foveal_options PRIVATE Threads::Threads)

# Compiles simd/ once more, into the namespace foveal::cpu::<name>. Further arguments are flags.
function(foveal_add_instruction_set name lanes)
  set(target foveal_cpu_${name})
  add_library(${target} OBJECT simd/kernels.cpp simd/latent_rows.cpp)
  target_link_libraries(${target} PRIVATE foveal_options)
  target_compile_definitions(${target} PRIVATE FOVEAL_ISA=${name} FOVEAL_LANES=${lanes})
  target_compile_options(${target} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(foveal_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

foveal_add_instruction_set(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  foveal_add_instruction_set(avx2 8 -mavx2 -mfma -mf16c)
  foveal_add_instruction_set(avx512 16 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
