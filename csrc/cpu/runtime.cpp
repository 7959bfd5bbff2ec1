#include "cpu/runtime.h"

#include <tvm/ffi/c_api.h>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace qc {
namespace {

bool avx512 = false;
thread_local int current_thread = 0;

// 0 for none, 1 for AVX2 with FMA and F16C, and 2 for AVX-512 as well.
int instruction_level() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return __builtin_cpu_supports("avx512f") ? 2 : 1;
#endif
  return 0;
}

}  // namespace

bool avx512_enabled() { return avx512; }

int thread_index() { return current_thread; }

void parallel_for([[maybe_unused]] const Context& context, int64_t count, int64_t grain,
                  Callback<int64_t, int64_t> body) {
  const int64_t ranges = ceil_div(count, grain);
  const auto run = [&](int64_t range) { body(range * grain, std::min(count, (range + 1) * grain)); };
#ifdef _OPENMP
  if (context.threads > 1 && ranges > 1) {
#pragma omp parallel num_threads(context.threads)
    {
      current_thread = omp_get_thread_num();
#pragma omp for schedule(dynamic) nowait
      for (int64_t range = 0; range < ranges; ++range) run(range);
    }
    return;
  }
#endif
  current_thread = 0;
  for (int64_t range = 0; range < ranges; ++range) run(range);
}

}  // namespace qc

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_instruction_level(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) {
  result->type_index = kTVMFFIInt;
  result->v_int64 = qc::instruction_level();
  return 0;
}

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_use_avx512(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny*) {
  qc::avx512 = count == 1 && args[0].v_int64 && qc::instruction_level() == 2;
  return 0;
}
