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
  int64_t blocks;  // along x
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // the CTAs along y, which form one. More than one need sm90.
  // A programmatic dependent launch, which needs sm90: the kernel may start before the previous one has ended.
  bool dependent = false;
};

template <class... Params, class... Args>
void launch(const Context& context, void (*kernel)(Params...), LaunchConfig grid, Args... args) {
  if (grid.blocks > INT_MAX) fail("the tensor is too large for one launch");
  if (grid.shared_bytes > 24 << 10) {  // with static shared memory, that may pass the default limit
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  }
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {1, unsigned(grid.cluster), 1};
  }
  if (grid.dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const cudaLaunchConfig_t config{
      dim3(grid.blocks, grid.cluster), dim3(grid.threads), size_t(grid.shared_bytes), stream, attributes, count};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

}  // namespace qc::cuda
