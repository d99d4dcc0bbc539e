# One library per instruction set. In a single library, the linker could keep the AVX-512 copy of
# an inline function for every caller.
add_handlers(cpu_handlers ffi/cpu_binding.h complex_spmm counting_sort planned_products
  spgemm_structure unique_ids)
# These use no SIMD, so they are compiled once for all the libraries.
target_sources(cpu_handlers PRIVATE
  common/detect.cc
  common/device.cc
  plans/bitmask.cc
  plans/plans.cc
  plans/runs.cc
  plans/tiling.cc
  sorting/counting_sort.cc
  sorting/unique_ids.cc
  spgemm/structure.cc
  spmm/complex_spmm.cc
  tables/clean_offsets.cc)

# These are compiled for each instruction set.
set(kernels
  spmm/indexed.cc
  spmm/spmm.cc
  sddmm/indexed.cc
  sddmm/sddmm.cc
  attention/attention.cc
  attention/attention_gradient.cc
  ragged/ragged.cc
  reductions/argmax_scatter_add.cc
  reductions/row_max.cc
  spgemm/spgemm.cc
  tables/update_rows.cc
  common/panel.cc
  common/scratch.cc)

function(add_cpu_back_end isa)
  add_back_end(${isa} ${kernels})
  target_link_libraries(jsparse_${isa} PRIVATE cpu_handlers)
  target_compile_options(jsparse_${isa} PRIVATE -ffp-contract=off -fno-math-errno -Wno-psabi ${ARGN})
  # A library may load only where it can run; keep its symbols away from its siblings'.
  if(NOT APPLE)
    target_link_options(jsparse_${isa} PRIVATE LINKER:-Bsymbolic)
  endif()
endfunction()

add_cpu_back_end(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  add_cpu_back_end(avx2 ${avx2})
  if(JSPARSE_SIMULATE_AVX512)
    add_cpu_back_end(avx512 ${avx2} -DJSPARSE_SIMULATE_AVX512)
    set_property(SOURCE common/detect.cc PROPERTY COMPILE_DEFINITIONS JSPARSE_SIMULATE_AVX512)
  else()
    add_cpu_back_end(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  endif()
endif()
