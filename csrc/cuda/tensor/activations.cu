// The activations of a weight-only GEMM, in the forms that its two paths take.
#include "cuda/tensor/weight_only.cuh"

namespace qc::tensor {
namespace {

struct Float32Source : SourceShape {
  const float* data;

  template <int N>
  QC_DEVICE Floats<N> decode(int64_t row, unsigned column, float factor) const {
    Floats<N> values;
    for (int i = 0; i < N; ++i) values.at[i] = column + i < k ? data[row * k + column + i] * factor : 0;
    return values;
  }
};

// A CTA for each K tile and each eight tokens.
__global__ void arrange_fragments(FloatArray x, int tokens, int64_t k, int m_tiles, uint4* out) {
  const int token = blockIdx.x % m_tiles * 8 + lane_id() / 4;
  const int64_t column = int64_t{blockIdx.x / m_tiles} * kSmallMTileK + lane_id() % 4 * 16 + threadIdx.x / 32 * 4;
  Fragment f;
  for (int i = 0; i < 4; ++i)
    f.word[i] = token < tokens && column + i < k ? to_tf32(x.load<1>(token * k + column + i).at[0]) : 0;
  out[int64_t{blockIdx.x} * blockDim.x + threadIdx.x] = bit_cast<uint4>(f);
}

}  // namespace

const uint4* activation_fragments(const Context& context, const Tensor& x) {
  const int64_t m_tiles = ceil_div(x.size(0), 8);
  const LaunchConfig grid{ceil_div(x.size(1), kSmallMTileK) * m_tiles, 4 * 32};
  uint4* out = context.scratch<uint4>(grid.blocks * grid.threads);
  launch(context, arrange_fragments, grid, x, x.size(0), x.size(1), m_tiles, out);
  return out;
}

ScaledRows activation_rows(const Context& context, const Tensor& x) {
  if (x.dtype != DType::F32) return {aligned_rows(context, x.data, x.size(0), 2 * x.size(1))};
  return widen(context, Float32Source{{x.size(0), x.size(1)}, x.as<float>()}, DType::F16, Range::Scaled);
}

}  // namespace qc::tensor
