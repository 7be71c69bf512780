# The GPU back end above src/arch. nvcc builds it for the library, and the host compiler for the
# emulator. A source under an sm90 folder is Hopper's: it is compiled for sm_90a alone, and left out
# of a build without that. The portable ones are compiled for every architecture of the build.
set(_kernels "${CMAKE_CURRENT_LIST_DIR}")
file(GLOB_RECURSE _sources CONFIGURE_DEPENDS RELATIVE "${_kernels}" "${_kernels}/*.cpp" "${_kernels}/*.cu")
list(REMOVE_ITEM _sources dispatch/absent.cpp dispatch/no_sm90.cpp)

set(FOVEAL_PORTABLE_SOURCES ${_sources})
set(FOVEAL_HOPPER_SOURCES ${_sources})
list(FILTER FOVEAL_PORTABLE_SOURCES EXCLUDE REGEX "/sm90/")
list(FILTER FOVEAL_HOPPER_SOURCES INCLUDE REGEX "/sm90/")
list(TRANSFORM FOVEAL_PORTABLE_SOURCES PREPEND "${_kernels}/")
list(TRANSFORM FOVEAL_HOPPER_SOURCES PREPEND "${_kernels}/")

# A file for each instance: they compile in parallel, and a first call loads only its own.
foreach(_kernel dense medium)
  set(_folder "${_kernels}/forward/sm90/${_kernel}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${_folder}/instances.h")
  file(STRINGS "${_folder}/instances.h" _configs REGEX "^ *Config{")
  list(LENGTH _configs _count)
  math(EXPR _last "${_count} - 1")
  foreach(FOVEAL_CONFIG_IDX RANGE ${_last})
    set(_instance "${PROJECT_BINARY_DIR}/instances/${_kernel}_${FOVEAL_CONFIG_IDX}.cu")
    configure_file("${_folder}/instance.cu.in" "${_instance}" @ONLY)
    list(APPEND FOVEAL_HOPPER_SOURCES "${_instance}")
  endforeach()
endforeach()

set(FOVEAL_KERNEL_SOURCES ${FOVEAL_PORTABLE_SOURCES} ${FOVEAL_HOPPER_SOURCES})
