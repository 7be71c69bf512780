# Compiles a few kernels for the oldest and the newest cards. Between them they reach each fallback
# in src/arch/sm80, which a build for sm_90a skips and the emulator replaces.
set(sources backward/sm80/heads_64.cu backward/sm80/single_pass.cu
            delta/chunked/sm80/gdn.cu common/fp8/quantize.cu
            paged/decode/sm80/heads_64.cu paged/topk_prefill/merge.cu indexer/rank.cu forward/sm80/heads_64_fp8.cu)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/kernels/)

add_library(foveal_other_cards OBJECT ${sources})
target_link_libraries(foveal_other_cards PRIVATE foveal_options)
target_compile_options(foveal_other_cards PRIVATE --expt-relaxed-constexpr -Xptxas=-v
                       -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_120,code=sm_120)
get_target_property(launcher foveal_gpu CUDA_COMPILER_LAUNCHER)
set_target_properties(foveal_other_cards PROPERTIES CUDA_COMPILER_LAUNCHER "${launcher}")
