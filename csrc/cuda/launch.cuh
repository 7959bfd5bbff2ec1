// Launching a kernel on the caller's stream.
#pragma once

#include <cuda_runtime.h>

#include <climits>

#include "common/numbers.h"

namespace qc::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) fail(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline int attribute(const Context& context, cudaDeviceAttr name) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, context.device));
  return value;
}

struct LaunchConfig {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

template <class... Params, class... Args>
void launch(const Context& context, void (*kernel)(Params...), LaunchConfig grid, Args... args) {
  if (grid.blocks > INT_MAX) fail("the tensor is too large for one launch");
  if (grid.shared_bytes > 32 << 10) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  }
  const auto stream = static_cast<cudaStream_t>(context.stream);
  kernel<<<unsigned(grid.blocks), grid.threads, grid.shared_bytes, stream>>>(args...);
  check(cudaGetLastError());
}

}  // namespace qc::cuda
