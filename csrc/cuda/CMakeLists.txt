file(GLOB sources CONFIGURE_DEPENDS tensor/*.cu *.cu)
conformance_library(kernels_cuda ${sources})

# WGMMA needs sm_90a, whose code runs on nothing later. PTX for sm89 serves later GPUs.
set(architectures ${CMAKE_CUDA_ARCHITECTURES})
list(TRANSFORM architectures REPLACE "^90a?(-real)?$" "90a-real")
list(TRANSFORM architectures REPLACE "^89-real$" "89")
set_target_properties(kernels_cuda PROPERTIES CUDA_ARCHITECTURES "${architectures}")
target_compile_options(kernels_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-lineinfo;-Xfatbin=-compress-all>")
