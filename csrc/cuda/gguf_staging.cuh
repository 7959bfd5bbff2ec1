// GGUF blocks and codebooks in shared memory.
#pragma once

#include "common/gguf.h"
#include "cuda/cp_async.cuh"

namespace qc::cuda {

template <class Type>
constexpr int bytes_of(int weights) {
  return weights / Type::kWeights * Type::kBytes;
}

// The chunks of 16 bytes that hold so many weights, when they are copied from the boundary before them.
template <class Type>
constexpr int chunks_of(int weights) {
  return (bytes_of<Type>(weights) + 16 - Type::kAlign + 15) / 16;
}

template <class Type>
constexpr bool kHasGrid = requires { typename Type::Grid; };

template <class Type>
constexpr int grid_bytes() {
  if constexpr (kHasGrid<Type>) return 4 * Type::Grid::kWords;
  return 0;
}

// A warp's scattered reads take a turn for each line in L1, but only for each bank conflict in shared memory.
template <class Type>
__device__ __forceinline__ uint32_t* staged_grid() {
  __shared__ uint4 chunks[grid_bytes<Type>() / 16];
  return reinterpret_cast<uint32_t*>(chunks);
}

// The CTA's first `threads` threads start to copy the type's grid, if it has one, as a group of its own.
template <class Type>
__device__ __forceinline__ void stage_grid(int threads) {
  if constexpr (kHasGrid<Type>) {
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < Type::Grid::kWords; i += 4 * threads) {
      cp_async_16(shared_address(staged_grid<Type>() + i), reinterpret_cast<const uint8_t*>(Type::Grid::words() + i));
    }
    cp_async_commit();
  }
}

// The codes of 16 weights, through the staged grid.
template <class Type>
__device__ __forceinline__ gguf::Codes<16> staged_codes(const uint8_t* block, unsigned at) {
  if constexpr (kHasGrid<Type>) {
    return Type::template codes<16>(block, at, staged_grid<Type>());
  } else {
    return Type::template codes<16>(block, at);
  }
}

}  // namespace qc::cuda
