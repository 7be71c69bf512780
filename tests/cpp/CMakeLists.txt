add_library(foveal_cpp_test_support STATIC array.cpp)
target_link_libraries(foveal_cpp_test_support PUBLIC foveal_options GTest::gtest_main)

# Against the shared library, as a user links it.
add_executable(
  foveal_cpp_tests backward_errors_test.cpp delta_backward_test.cpp
                   delta_errors_test.cpp errors_test.cpp overlap_test.cpp
                   paged_errors_test.cpp short_conv_test.cpp smoke_test.cpp threads_test.cpp)
target_link_libraries(foveal_cpp_tests PRIVATE foveal foveal_cpp_test_support Threads::Threads)
gtest_discover_tests(foveal_cpp_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)

# Against a GPU back end that only records what it is given.
add_executable(foveal_dispatch_tests dispatch_test.cpp)
target_link_libraries(foveal_dispatch_tests PRIVATE foveal_api foveal_cpu foveal_cpp_test_support)
gtest_discover_tests(foveal_dispatch_tests DISCOVERY_MODE PRE_TEST)

# Their loops are in the support library, and optimising GoogleTest's macros takes longer than a run.
foreach(program foveal_cpp_tests foveal_dispatch_tests)
  target_compile_options(${program} PRIVATE -O0)
endforeach()

# Unoptimised, every inline function that the SIMD code calls shows up as a symbol.
add_library(foveal_cpu_probe OBJECT ${PROJECT_SOURCE_DIR}/src/cpu/simd/kernels.cpp)
target_link_libraries(foveal_cpu_probe PRIVATE foveal_options)
target_compile_definitions(foveal_cpu_probe PRIVATE FOVEAL_ISA=baseline FOVEAL_LANES=4)
target_compile_options(foveal_cpu_probe PRIVATE -O0)
add_test(NAME cpu_symbols
         COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJECT=$<TARGET_OBJECTS:foveal_cpu_probe> -P
                 ${CMAKE_CURRENT_SOURCE_DIR}/cpu_symbols.cmake)
