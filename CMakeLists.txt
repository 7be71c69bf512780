cmake_minimum_required(VERSION 3.25.2)

file(STRINGS python/foveal/_version.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(foveal VERSION ${version} LANGUAGES CXX)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

include(cmake/find_nvcc.cmake)
option(FOVEAL_CUDA "Build the GPU back end (default: if a recent nvcc is found)" ${nvcc_is_usable})
option(FOVEAL_PYTHON "Build the library that the Python package loads" ${PROJECT_IS_TOP_LEVEL})
option(FOVEAL_BUILD_TESTS "Build the emulator and the C++ tests" OFF)
option(FOVEAL_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_program(FOVEAL_CCACHE ccache)
if(FOVEAL_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  # With paths relative to the sources, every copy of them shares its objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${FOVEAL_CCACHE})
  # ccache takes -gencode for a debug option, and would then hash the build folder's path.
  set(CMAKE_CUDA_COMPILER_LAUNCHER env CCACHE_NOHASHDIR=1 ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

find_package(Threads REQUIRED)

set(FOVEAL_HAS_CUDA ${FOVEAL_CUDA})
if(FOVEAL_HAS_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF) # src/kernels names each target's own
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  include(cmake/architectures.cmake)
  message(STATUS "foveal: building the CPU and GPU back ends "
                 "(CUDA ${CUDAToolkit_VERSION}, for ${FOVEAL_COMPILED_ARCHITECTURES})")
else()
  message(NOTICE "foveal: building the CPU back end alone, since ${why_no_cuda}")
endif()

add_library(foveal_options INTERFACE)
target_compile_features(foveal_options INTERFACE cxx_std_20)
target_include_directories(foveal_options INTERFACE ${PROJECT_SOURCE_DIR}/include
                                                    ${PROJECT_SOURCE_DIR}/src)
target_compile_options(
  foveal_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${FOVEAL_WERROR}>:-Werror>>")

add_subdirectory(src/cpu)
add_subdirectory(src/api)
add_subdirectory(src/kernels)

# Links the API, the CPU back end and the given GPU back end into a shared library. Its CUDA runtime
# is static and private, so it loads without a driver and beside any other copy of the runtime.
function(foveal_link_back_ends target gpu_back_end)
  target_link_libraries(${target} PRIVATE foveal_options foveal_api foveal_cpu ${gpu_back_end}
                                          Threads::Threads)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,libcudart_static.a)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

add_library(foveal SHARED)
add_library(foveal::foveal ALIAS foveal)
foveal_link_back_ends(foveal foveal_gpu)
target_compile_features(foveal PUBLIC cxx_std_20)
target_include_directories(foveal PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                         $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

if(NOT SKBUILD)
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/foveal)
  write_basic_package_version_file(foveal-config-version.cmake COMPATIBILITY SameMinorVersion)
  install(TARGETS foveal EXPORT foveal)
  install(DIRECTORY include/foveal TYPE INCLUDE)
  install(EXPORT foveal NAMESPACE foveal:: FILE foveal-config.cmake DESTINATION ${package_dir})
  install(FILES ${PROJECT_BINARY_DIR}/foveal-config-version.cmake DESTINATION ${package_dir})
endif()

if(FOVEAL_BUILD_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  include(GoogleTest)
  include(src/kernels/sources.cmake)
  add_subdirectory(tests/emulator)
  add_subdirectory(tests/kernels)
  add_subdirectory(tests/cpp)
  if(FOVEAL_HAS_CUDA)
    add_subdirectory(tests/other_cards)
  endif()
  # For clang-tidy's list of files. tests/install builds it as a user does.
  add_executable(foveal_example EXCLUDE_FROM_ALL examples/cpp/split_keys.cpp)
  target_link_libraries(foveal_example PRIVATE foveal foveal_options)
endif()

if(FOVEAL_PYTHON)
  add_subdirectory(src/binding)
endif()
