// int8_quant, int4_quant and int4_dequant.
#include "cuda/quantizer.cuh"

namespace qc {
namespace cuda {
namespace {

template <int BITS, bool ASYMMETRIC>
struct IntegerCodec {
  static constexpr int kBits = BITS;
  static constexpr bool kNeedsLow = ASYMMETRIC;
  // Only four bits with a zero point are unsigned.
  static constexpr int kSteps = (1 << BITS) - 1;
  static constexpr int kLeast = BITS == 4 && ASYMMETRIC ? 0 : -(1 << (BITS - 1)), kGreatest = kLeast + kSteps;

  float* scales;
  int32_t* zero_points;
  bool dynamic;

  struct QParams {
    float scale;
    int32_t zero_point;
  };

  __device__ QParams choose_qparams(AbsRange<ASYMMETRIC> range) const {
    if (!ASYMMETRIC) return {max_or_nan(range.above / kGreatest, FLT_MIN), 0};
    // Halves, whose sum cannot overflow.
    const float scale = max_or_nan((0.5f * range.above + 0.5f * range.below) / (0.5f * kSteps), FLT_MIN);
    return {scale, kLeast + __float2int_rn(fminf(range.below / scale, kSteps))};
  }
  __device__ QParams read(int64_t tile) const { return {scales[tile], ASYMMETRIC ? zero_points[tile] : 0}; }
  __device__ void write(int64_t tile, QParams qparams) const {
    scales[tile] = qparams.scale;
    if (ASYMMETRIC) zero_points[tile] = qparams.zero_point;
  }
  template <int N>
  __device__ uint64_t encode(const Floats<N>& x, QParams qparams) const {
    const float zero = float(qparams.zero_point);
    uint64_t codes = 0;
    for (int i = 0; i < N; ++i) {
      // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
      const float rounded = fminf(fmaxf(x.at[i], kLeast - zero), kGreatest - zero) + 0x1.8p23f;
      codes |= uint64_t{(__float_as_uint(rounded) + qparams.zero_point) & kSteps} << BITS * i;
    }
    return codes;
  }
};

template <int BITS>
void quantize_integers(const Context& context, Tensor x, Granularity granularity, int64_t group_size, bool dynamic,
                       Tensor q, Tensor scale, Tensor zero_point) {
  if (zero_point) {
    const IntegerCodec<BITS, true> codec{scale.as<float>(), zero_point.as<int32_t>(), dynamic};
    quantize(context, x, granularity, group_size, q, codec);
  } else {
    quantize(context, x, granularity, group_size, q, IntegerCodec<BITS, false>{scale.as<float>(), nullptr, dynamic});
  }
}

template <int N>
struct Int4Dequant {
  const uint8_t* packed;
  const float* scales;
  const int32_t* zero_points;
  int64_t vecs_per_group;
  FloatArray out;

  struct Loaded {
    uint32_t codes;
    float scale;
    int32_t zero_point;
  };
  // Flipping the top bit of a two's complement nibble makes it unsigned, with a zero point of 8.
  __device__ Loaded load(int64_t index) const {
    const uint32_t codes = uint32_t(load_packed<N / 2>(packed, index));
    const int64_t group = index / vecs_per_group;
    return {zero_points ? codes : codes ^ 0x88888888u, scales[group], zero_points ? zero_points[group] : 8};
  }
  __device__ void store(int64_t index, Loaded in) const {
    Floats<N> x;
    for (int i = 0; i < N; ++i) x.at[i] = float(int(in.codes >> 4 * i & 15) - in.zero_point) * in.scale;
    out.store(index, x);
  }
};

}  // namespace
}  // namespace cuda

void int8_quant(const Context& context, Tensor x, Granularity granularity, bool dynamic, Tensor q, Tensor scale,
                Tensor zero_point) {
  cuda::quantize_integers<8>(context, x, granularity, 0, dynamic, q, scale, zero_point);
}

void int4_quant(const Context& context, Tensor x, int64_t group_size, Tensor packed, Tensor scale, Tensor zero_point) {
  cuda::quantize_integers<4>(context, x, Granularity::Group, group_size, true, packed, scale, zero_point);
}

void int4_dequant(const Context& context, Tensor packed, Tensor scale, Tensor zero_point, int64_t group_size,
                  Tensor out) {
  cuda::with_vector_width<2>(group_size % 8 == 0, [&](auto length) {
    constexpr int n = decltype(length)::value;
    cuda::elementwise(
        context, out.numel() / n,
        cuda::Int4Dequant<n>{packed.as<uint8_t>(), scale.as<float>(), zero_point.as<int32_t>(), group_size / n, out});
  });
}

}  // namespace qc
