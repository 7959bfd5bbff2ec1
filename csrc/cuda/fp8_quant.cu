// fp8_quant.
#include "cuda/quantizer.cuh"

namespace qc {
namespace cuda {
namespace {

template <class Format>
struct Fp8Codec {
  static constexpr int kBits = 8;
  static constexpr bool kNeedsLow = false;

  float* scales;
  float amax_bound;
  bool dynamic;

  struct QParams {
    float scale;
  };

  __device__ QParams choose_qparams(AbsRange<false> range) const {
    const float amax = range.above > amax_bound ? amax_bound : range.above;
    return {max_or_nan(amax / Format::max, FLT_MIN)};
  }
  __device__ QParams read(int64_t tile) const { return {scales[tile]}; }
  __device__ void write(int64_t tile, QParams qparams) const { scales[tile] = qparams.scale; }
  template <int N>
  __device__ uint64_t encode(const Floats<N>& x, QParams) const {
    return cuda::encode<Format>(x);
  }
};

}  // namespace
}  // namespace cuda

void fp8_quant(const Context& context, Tensor x, Granularity granularity, int64_t group_size, bool dynamic,
               double scale_ub, Tensor q, Tensor scale) {
  with_fp8(q.dtype, [&](auto format) {
    const cuda::Fp8Codec<decltype(format)> codec{scale.as<float>(), float(scale_ub), dynamic};
    cuda::quantize(context, x, granularity, group_size, q, codec);
  });
}

}  // namespace qc
