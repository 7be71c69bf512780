# Tests of src/arch, and of kernels whose results are exact. The same sources, with the same expected
# values, run on the emulator and a GPU.
set(FOVEAL_PRIMITIVE_TESTS
  barrier_test.cu fp8_test.cu math_test.cu memory_test.cu mma_test.cu pipeline_test.cu
  quantize_test.cu score_scale_test.cu select_test.cu thread_test.cu tma_test.cu
  cluster_test.cu topk_prefill_test.cu transpose_test.cu variants_test.cu wgmma_test.cu)
list(TRANSFORM FOVEAL_PRIMITIVE_TESTS PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")

set_source_files_properties(${FOVEAL_PRIMITIVE_TESTS} PROPERTIES LANGUAGE CXX)
add_executable(foveal_primitives_emulated ${FOVEAL_PRIMITIVE_TESTS} emulated_device.cpp
  routes_test.cpp)
target_link_libraries(foveal_primitives_emulated PRIVATE
  foveal_gpu_emulated foveal_emulator GTest::gtest_main)
foreach(order early late random)
  add_test(NAME primitives.emulated.${order} COMMAND foveal_primitives_emulated)
  set_tests_properties(primitives.emulated.${order} PROPERTIES
    ENVIRONMENT FOVEAL_EMULATOR_ORDER=${order})
endforeach()

# What only the emulator can show: that broken kernels fail, and that its settings work.
set_source_files_properties(emulator_test.cu faults_test.cu PROPERTIES LANGUAGE CXX)
add_executable(foveal_emulator_tests emulator_test.cu faults_test.cu emulated_device.cpp)
target_link_libraries(foveal_emulator_tests PRIVATE foveal_emulator GTest::gtest_main)
add_test(NAME emulator COMMAND foveal_emulator_tests)

# A source's language is set per folder, so the GPU's build has its own. It tests Hopper's primitives.
if("90a" IN_LIST FOVEAL_COMPILED_ARCHITECTURES)
  add_subdirectory(gpu)
endif()
