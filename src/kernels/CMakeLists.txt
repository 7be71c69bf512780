if(NOT FOVEAL_HAS_CUDA)
  add_library(foveal_gpu STATIC dispatch/absent.cpp)
  target_link_libraries(foveal_gpu PRIVATE foveal_options)
  return()
endif()

include(sources.cmake)
add_library(foveal_gpu STATIC ${FOVEAL_PORTABLE_SOURCES} ../arch/architectures.cpp
                              ../arch/runtime.cpp ../arch/sm90/tensor_map.cpp)
if("90a" IN_LIST FOVEAL_COMPILED_ARCHITECTURES)
  target_sources(foveal_gpu PRIVATE ${FOVEAL_HOPPER_SOURCES})
else()
  target_sources(foveal_gpu PRIVATE dispatch/no_sm90.cpp)
endif()
target_link_libraries(foveal_gpu PRIVATE foveal_options CUDA::cudart_static)

list(JOIN FOVEAL_COMPILED_ARCHITECTURES "," architectures)
set_property(SOURCE ../arch/architectures.cpp
             PROPERTY COMPILE_DEFINITIONS FOVEAL_ARCHITECTURES="${architectures}")

set(nvcc_options --expt-relaxed-constexpr -Xptxas=-v)
if(architectures MATCHES ",")
  list(APPEND nvcc_options -Xfatbin=-compress-all --compress-mode=size)
endif()

function(foveal_compile_for gencode)
  set(sources ${ARGN})
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  set_property(SOURCE ${sources} PROPERTY COMPILE_OPTIONS ${gencode} ${nvcc_options})
endfunction()
foveal_compile_for("${FOVEAL_PORTABLE_GENCODE}" ${FOVEAL_PORTABLE_SOURCES})
foveal_compile_for(-gencode=arch=compute_90a,code=sm_90a ${FOVEAL_HOPPER_SOURCES})

set_property(
  TARGET foveal_gpu
  PROPERTY CUDA_COMPILER_LAUNCHER ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/ptxas_report.cmake
           -- ${CMAKE_CUDA_COMPILER_LAUNCHER})
