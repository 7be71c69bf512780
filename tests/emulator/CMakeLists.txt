# src/arch on the host, and the real kernels compiled against it. See docs/emulator.md.
option(FOVEAL_EMULATOR_SANITIZE "Run emulated kernels under AddressSanitizer" OFF)

add_library(foveal_emulator STATIC
  async_copy.cpp barrier.cpp cluster.cpp deadlock.cpp fiber.cpp grid.cpp math.cpp memory.cpp
  mma.cpp registers.cpp runtime.cpp scheduler.cpp settings.cpp shared_memory.cpp sync.cpp
  tensor_core.cpp thread.cpp tma.cpp wgmma.cpp)
target_include_directories(foveal_emulator BEFORE PUBLIC include)
target_link_libraries(foveal_emulator PUBLIC foveal_options)
# -O2 in every build type: -O0 is too slow to run, and -O3 too slow to compile.
target_compile_options(foveal_emulator PUBLIC
  -O2 -march=x86-64-v3 -fno-strict-aliasing -Wno-unknown-pragmas -Wno-psabi)
if(FOVEAL_EMULATOR_SANITIZE)
  target_compile_options(foveal_emulator PUBLIC -fsanitize=address -fno-omit-frame-pointer -g1)
  target_link_options(foveal_emulator PUBLIC -fsanitize=address)
endif()

set_source_files_properties(${FOVEAL_KERNEL_SOURCES} PROPERTIES LANGUAGE CXX)
add_library(foveal_gpu_emulated STATIC ${FOVEAL_KERNEL_SOURCES})
target_link_libraries(foveal_gpu_emulated PRIVATE foveal_emulator)

# Never loaded: that it links shows that a build without sm_90a would.
add_library(foveal_without_hopper MODULE ${PROJECT_SOURCE_DIR}/src/kernels/dispatch/no_sm90.cpp
  "$<FILTER:$<TARGET_OBJECTS:foveal_gpu_emulated>,EXCLUDE,/(sm90|instances)/>")
target_link_libraries(foveal_without_hopper PRIVATE foveal_emulator)
target_link_options(foveal_without_hopper PRIVATE LINKER:--no-undefined)
