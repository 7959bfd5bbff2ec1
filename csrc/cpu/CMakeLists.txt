# The same sources make a portable library and, on x86-64, one for AVX2. Python loads the one that the CPU can run.
set(sources
  attention.cpp awq.cpp awq_layer.cpp fp8.cpp gemm.cpp gguf.cpp gguf_int8.cpp integers.cpp microkernel.cpp mx.cpp
  router.cpp runtime.cpp)
find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "No OpenMP, so the CPU kernels will use one thread.")
endif()

function(cpu_library name)
  conformance_library(${name} ${sources})
  target_link_libraries(${name} PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-psabi -O2 -fno-math-errno -ffp-contract=fast ${ARGN})
  target_precompile_headers(${name} PRIVATE <algorithm> <cmath> <stdexcept> <string> <vector>)
  if(CONFORMANCE_SANITIZE)
    target_compile_options(${name} PRIVATE
      -O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-omit-frame-pointer)
    target_link_options(${name} PRIVATE -fsanitize=address,undefined)
  endif()
endfunction()

cpu_library(kernels_cpu)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  cpu_library(kernels_cpu_avx2 -mavx2 -mfma -mf16c)
  target_precompile_headers(kernels_cpu_avx2 PRIVATE <immintrin.h>)
  # Otherwise GCC 12 rebuilds vector constants from integer registers inside the loops.
  target_compile_options(kernels_cpu_avx2 PRIVATE $<$<CXX_COMPILER_ID:GNU>:-mtune-ctrl=^inter_unit_moves_to_vec>)
endif()
