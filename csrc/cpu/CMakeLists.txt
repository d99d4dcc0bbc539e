# One library per instruction set. In a single library, the linker could keep the AVX-512 copy of
# an inline function for every caller.
add_handlers(cpu_handlers ffi/cpu_binding.h distinct group)
target_sources(cpu_handlers PRIVATE clean_offsets.cc detect.cc device.cc distinct.cc group.cc)

function(add_cpu_back_end isa)
  add_back_end(${isa} spmm.cc sddmm.cc attention.cc attention_gradient.cc credit.cc row_max.cc
               scratch.cc update_rows.cc)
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
  add_cpu_back_end(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
