// The reduction of a GEMM with A and B swapped, whose K is sliced among a CTA's warps and split among the CTAs of a
// cluster. The order of the sum is fixed. The instructions exist only in device code built for sm90a.
#pragma once

#include "cuda/tensor/pipeline.cuh"

namespace qc::tensor {

// The accumulators of a CTA's warps. Each has 16 rows of the weights, and the warps of one slice of K are consecutive.
template <class S, int Tokens, int Warps>
struct alignas(16) PartialSums {
  struct alignas(16) Four {
    S at[4];
  };
  S sums[Tokens][16 * Warps + 4];

#ifdef QC_HOPPER
  QC_DEVICE void put(int warp, const S (&acc)[Tokens / 2]) {
    const int g = lane_id() / 4, t = lane_id() % 4;
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) sums[i / 4 * 8 + 2 * t + i % 2][16 * warp + g + i / 2 % 2 * 8] = acc[i];
  }

  // All threads of each CTA call this after `put`. The first `Threads` share the calls of `store(token, row, four
  // sums)`, `AtOnce` at a time, and any others pass no `tokens`. `slice_rows` is a power of two.
  template <int Threads, int AtOnce = 1, class Store>
  QC_DEVICE void reduce(int slice_rows, int tokens, Store&& store) const {
    const int split_k = gridDim.y, row = 4 * threadIdx.x & slice_rows - 1, shift = __ffs(slice_rows) - 1;
    split_k > 1 ? cluster_sync() : __syncthreads();
    const int step = (4 * Threads >> shift) * split_k;
#pragma unroll 1
    for (int first = (4 * threadIdx.x >> shift) * split_k + blockIdx.y; first < tokens; first += AtOnce * step) {
      Four totals[AtOnce] = {};
#pragma unroll 1
      for (int peer = 0; peer < split_k; ++peer) {
#pragma unroll 2
        for (int slice = 0; slice < 16 * Warps; slice += slice_rows) {
          for (int i = 0; i < AtOnce; ++i) {
            const int token = first + i * step < tokens ? first + i * step : first;
            const Four part = *static_cast<const Four*>(__cluster_map_shared_rank(&sums[token][slice + row], peer));
            for (int j = 0; j < 4; ++j) totals[i].at[j] += part.at[j];
          }
        }
      }
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) {
        if (first + i * step < tokens) store(first + i * step, row, totals[i].at);
      }
    }
    __syncwarp();
    if (split_k > 1) cluster_sync_relaxed();  // shared memory must outlast the peers' reads
  }
#endif
};

}  // namespace qc::tensor
