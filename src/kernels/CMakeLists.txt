if(NOT FOVEAL_HAS_CUDA)
  add_library(foveal_gpu STATIC absent.cpp)
  target_link_libraries(foveal_gpu PRIVATE foveal_options)
  return()
endif()

include(sources.cmake)
add_library(foveal_gpu STATIC ${FOVEAL_KERNEL_SOURCES} ../arch/runtime.cpp
                              ../arch/sm90/tensor_map.cpp)
target_link_libraries(foveal_gpu PRIVATE foveal_options CUDA::cudart_static)

set(nvcc_options -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr -Xptxas=-v)
target_compile_options(foveal_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
set_property(
  TARGET foveal_gpu
  PROPERTY CUDA_COMPILER_LAUNCHER ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/ptxas_report.cmake
           -- ${CMAKE_CUDA_COMPILER_LAUNCHER})
