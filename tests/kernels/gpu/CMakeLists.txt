add_executable(foveal_primitives_gpu ${FOVEAL_PRIMITIVE_TESTS} cuda_device.cpp)
target_compile_options(foveal_primitives_gpu PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a;--expt-relaxed-constexpr>")
if(CMAKE_VERSION VERSION_LESS 3.25.2) # which does not know how to ask nvcc for C++20
  target_compile_options(foveal_primitives_gpu PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>")
endif()
target_link_libraries(foveal_primitives_gpu PRIVATE
  foveal_gpu foveal_options CUDA::cudart_static GTest::gtest_main)
add_test(NAME primitives.gpu COMMAND foveal_primitives_gpu)
set_tests_properties(primitives.gpu PROPERTIES
  LABELS gpu SKIP_REGULAR_EXPRESSION "\\[  PASSED  \\] 0 tests")
