# find_package(hostcall) gives the target hostcall::hostcall, which adds <hostcall.cuh> to the include
# path. Nothing is linked.
#
# One copy of this file is in the Python package. Another is under the environment's share/, where
# CMake finds it while the environment's bin/ is on PATH.
get_filename_component(hostcall_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
if(NOT EXISTS "${hostcall_INCLUDE_DIR}/hostcall.cuh")
  find_program(hostcall_EXECUTABLE hostcall HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../bin")
  execute_process(COMMAND "${hostcall_EXECUTABLE}" include
                  OUTPUT_VARIABLE hostcall_INCLUDE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

if(NOT EXISTS "${hostcall_INCLUDE_DIR}/hostcall.cuh")
  set(hostcall_FOUND FALSE)
  set(hostcall_NOT_FOUND_MESSAGE "`hostcall include` does not name a folder with hostcall.cuh")
elseif(NOT TARGET hostcall::hostcall)
  add_library(hostcall::hostcall INTERFACE IMPORTED)
  target_include_directories(hostcall::hostcall INTERFACE "${hostcall_INCLUDE_DIR}")
  if(CMAKE_CUDA_COMPILER_LOADED)
    target_compile_features(hostcall::hostcall INTERFACE cuda_std_17)
  endif()
endif()
