cmake_minimum_required(VERSION 3.24)
project(jsparse LANGUAGES CXX)

option(JSPARSE_WERROR "Treat compiler warnings as errors" OFF)
option(JSPARSE_EMULATOR "Build the CUDA emulator and its checks instead of the CPU libraries" OFF)
option(JSPARSE_SIMULATE_AVX512 "For tests: build the avx512 library from AVX2 instructions" OFF)
set(JSPARSE_CUDA AUTO CACHE STRING "Build the CUDA library: ON, OFF, or AUTO if nvcc is found")
set(JSPARSE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(JSPARSE_SIMULATE_AVX512 AND SKBUILD)
  message(FATAL_ERROR "JSPARSE_SIMULATE_AVX512 builds slow kernels that must not be installed. "
    "Build them with cmake, and point JSPARSE_LIBRARY_DIR at them.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import jaxlib.version as v, pathlib; print(v.__version__, pathlib.Path(v.__file__).parent, sep=';')"
  OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT jaxlib JAXLIB_VERSION JAXLIB_DIR)

add_library(common INTERFACE)
target_include_directories(common INTERFACE csrc)
target_compile_options(common INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra $<$<BOOL:${JSPARSE_WERROR}>:-Werror>>)
if(JSPARSE_SANITIZE)
  # The checks left out triple the time to compile the kernels, whose every access is still checked.
  set(sanitize -fsanitize=${JSPARSE_SANITIZE} -fno-sanitize-recover=all -O1 -g1
      -fno-sanitize-address-use-after-scope
      -fno-sanitize=alignment,null,object-size,pointer-overflow,vptr)
  target_compile_options(common INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitize}>")
  target_link_options(common INTERFACE -fsanitize=${JSPARSE_SANITIZE})
endif()

# The XLA handlers, compiled against one back end's `binding` header. Further arguments are
# handlers that only this back end has.
function(add_handlers target binding)
  set(sources argmax_scatter_add attention clean_offsets products ragged row_max sddmm spgemm
      spmm update_rows version ${ARGN})
  list(TRANSFORM sources REPLACE "(.+)" "${PROJECT_SOURCE_DIR}/csrc/ffi/\\1.cc")
  add_library(${target} OBJECT ${sources})
  # Compiled as one file, since XLA's header takes longer than any handler.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP handlers)
  target_link_libraries(${target} PUBLIC common)
  target_include_directories(${target} SYSTEM PRIVATE ${JAXLIB_DIR}/include)
  target_compile_definitions(${target} PRIVATE
    JSPARSE_DEVICE_BINDING="${binding}" JSPARSE_JAXLIB_VERSION="${JAXLIB_VERSION}")
endfunction()

# A library that jsparse/_native loads as libjsparse_<name>.so.
function(add_back_end name)
  add_library(jsparse_${name} MODULE ${ARGN})
  set_target_properties(jsparse_${name} PROPERTIES SUFFIX .so)
  target_link_libraries(jsparse_${name} PRIVATE common)
  install(TARGETS jsparse_${name} LIBRARY DESTINATION jsparse/_native)
endfunction()

add_subdirectory(csrc/cuda)
if(JSPARSE_EMULATOR)
  add_subdirectory(tests/emulator)
else()
  add_subdirectory(csrc/cpu)
endif()
