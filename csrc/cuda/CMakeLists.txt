# A file named here is part of the CUDA library, the emulator, its sanitizer runs and the GPU check.
set(kernels
  attention/attention.cu
  attention/attention_gradient.cu
  common/row_marks.cu
  common/staging.cu
  ragged/ragged.cu
  reductions/argmax_scatter_add.cu
  reductions/row_max.cu
  sddmm/sddmm.cu
  spgemm/spgemm.cu
  spmm/csr_tiled.cu
  spmm/spmm.cu
  tables/bag_sum.cu
  tables/clean_offsets.cu
  tables/update_rows.cu)

set(JSPARSE_CUDA_ARCHITECTURES "" CACHE STRING
    "Cards that get machine code. The default is those of 80;90;100;120 that nvcc knows.")

list(TRANSFORM kernels PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/ OUTPUT_VARIABLE paths)
set(CUDA_KERNELS ${paths} PARENT_SCOPE)

# The handlers include no CUDA header, so the emulator links the very same objects.
add_handlers(cuda_handlers ffi/cuda_binding.h bag_sum marked_products offline_call)
set_target_properties(cuda_handlers PROPERTIES EXCLUDE_FROM_ALL ON)

# nvcc runs as a custom command. enable_language(CUDA) would stop the build if nvcc were unusable,
# and before CMake 3.25.2 it does not know C++20.
set(nvcc_flags -std=c++20 -O3 -ccbin ${CMAKE_CXX_COMPILER} -I${PROJECT_SOURCE_DIR}/csrc
    -Xcompiler=-fPIC,-fvisibility=hidden)
if(JSPARSE_WERROR)
  list(APPEND nvcc_flags --Werror=all-warnings)
endif()
# One PTX for all cards halves the time to compile, and the kernels use nothing newer.
list(APPEND nvcc_flags -arch=compute_80)

include(find_nvcc.cmake)
if(NOT NVCC)
  return()
endif()

# Other cards compile the PTX at first use, which a driver that is older than nvcc refuses to do.
list(TRANSFORM JSPARSE_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE cards)
if(NOT cards)
  execute_process(COMMAND ${NVCC} --list-gpu-code OUTPUT_VARIABLE cards COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "sm_[0-9a-z]+" cards "${cards}")
  list(FILTER cards INCLUDE REGEX "^sm_(80|90|100|120)$")
endif()
list(JOIN cards , cards)
message(STATUS "CUDA machine code for ${cards}")
list(APPEND nvcc_flags -code=${cards},compute_80)

# An object's path mirrors its source's, since two folders may hold files of the same name.
foreach(name IN LISTS kernels ITEMS common/probe.cu)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/${name})
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  cmake_path(GET object PARENT_PATH folder)
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${NVCC} ${nvcc_flags} -MD -MF ${object}.d -c ${source} -o ${object}
    DEPENDS ${source}
    DEPFILE ${object}.d
    COMMENT "Building CUDA object ${name}.o"
    VERBATIM)
  list(APPEND objects ${object})
endforeach()

# With its own, hidden copy of the CUDA runtime, the library loads where there is no driver.
add_back_end(cuda ${objects})
target_link_libraries(jsparse_cuda PRIVATE cuda_handlers ${CUDA_RUNTIME} ${CMAKE_DL_LIBS} pthread rt)
target_link_options(jsparse_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,defs)
