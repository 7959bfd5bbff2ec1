// `x @ W.T + bias` for floating-point activations and weights that any source of widen.cuh describes.
//
// With a small M the weights are dequantized in registers and multiplied as TF32, which has float16's precision and
// float32's range. With more tokens they are widened once, and go to the GEMM of gemm.cuh.
#pragma once

#include "cuda/tensor/widen.cuh"

namespace qc::tensor {

constexpr int kSmallM = 32, kSmallMWarps = 8;
constexpr int kSmallMTileK = 64;  // the columns that a warp takes at a time: 16 for each lane of a quad

QC_DEVICE uint32_t to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// `x` as TF32 B fragments, in the order in which lanes read them: [K tile, eight tokens, quarter, lane]. Lane 4g + t
// has, of token g, the four columns from 16t + 4 * quarter of the K tile.
const uint4* activation_fragments(const Context&, const Tensor& x);

// `x` in 16 bits.
ScaledRows activation_rows(const Context&, const Tensor& x);

// A CTA has 16 rows of the weights, and splits K among its warps (sliced-K).
template <class Source>
__global__ void __launch_bounds__(32 * kSmallMWarps)
    small_m_gemm_kernel(Source weights, const uint4* __restrict__ x, int tokens, FloatArray bias, Output out) {
  __shared__ float partials[kSmallMWarps][kSmallM][16];
  const int warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4, m_tiles = (tokens + 7) / 8;
  const int64_t top = int64_t{blockIdx.x} * 16;
  const int64_t rows[2] = {min(top + g, weights.rows - 1), min(top + g + 8, weights.rows - 1)};
  float acc[kSmallM / 8][4] = {};
#pragma unroll 1
  for (unsigned k_tile = warp; k_tile * kSmallMTileK < weights.k; k_tile += kSmallMWarps) {
    const unsigned column = k_tile * kSmallMTileK + 16 * t;
    Fragment a_fragments[8] = {};
    if (column < weights.k) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Floats<16> values = weights.template decode<16>(rows[half], column, 1);
#pragma unroll
        for (int i = 0; i < 16; ++i) a_fragments[i / 2].word[i % 2 * 2 + half] = to_tf32(values.at[i]);
      }
    }
#pragma unroll
    for (int m_tile = 0; m_tile < kSmallM / 8; ++m_tile) {
      if (m_tile >= m_tiles) break;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const uint4 b_fragments = x[((int64_t{k_tile} * m_tiles + m_tile) * 4 + quarter) * 32 + lane_id()];
        mma_m16n8<float>(acc[m_tile], a_fragments[2 * quarter], b_fragments.x, b_fragments.y);
        mma_m16n8<float>(acc[m_tile], a_fragments[2 * quarter + 1], b_fragments.z, b_fragments.w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kSmallM / 2; ++i)
    partials[warp][i / 4 * 8 + 2 * t + i % 2][g + i / 2 % 2 * 8] = acc[i / 4][i % 4];
  __syncthreads();
  const int64_t row = top + threadIdx.x % 16;
  if (row >= weights.rows) return;
#pragma unroll 1
  for (int token = threadIdx.x / 16; token < tokens; token += 2 * kSmallMWarps) {
    float sum = 0;
    for (const auto& partial : partials) sum += partial[token][threadIdx.x % 16];
    out.store_one(token * weights.rows + row,
                  fmaf(sum, weights.row_scale(row), bias.data ? bias.load<1>(row).at[0] : 0));
  }
}

template <class Source>
void weight_only_gemm(const Context& context, const Tensor& x, const Source& weights, const Tensor& bias, Output out) {
  if (weights.k > INT32_MAX) fail("a row has 2^31 elements or more");
  if (x.size(0) <= kSmallM) {
    const LaunchConfig grid{ceil_div(weights.rows, 16), 32 * kSmallMWarps};
    return launch(context, small_m_gemm_kernel<Source>, grid, weights, activation_fragments(context, x), x.size(0),
                  bias, out);
  }
  const DType dtype = x.dtype == DType::BF16 ? DType::BF16 : DType::F16;
  const ScaledRows a = activation_rows(context, x), b = widen(context, weights, dtype, Range::Scaled);
  gemm(context, gemm_params(dtype, a, b, out, bias));
}

}  // namespace qc::tensor
