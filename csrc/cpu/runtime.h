// Threads, and the choice of instructions.
#pragma once

#include <algorithm>
#include <type_traits>

#include "common/call.h"

namespace qc {

// A callable that is borrowed, not copied. It keeps loops and GEMMs out of their callers' templates.
template <class... Args>
class Callback {
 public:
  template <class F>
  Callback(const F& f)
      : target_(&f), call_([](const void* target, Args... args) { (*static_cast<const F*>(target))(args...); }) {}
  void operator()(Args... args) const { call_(target_, args...); }

 private:
  const void* target_;
  void (*call_)(const void*, Args...);
};

// Calls `body(begin, end)` on consecutive ranges of `grain` that cover [0, count), on the context's threads.
// The body must not throw or ask for scratch.
void parallel_for(const Context&, int64_t count, int64_t grain, Callback<int64_t, int64_t> body);

// Inside `parallel_for`, a number under the context's thread count that no other running body has.
int thread_index();

// How many items of `elements` each are worth handing to a thread.
inline int64_t grain_for(int64_t elements) { return ceil_div(1 << 16, elements); }

// Whether the GEMM microkernels use AVX-512. Only the AVX2 library has such loops.
bool avx512_enabled();

}  // namespace qc
