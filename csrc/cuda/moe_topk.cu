// moe_topk. A warp takes a row, and finds its experts in falling order, the lower id first among equals.
#include "cuda/launch.cuh"

namespace qc {
namespace cuda {
namespace {

constexpr int kRowsPerCta = 4, kThreads = kRowsPerCta * kWarpSize;

// An integer above zero that orders (logit, id) pairs. NaN has a place too, so that ids are always valid and distinct.
__device__ __forceinline__ uint64_t rank_of(float logit, uint32_t id) {
  const uint32_t bits = __float_as_uint(logit);
  return uint64_t{bits >> 31 ? ~bits : bits | 0x80000000u} << 32 | (INT_MAX - id);
}

__device__ __forceinline__ float warp_reduce_sum(float x) {
  for (int step = 1; step < kWarpSize; step *= 2) x += __shfl_xor_sync(kFullMask, x, step);
  return x;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    topk_kernel(const T* x, int64_t rows, int experts, int topk, bool renormalize, float* weights, int32_t* ids) {
  const int64_t row = int64_t{blockIdx.x} * kRowsPerCta + threadIdx.x / kWarpSize;
  if (row >= rows) return;
  const int lane = threadIdx.x % kWarpSize;
  x += row * experts;
  weights += row * topk;
  ids += row * topk;

  uint64_t previous = ~uint64_t{0};
  float greatest = 0, total = 0;
  for (int place = 0; place < topk; ++place) {
    uint64_t best = 0;
    for (int id = lane; id < experts; id += kWarpSize) {
      const uint64_t rank = rank_of(to_float(x[id]), id);
      if (rank < previous && rank > best) best = rank;
    }
    const uint32_t high = __reduce_max_sync(kFullMask, uint32_t(best >> 32));
    const uint32_t low = __reduce_max_sync(kFullMask, best >> 32 == high ? uint32_t(best) : 0);
    previous = uint64_t{high} << 32 | low;
    const float logit = __uint_as_float(high >> 31 ? high & 0x7fffffffu : ~high);
    if (place == 0) greatest = logit;
    if (place % kWarpSize == lane) {
      total += weights[place] = expf(logit - greatest);
      ids[place] = INT_MAX - low;
    }
  }
  if (!renormalize) {
    total = 0;
    for (int id = lane; id < experts; id += kWarpSize) total += expf(to_float(x[id]) - greatest);
  }
  total = warp_reduce_sum(total);
  for (int place = lane; place < topk; place += kWarpSize) weights[place] /= total;
}

}  // namespace
}  // namespace cuda

void moe_topk(const Context& context, Tensor x, bool renormalize, Tensor topk_weights, Tensor topk_ids) {
  with_float(x.dtype, [&](auto tag) {
    using T = decltype(tag);
    const cuda::LaunchConfig grid{ceil_div(x.size(0), cuda::kRowsPerCta), cuda::kThreads};
    cuda::launch(context, cuda::topk_kernel<T>, grid, x.as<T>(), x.size(0), int(x.size(1)), int(topk_ids.size(1)),
                 renormalize, topk_weights.as<float>(), topk_ids.as<int32_t>());
  });
}

}  // namespace qc
