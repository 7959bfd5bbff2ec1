// FP8 tensors on 16-bit tensor cores.
#include "cuda/codes.cuh"
#include "cuda/tensor/weight_only.cuh"

namespace qc::tensor {
namespace {

template <class Format>
struct Fp8Source : SourceShape {
  const uint8_t* codes;
  Broadcast<float> row_scales;
  const float* block_scales = nullptr;

  QC_DEVICE float row_scale(int64_t row) const { return row_scales.at(row, 1); }

  template <int N>
  QC_DEVICE Floats<N> decode(int64_t row, unsigned column, float factor) const {
    if (block_scales) factor *= block_scales[row / kScaleBlock * ceil_div(k, kScaleBlock) + column / kScaleBlock];
    Floats<N> values;
#pragma unroll
    for (int first = 0; first < N; first += 8, column += 8) {
      const Floats<8> eight = cuda::decode<Format, 8>(eight_codes(codes + row * k + column, k - column));
      for (int i = 0; i < 8; ++i) values.at[first + i] = eight.at[i] * factor;
    }
    return values;
  }

  // Zeros after the first `left`.
  QC_DEVICE uint64_t eight_codes(const uint8_t* from, int64_t left) const {
    if (k % 8 == 0 && left > 0) return cuda::load_packed<8>(from, 0);
    uint64_t packed = 0;
#pragma unroll 1
    for (int i = 0; i < 8 && i < left; ++i) packed |= uint64_t{from[i]} << 8 * i;
    return packed;
  }
};

}  // namespace

Rows widen_fp8(const Context& context, const Tensor& codes, int64_t k) {
  Rows rows;
  with_fp8(codes.dtype, [&]<class Format>(Format) {
    const Fp8Source<Format> source{{codes.numel() / k, k}, codes.as<uint8_t>()};
    rows = widen(context, source, DType::F16, Range::Fits).rows;
  });
  return rows;
}

}  // namespace qc::tensor

void qc::fp8_weight_matmul(const Context& context, Tensor x, Tensor weight, Tensor scale, Granularity granularity,
                           Tensor bias, Tensor out) {
  with_fp8(weight.dtype, [&]<class Format>(Format) {
    tensor::Fp8Source<Format> weights{{weight.size(0), weight.size(1)}, weight.as<uint8_t>()};
    if (granularity == Granularity::Block) {
      weights.block_scales = scale.as<float>();
    } else {
      weights.row_scales = {scale.as<float>(), granularity != Granularity::Tensor};
    }
    tensor::weight_only_gemm(context, x, weights, bias, out);
  });
}
