# Fails if the SIMD code defines a function that the linker could share between instruction sets.
execute_process(COMMAND ${NM} --defined-only ${OBJECT} OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " W [^\n]+" weak_functions "${symbols}")
if(NOT weak_functions)
  message(FATAL_ERROR "${OBJECT} has no inline function, so it was optimised and shows nothing")
endif()
list(FILTER weak_functions EXCLUDE REGEX "6foveal3cpu8baseline|__clang_call_terminate")
if(weak_functions)
  message(FATAL_ERROR "src/cpu/simd calls inline code outside its namespace: ${weak_functions}")
endif()
