# Prefer the checkout's virtual environment to whichever Python is on the path.
if(NOT DEFINED Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no apache-tvm-ffi. Install it, "
                      "or pass -DFOVEAL_PYTHON=OFF to build the C++ library alone.")
endif()
find_package(tvm_ffi CONFIG REQUIRED)

add_library(foveal_binding OBJECT arguments.cpp caller_context.cpp direct.cpp errors.cpp exports.cpp
                                  latent_operations.cpp operations.cpp torch_tensors.cpp
                                  trace_exports.cpp xla_handler.cpp)
target_link_libraries(foveal_binding PUBLIC foveal_options tvm_ffi::shared PRIVATE Python::Module)

# One self-contained file, so that FOVEAL_LIBRARY can name a copy of it anywhere.
function(foveal_add_binding target gpu_back_end)
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  add_library(${target} MODULE)
  target_link_libraries(${target} PRIVATE foveal_binding)
  foveal_link_back_ends(${target} ${gpu_back_end})
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports})
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${exports})
endfunction()

foveal_add_binding(foveal_ffi foveal_gpu)
if(SKBUILD)
  install(TARGETS foveal_ffi DESTINATION foveal)
endif()

if(FOVEAL_BUILD_TESTS)
  foveal_add_binding(foveal_ffi_emulated foveal_gpu_emulated)
endif()
