// Widens any operand, by upcasting or dequantizing it, into 16-bit rows for the GEMM.
//
// A source describes a matrix `[rows, k]` in some storage format:
//
//   rows, k                         its shape
//   decode<N>(row, column, factor)  N (8 or 16) values times `factor` from `column`, a multiple of N; zeros past k
//   row_scale(row)                  what the row's values are still to be multiplied by
#pragma once

#include "cuda/tensor/gemm.cuh"

namespace qc::tensor {

struct SourceShape {
  int64_t rows, k;

  QC_DEVICE float row_scale(int64_t) const { return 1; }
};

// The power of two that brings a row whose greatest magnitude is `amax` into the range of `dtype`: mostly 1.
QC_DEVICE float range_factor(DType dtype, float amax) {
  if (amax == 0) return 1;
  // MX elements reach 16 binades past either end of their scale's range, which is bfloat16's.
  if (dtype == DType::BF16) return amax > 0x1.fep127f ? 0x1p-16f : amax < 0x1p-64f ? 0x1p16f : 1;
  if (amax >= 0x1p-10f && amax <= 65504) return 1;
  const int exponent = int(bit_cast<uint32_t>(amax) >> 23) - 127;
  return power_of_two(min(14 - exponent, 100));
}

constexpr int kWidenThreads = 128;

// A CTA for each row. If there are `scales`, a row that is out of range is written a second time, under a factor.
template <class Source>
__global__ void __launch_bounds__(kWidenThreads)
    widen_rows(Source source, DType dtype, uint4* out, int chunks, float* scales) {
  __shared__ float maxima[kWidenThreads / 32];
  const int64_t row = blockIdx.x;
  float factor = 1;
#pragma unroll 1
  for (bool last = !scales;; last = true) {
    float amax = 0;
#pragma unroll 2
    for (int chunk = threadIdx.x; chunk < chunks; chunk += kWidenThreads) {
      const Floats<8> values = source.template decode<8>(row, 8u * chunk, factor);
      for (const float value : values.at) amax = fmaxf(amax, fabsf(value));
      out[row * chunks + chunk] = bit_cast<uint4>(pack(dtype, values.at));
    }
    if (last) break;
    amax = bit_cast<float>(__reduce_max_sync(kFullMask, bit_cast<uint32_t>(amax)));
    if (lane_id() == 0) maxima[threadIdx.x / 32] = amax;
    __syncthreads();
    for (const float other : maxima) amax = fmaxf(amax, other);
    factor = range_factor(dtype, amax);
    if (threadIdx.x == 0) scales[row] = source.row_scale(row) / factor;
    if (factor == 1) break;
  }
}

// Rows of float16 or bfloat16, and what each is to be multiplied by.
struct ScaledRows {
  Rows rows;
  Broadcast<float> scales;
};

enum class Range {
  Fits,   // `dtype` holds every value of the source, whose row scales are ignored
  Scaled  // rows are scaled into its range
};

template <class Source>
ScaledRows widen(const Context& context, const Source& source, DType dtype, Range range) {
  if (source.k > INT32_MAX) fail("a row has 2^31 elements or more");
  const int64_t chunks = ceil_div(source.k, 8), total = source.rows * chunks;
  uint4* out = context.scratch<uint4>(total + ceil_div(source.rows, 4));
  float* scales = range == Range::Scaled ? reinterpret_cast<float*>(out + total) : nullptr;
  launch(context, widen_rows<Source>, {source.rows, kWidenThreads}, source, dtype, out, chunks, scales);
  return {{reinterpret_cast<const uint8_t*>(out), source.rows, 2 * source.k, 16 * chunks}, {scales}};
}

inline GemmParams gemm_params(DType dtype, const ScaledRows& a, const ScaledRows& b, Output out,
                              const Tensor& bias = {}) {
  return {.dtype = dtype, .a = a.rows, .b = b.rows, .out = out, .bias = bias, .a_scale = a.scales, .b_scale = b.scales};
}

// An FP8 tensor as rows of `k` float16 values, exactly.
Rows widen_fp8(const Context&, const Tensor& codes, int64_t k);

}  // namespace qc::tensor
