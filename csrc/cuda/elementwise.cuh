// The kernel for ops in which each vector of values stands alone. An op is a struct with
//   load(index)           which reads what vector `index` needs, and
//   store(index, loaded)  which writes it.
#pragma once

#include "cuda/launch.cuh"

namespace qc::cuda {

constexpr int kElementwiseThreads = 256;
constexpr int kVecsPerThread = 4;
constexpr int kVecsPerCta = kElementwiseThreads * kVecsPerThread;

// CTAs go from the end to the start, because what an earlier kernel touched last is still in L2.
template <class Op>
__global__ void __launch_bounds__(kElementwiseThreads) elementwise_kernel(int64_t vecs, const Op op) {
  const int64_t start = int64_t{gridDim.x - 1 - blockIdx.x} * kVecsPerCta, first = start + threadIdx.x;
  if (start + kVecsPerCta <= vecs) {
    decltype(op.load(0)) loaded[kVecsPerThread];
#pragma unroll
    for (int i = 0; i < kVecsPerThread; ++i) loaded[i] = op.load(first + i * kElementwiseThreads);
#pragma unroll
    for (int i = 0; i < kVecsPerThread; ++i) op.store(first + i * kElementwiseThreads, loaded[i]);
  } else {
#pragma unroll 1
    for (int64_t index = first; index < vecs; index += kElementwiseThreads) op.store(index, op.load(index));
  }
}

template <class Op>
void elementwise(const Context& context, int64_t vecs, const Op& op) {
  if (vecs > 0) launch(context, elementwise_kernel<Op>, {ceil_div(vecs, kVecsPerCta), kElementwiseThreads}, vecs, op);
}

// Calls `f` with the vector width, as an integral constant: 8 if `wide`, and otherwise NARROW.
template <int NARROW = 1, class F>
void with_vector_width(bool wide, F&& f) {
  wide ? f(std::integral_constant<int, 8>{}) : f(std::integral_constant<int, NARROW>{});
}

}  // namespace qc::cuda
