# The GPU back end above src/arch. nvcc builds it for the library, and the host compiler for the
# emulator. FOVEAL_KERNEL_SOURCES is both lists together.
set(_kernels "${CMAKE_CURRENT_LIST_DIR}")

# Compiled for every architecture of the build.
set(FOVEAL_PORTABLE_SOURCES
    "${_kernels}/dispatch/gpu.cpp"
    "${_kernels}/dispatch/devices.cpp"
    "${_kernels}/common/audit/launch.cu"
    "${_kernels}/common/audit/pending.cpp"
    "${_kernels}/backward/launch.cpp"
    "${_kernels}/backward/sm80/heads_128.cu"
    "${_kernels}/backward/sm80/heads_256.cu"
    "${_kernels}/backward/sm80/heads_64.cu"
    "${_kernels}/backward/sm80/launch.cpp"
    "${_kernels}/masks/pair_bits.cu"
    "${_kernels}/backward/sm80/streamed_terms.cu"
    "${_kernels}/common/sums.cu"
    "${_kernels}/common/round_rows.cu"
    "${_kernels}/backward/row_terms.cu"
    "${_kernels}/video/backward/branches.cu"
    "${_kernels}/video/backward/coarse_problem.cu"
    "${_kernels}/video/backward/gains.cu"
    "${_kernels}/video/backward/launch.cpp"
    "${_kernels}/video/backward/lost_tiles.cu"
    "${_kernels}/video/backward/tile_order.cu"
    "${_kernels}/delta/chunked/compose.cu"
    "${_kernels}/delta/chunked/launch.cpp"
    "${_kernels}/delta/chunked/sm80/gdn.cu"
    "${_kernels}/delta/chunked/sm80/kda.cu"
    "${_kernels}/delta/recurrent/kernel.cu"
    "${_kernels}/forward/sm90/dense/plan.cpp"
    "${_kernels}/common/fp8/quantize.cu"
    "${_kernels}/common/fp8/quantize_plan.cpp"
    "${_kernels}/masks/block_digest.cpp"
    "${_kernels}/masks/mark_blocks.cu"
    "${_kernels}/masks/reduce_rows.cu"
    "${_kernels}/masks/seen_keys.cu"
    "${_kernels}/masks/summarize.cu"
    "${_kernels}/common/merge.cu"
    "${_kernels}/paged/append.cu"
    "${_kernels}/paged/decode/sm80/split_kv.cu"
    "${_kernels}/paged/decode/sm80/heads_128.cu"
    "${_kernels}/paged/decode/sm80/heads_256.cu"
    "${_kernels}/paged/decode/sm80/heads_64.cu"
    "${_kernels}/paged/decode/sm80/launch.cpp"
    "${_kernels}/paged/decode/sm80/merge.cu"
    "${_kernels}/paged/launch.cpp"
    "${_kernels}/paged/topk_prefill/invert.cu"
    "${_kernels}/paged/topk_prefill/launch.cpp"
    "${_kernels}/paged/topk_prefill/merge.cu"
    "${_kernels}/paged/topk_prefill/sm80/blocks.cu"
    "${_kernels}/indexer/launch.cpp"
    "${_kernels}/indexer/sm80/score.cu"
    "${_kernels}/indexer/rank.cu"
    "${_kernels}/indexer/score_fp32.cu"
    "${_kernels}/paged/prefill.cpp"
    "${_kernels}/forward/sm80/heads_128.cu"
    "${_kernels}/forward/sm80/heads_128_fp8.cu"
    "${_kernels}/forward/sm80/heads_192.cu"
    "${_kernels}/forward/sm80/heads_256.cu"
    "${_kernels}/forward/sm80/heads_256_fp8.cu"
    "${_kernels}/forward/sm80/heads_64.cu"
    "${_kernels}/forward/sm80/heads_64_fp8.cu"
    "${_kernels}/forward/sm80/launch.cpp"
    "${_kernels}/masks/piece_lists.cu"
    "${_kernels}/forward/sm80/plan.cpp"
    "${_kernels}/forward/sm80/dequantize.cu"
    "${_kernels}/forward/sm90/block_sparse/layout.cpp"
    "${_kernels}/common/alignment.cu"
    "${_kernels}/common/counter.cu"
    "${_kernels}/video/coarse.cu"
    "${_kernels}/video/fine_stage.cpp"
    "${_kernels}/video/pool.cu")

# Compiled for sm_90a alone, and left out of a build without it: see no_sm90.cpp.
set(FOVEAL_HOPPER_SOURCES
    "${_kernels}/backward/sm90/heads_128.cu"
    "${_kernels}/backward/sm90/heads_256.cu"
    "${_kernels}/backward/sm90/heads_64.cu"
    "${_kernels}/backward/sm90/launch.cpp"
    "${_kernels}/backward/sm90/marks.cu"
    "${_kernels}/backward/sm90/query_sums.cu"
    "${_kernels}/delta/chunked/sm90/gdn.cu"
    "${_kernels}/delta/chunked/sm90/kda.cu"
    "${_kernels}/delta/chunked/sm90/launch.cpp"
    "${_kernels}/forward/sm90/dense/launch.cpp"
    "${_kernels}/common/fp8/sm90/transpose.cu"
    "${_kernels}/paged/topk_prefill/sm90/blocks.cu"
    "${_kernels}/indexer/sm90/score.cu"
    "${_kernels}/paged/decode/sm90/kernel.cu"
    "${_kernels}/paged/decode/sm90/launch.cpp"
    "${_kernels}/paged/topk_prefill/sm90/unions/launch.cpp"
    "${_kernels}/paged/topk_prefill/sm90/unions/plan.cu"
    "${_kernels}/forward/sm90/block_sparse/heads_128.cu"
    "${_kernels}/forward/sm90/block_sparse/heads_128_fp8.cu"
    "${_kernels}/forward/sm90/block_sparse/heads_64.cu"
    "${_kernels}/forward/sm90/block_sparse/heads_64_fp8.cu"
    "${_kernels}/forward/sm90/block_sparse/launch.cpp"
    "${_kernels}/forward/sm90/block_sparse/steps.cu")

# A file for each instance: they compile in parallel, and a first call loads only its own.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${_kernels}/forward/sm90/dense/instances.h")
file(STRINGS "${_kernels}/forward/sm90/dense/instances.h" _configs REGEX "^ *Config{")
list(LENGTH _configs _count)
math(EXPR _last "${_count} - 1")
foreach(FOVEAL_CONFIG_IDX RANGE ${_last})
  set(_instance "${PROJECT_BINARY_DIR}/instances/dense_${FOVEAL_CONFIG_IDX}.cu")
  configure_file("${_kernels}/forward/sm90/dense/instance.cu.in" "${_instance}" @ONLY)
  list(APPEND FOVEAL_HOPPER_SOURCES "${_instance}")
endforeach()

set(FOVEAL_KERNEL_SOURCES ${FOVEAL_PORTABLE_SOURCES} ${FOVEAL_HOPPER_SOURCES})
