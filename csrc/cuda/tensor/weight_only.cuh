// `x @ W.T + bias` for floating-point activations and weights that any source of widen.cuh describes.
//
// With few tokens the weights are decoded in registers and multiplied as TF32, which has float16's precision and
// float32's range. With more they are widened once, and go to the dense product.
#pragma once

#include "cuda/tensor/widen.cuh"

namespace qc::tensor {

constexpr int kFewTokens = 32, kFewWarps = 8;
constexpr int kFewStep = 64;  // the columns that a warp takes at a time: 16 for each lane of four

QC_DEVICE uint32_t to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// `x` as TF32 in the order in which lanes read it: [step, eight tokens, quarter, lane]. Lane 4g + t has, of token g,
// the four columns from 16t + 4 * quarter of the step.
const uint4* activation_fragments(const Context&, const Tensor& x);

// `x` in 16 bits.
ScaledRows activation_rows(const Context&, const Tensor& x);

// A block has 16 rows of the weights, and its warps take turns along them.
template <class Source>
__global__ void __launch_bounds__(32 * kFewWarps)
    few_tokens(Source weights, const uint4* __restrict__ x, int tokens, FloatArray bias, Output out) {
  __shared__ float parts[kFewWarps][kFewTokens][16];
  const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4, eights = (tokens + 7) / 8;
  const int64_t top = int64_t{blockIdx.x} * 16;
  const int64_t rows[2] = {min(top + g, weights.rows - 1), min(top + g + 8, weights.rows - 1)};
  float sums[kFewTokens / 8][4] = {};
#pragma unroll 1
  for (unsigned step = warp; step * kFewStep < weights.k; step += kFewWarps) {
    const unsigned column = step * kFewStep + 16 * t;
    Fragment left[8] = {};
    if (column < weights.k) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Floats<16> values = weights.template decode<16>(rows[half], column, 1);
#pragma unroll
        for (int i = 0; i < 16; ++i) left[i / 2].word[i % 2 * 2 + half] = to_tf32(values.at[i]);
      }
    }
#pragma unroll
    for (int eight = 0; eight < kFewTokens / 8; ++eight) {
      if (eight >= eights) break;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const uint4 right = x[((int64_t{step} * eights + eight) * 4 + quarter) * 32 + lane_id()];
        multiply_8<float>(sums[eight], left[2 * quarter], right.x, right.y);
        multiply_8<float>(sums[eight], left[2 * quarter + 1], right.z, right.w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kFewTokens / 2; ++i)
    parts[warp][i / 4 * 8 + 2 * t + i % 2][g + i / 2 % 2 * 8] = sums[i / 4][i % 4];
  __syncthreads();
  const int64_t row = top + threadIdx.x % 16;
  if (row >= weights.rows) return;
#pragma unroll 1
  for (int token = threadIdx.x / 16; token < tokens; token += 2 * kFewWarps) {
    float sum = 0;
    for (const auto& part : parts) sum += part[token][threadIdx.x % 16];
    out.store_one(token * weights.rows + row,
                  fmaf(sum, weights.row_scale(row), bias.data ? bias.load<1>(row).at[0] : 0));
  }
}

template <class Source>
void multiply_weight_only(const Context& context, const Tensor& x, const Source& weights, const Tensor& bias,
                          Output out) {
  if (weights.k > INT32_MAX) fail("a row has 2^31 elements or more");
  if (x.size(0) <= kFewTokens) {
    const Grid grid{ceil_div(weights.rows, 16), 32 * kFewWarps};
    return launch(context, few_tokens<Source>, grid, weights, activation_fragments(context, x), x.size(0), bias, out);
  }
  const DType dtype = x.dtype == DType::BF16 ? DType::BF16 : DType::F16;
  const ScaledRows a = activation_rows(context, x), b = widen(context, weights, dtype, Range::Scaled);
  multiply(context, product_of(dtype, a, b, out, bias));
}

}  // namespace qc::tensor
