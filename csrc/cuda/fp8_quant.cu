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

  struct Parameters {
    float scale;
  };

  __device__ Parameters fit(Extent<false> extent) const {
    const float amax = extent.above > amax_bound ? amax_bound : extent.above;
    return {max_or_nan(amax / Format::max, FLT_MIN)};
  }
  __device__ Parameters read(int64_t tile) const { return {scales[tile]}; }
  __device__ void write(int64_t tile, Parameters parameters) const { scales[tile] = parameters.scale; }
  template <int N>
  __device__ uint64_t encode(const Floats<N>& x, Parameters) const {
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
