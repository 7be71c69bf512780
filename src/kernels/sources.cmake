# The GPU back end above src/arch. nvcc builds it for the library, and the host compiler for the
# emulator. FOVEAL_KERNEL_SOURCES is both lists together.
set(_kernels "${CMAKE_CURRENT_LIST_DIR}")

# Compiled for every architecture of the build.
set(FOVEAL_PORTABLE_SOURCES
    "${_kernels}/gpu.cpp"
    "${_kernels}/devices.cpp"
    "${_kernels}/audit/launch.cu"
    "${_kernels}/audit/pending.cpp"
    "${_kernels}/backward/launch.cpp"
    "${_kernels}/backward/portable/heads_128.cu"
    "${_kernels}/backward/portable/heads_256.cu"
    "${_kernels}/backward/portable/heads_64.cu"
    "${_kernels}/backward/portable/launch.cpp"
    "${_kernels}/backward/portable/pair_bits.cu"
    "${_kernels}/backward/portable/streamed_terms.cu"
    "${_kernels}/backward/sums.cu"
    "${_kernels}/backward/round_rows.cu"
    "${_kernels}/backward/row_terms.cu"
    "${_kernels}/backward/video/branches.cu"
    "${_kernels}/backward/video/coarse_problem.cu"
    "${_kernels}/backward/video/gains.cu"
    "${_kernels}/backward/video/launch.cpp"
    "${_kernels}/backward/video/lost_tiles.cu"
    "${_kernels}/backward/video/tile_order.cu"
    "${_kernels}/delta/chunked/compose.cu"
    "${_kernels}/delta/chunked/launch.cpp"
    "${_kernels}/delta/chunked/portable/gdn.cu"
    "${_kernels}/delta/chunked/portable/kda.cu"
    "${_kernels}/delta/recurrent.cu"
    "${_kernels}/dense/plan.cpp"
    "${_kernels}/fp8/quantize.cu"
    "${_kernels}/fp8/quantize_plan.cpp"
    "${_kernels}/mask/block_digest.cpp"
    "${_kernels}/mask/mark_blocks.cu"
    "${_kernels}/mask/reduce_rows.cu"
    "${_kernels}/mask/seen_keys.cu"
    "${_kernels}/mask/summarize.cu"
    "${_kernels}/merge/merge.cu"
    "${_kernels}/paged/append.cu"
    "${_kernels}/paged/decode/cut.cu"
    "${_kernels}/paged/decode/heads_128.cu"
    "${_kernels}/paged/decode/heads_256.cu"
    "${_kernels}/paged/decode/heads_64.cu"
    "${_kernels}/paged/decode/launch.cpp"
    "${_kernels}/paged/decode/merge.cu"
    "${_kernels}/paged/launch.cpp"
    "${_kernels}/paged/listed/invert.cu"
    "${_kernels}/paged/listed/launch.cpp"
    "${_kernels}/paged/listed/merge.cu"
    "${_kernels}/paged/listed/portable/blocks.cu"
    "${_kernels}/paged/select/launch.cpp"
    "${_kernels}/paged/select/portable/score.cu"
    "${_kernels}/paged/select/rank.cu"
    "${_kernels}/paged/select/score_fp32.cu"
    "${_kernels}/paged/unlisted.cpp"
    "${_kernels}/portable/heads_128.cu"
    "${_kernels}/portable/heads_128_fp8.cu"
    "${_kernels}/portable/heads_192.cu"
    "${_kernels}/portable/heads_256.cu"
    "${_kernels}/portable/heads_256_fp8.cu"
    "${_kernels}/portable/heads_64.cu"
    "${_kernels}/portable/heads_64_fp8.cu"
    "${_kernels}/portable/launch.cpp"
    "${_kernels}/portable/lists.cu"
    "${_kernels}/portable/plan.cpp"
    "${_kernels}/portable/widen.cu"
    "${_kernels}/sparse/layout.cpp"
    "${_kernels}/support/alignment.cu"
    "${_kernels}/support/counter.cu"
    "${_kernels}/video/coarse.cu"
    "${_kernels}/video/fine_stage.cpp"
    "${_kernels}/video/pool.cu")

# Compiled for sm_90a alone, and left out of a build without it: see no_hopper.cpp.
set(FOVEAL_HOPPER_SOURCES
    "${_kernels}/backward/hopper/heads_128.cu"
    "${_kernels}/backward/hopper/heads_256.cu"
    "${_kernels}/backward/hopper/heads_64.cu"
    "${_kernels}/backward/hopper/launch.cpp"
    "${_kernels}/backward/hopper/marks.cu"
    "${_kernels}/backward/hopper/query_sums.cu"
    "${_kernels}/delta/chunked/hopper/gdn.cu"
    "${_kernels}/delta/chunked/hopper/kda.cu"
    "${_kernels}/delta/chunked/hopper/launch.cpp"
    "${_kernels}/dense/launch.cpp"
    "${_kernels}/fp8/transpose.cu"
    "${_kernels}/paged/listed/hopper/blocks.cu"
    "${_kernels}/paged/select/hopper/score.cu"
    "${_kernels}/paged/single/kernel.cu"
    "${_kernels}/paged/single/launch.cpp"
    "${_kernels}/paged/united/launch.cpp"
    "${_kernels}/paged/united/plan.cu"
    "${_kernels}/sparse/heads_128.cu"
    "${_kernels}/sparse/heads_128_fp8.cu"
    "${_kernels}/sparse/heads_64.cu"
    "${_kernels}/sparse/heads_64_fp8.cu"
    "${_kernels}/sparse/launch.cpp"
    "${_kernels}/sparse/steps.cu")

# A file for each instance: they compile in parallel, and a first call loads only its own.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${_kernels}/dense/instances.h")
file(STRINGS "${_kernels}/dense/instances.h" _configs REGEX "^ *Config{")
list(LENGTH _configs _count)
math(EXPR _last "${_count} - 1")
foreach(FOVEAL_CONFIG_IDX RANGE ${_last})
  set(_instance "${PROJECT_BINARY_DIR}/instances/dense_${FOVEAL_CONFIG_IDX}.cu")
  configure_file("${_kernels}/dense/instance.cu.in" "${_instance}" @ONLY)
  list(APPEND FOVEAL_HOPPER_SOURCES "${_instance}")
endforeach()

set(FOVEAL_KERNEL_SOURCES ${FOVEAL_PORTABLE_SOURCES} ${FOVEAL_HOPPER_SOURCES})
