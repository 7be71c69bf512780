# A compiler launcher: cmake -P ptxas_report.cmake -- <nvcc command with -Xptxas -v>
#
# ptxas exits 0 after it serialises wgmma, ignores setmaxnreg or spills registers, each of which can
# halve a kernel's speed. This turns them into build errors, and hides the rest of its report.

# Enough for the producer warps, which have few registers and time to spare.
set(spill_allowance_bytes 256)

set(command "")
set(in_command FALSE)
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE ${last})
  if(in_command)
    list(APPEND command "${CMAKE_ARGV${index}}")
  elseif(CMAKE_ARGV${index} STREQUAL "--")
    set(in_command TRUE)
  endif()
endforeach()

execute_process(COMMAND ${command} RESULT_VARIABLE status ERROR_VARIABLE report)
if(NOT status EQUAL 0)
  message(NOTICE "${report}")
  message(FATAL_ERROR "the compiler failed")
endif()

if(report MATCHES "[^\n]*\\(C75[0-9][0-9]\\)[^\n]*")
  message(FATAL_ERROR "ptxas slowed a kernel down:\n${CMAKE_MATCH_0}")
endif()

# Some kernels ask for all that a small card has, which leaves no room for any other.
if(report MATCHES " [1-9][0-9]* bytes smem")
  message(FATAL_ERROR "a kernel has static shared memory; it must use arch::shared_storage")
endif()

# Only sm_90a is tuned. A spill on another card must not keep its owner from building.
string(REGEX MATCHALL "for 'sm_[0-9a]+'|properties for [^\n]*\n *[0-9]+ bytes stack frame" frames
             "${report}")
foreach(frame IN LISTS frames)
  if(frame MATCHES "^for '(.*)'")
    set(architecture ${CMAKE_MATCH_1})
    continue()
  endif()
  set(severity NOTICE)
  if(architecture STREQUAL "sm_90a")
    set(severity FATAL_ERROR)
  endif()
  string(REGEX MATCH "properties for ([^\n]*)\n *([0-9]+)" unused "${frame}")
  if(CMAKE_MATCH_2 GREATER spill_allowance_bytes)
    message(${severity} "${CMAKE_MATCH_1} keeps ${CMAKE_MATCH_2} bytes in local memory on "
                        "${architecture}; ${spill_allowance_bytes} are allowed")
  endif()
endforeach()

string(REGEX REPLACE "(ptxas info| *[0-9]+ bytes stack frame)[^\n]*\n" "" warnings "${report}")
if(warnings)
  message(NOTICE "${warnings}")
endif()
