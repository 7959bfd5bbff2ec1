// The MX and NVFP4 quantizers and decoders, whose small blocks each have a one-byte scale.
#include "cuda/codes.cuh"
#include "cuda/elementwise.cuh"

namespace qc {
namespace cuda {
namespace {

// A scheme has `kLanes` vectors to a block. `scale_code(amax)` is the block's scale, and `codes` a vector under that.
template <class Format>
struct Mx {
  using Element = Format;
  static constexpr int kLanes = 4;

  ScaleRule rule;

  __device__ uint32_t scale_code(float amax) const { return mx_scale_code<Format>(amax, rule); }
  __device__ uint64_t codes(const Floats<8>& x, uint32_t scale) const {
    return encode<Format>(x, __uint_as_float((254 - scale) << 23));
  }
  __device__ Floats<8> values(uint64_t codes, uint32_t scale) const {
    return decode<Format, 8>(codes) * e8m0_to_float(scale);
  }
};

struct Nvfp4 {
  using Element = E2M1;
  static constexpr int kLanes = 2;

  const float* global_scale;

  __device__ uint32_t scale_code(float amax) const { return E4M3FN::encode(amax / 6 / __ldg(global_scale)); }
  __device__ uint64_t codes(const Floats<8>& x, uint32_t scale) const {
    // A global scale near either end of float32 is moved by a power of two, so that the product stays normal.
    const float global = __ldg(global_scale), shift = global < 0x1p-100f ? 0x1p32f : global > 0x1p100f ? 0x1p-32f : 1;
    return scale == 0 ? 0 : encode<E2M1>(x * shift, __frcp_rn(E4M3FN::decode(scale) * (global * shift)));
  }
  __device__ Floats<8> values(uint64_t codes, uint32_t scale) const {
    return decode<E2M1, 8>(codes) * E4M3FN::decode(scale) * __ldg(global_scale);
  }
};

struct StoreCodes {
  uint8_t* packed;
  uint8_t* scales;

  // Every lane of the warp calls this, because the four 6-byte vectors of a block are regrouped into three of 8 bytes.
  template <class Scheme>
  __device__ void operator()(const Scheme&, int64_t index, bool inside, uint64_t codes, uint32_t scale) const {
    const int part = threadIdx.x % Scheme::kLanes;
    if constexpr (Scheme::Element::bits == 6) {
      const uint64_t next = __shfl_down_sync(kFullMask, codes, 1);
      if (inside && part < 3)
        store_packed<8>(packed, (index >> 2) * 3 + part, codes >> 16 * part | next << (48 - 16 * part));
    } else if (inside) {
      store_packed<Scheme::Element::bits>(packed, index, codes);
    }
    if (inside && part == 0) scales[uint64_t(index) / Scheme::kLanes] = uint8_t(scale);
  }
};

template <class T>
struct StoreValues {
  T* out;

  template <class Scheme>
  __device__ void operator()(const Scheme& scheme, int64_t index, bool inside, uint64_t codes, uint32_t scale) const {
    if (inside) Vec8<T>::store(out, index, scheme.values(codes, scale));
  }
};

template <class T, class Scheme, class Store>
__global__ void __launch_bounds__(kElementwiseThreads)
    quantize_blocks_kernel(const T* x, int64_t vecs, const Scheme scheme, const Store store) {
  const int64_t start = int64_t{blockIdx.x} * kVecsPerCta;
  const int left = int(min(vecs - start, int64_t{kVecsPerCta}));
  const int first = threadIdx.x / kWarpSize * kWarpSize * kVecsPerThread + threadIdx.x % kWarpSize;
  Vec8<T> held[kVecsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kVecsPerThread; ++i) {
    if (first + i * kWarpSize < left) held[i] = Vec8<T>::load(x, start + first + i * kWarpSize);
  }
#pragma unroll
  for (int i = 0; i < kVecsPerThread; ++i) {
    float amax = held[i].amax();
    for (int step = 1; step < Scheme::kLanes; step *= 2)
      amax = max_or_nan(amax, __shfl_xor_sync(kFullMask, amax, step));
    const uint32_t scale = scheme.scale_code(amax);
    store(scheme, start + first + i * kWarpSize, first + i * kWarpSize < left, scheme.codes(held[i].floats(), scale),
          scale);
  }
}

template <class T, class Scheme, class Store>
void quantize_blocks(const Context& context, Tensor x, Scheme scheme, Store store) {
  const int64_t vecs = x.numel() / 8;
  const LaunchConfig grid{ceil_div(vecs, kVecsPerCta), kElementwiseThreads};
  launch(context, quantize_blocks_kernel<T, Scheme, Store>, grid, x.as<T>(), vecs, scheme, store);
}

template <class Scheme>
void quantize_to_codes(const Context& context, Tensor x, Scheme scheme, Tensor packed, Tensor scale) {
  with_float(x.dtype, [&](auto tag) {
    quantize_blocks<decltype(tag)>(context, x, scheme, StoreCodes{packed.as<uint8_t>(), scale.as<uint8_t>()});
  });
}

template <class Scheme>
struct DequantBlocks {
  const uint8_t* packed;
  const uint8_t* scales;
  Scheme scheme;
  FloatArray out;

  struct Loaded {
    uint64_t codes;
    uint32_t scale;
  };
  __device__ Loaded load(int64_t index) const {
    return {load_packed<Scheme::Element::bits>(packed, index), __ldg(scales + uint64_t(index) / Scheme::kLanes)};
  }
  __device__ void store(int64_t index, Loaded in) const { out.store(index, scheme.values(in.codes, in.scale)); }
};

template <class Scheme>
void dequantize_blocks(const Context& context, Tensor packed, Tensor scale, Scheme scheme, Tensor out) {
  elementwise(context, out.numel() / 8, DequantBlocks<Scheme>{packed.as<uint8_t>(), scale.as<uint8_t>(), scheme, out});
}

}  // namespace
}  // namespace cuda

void mx_quant(const Context& context, Tensor x, MxFormat format, ScaleRule rule, Tensor packed, Tensor scale) {
  with_mx(format,
          [&](auto element) { cuda::quantize_to_codes(context, x, cuda::Mx<decltype(element)>{rule}, packed, scale); });
}

void mx_dequant(const Context& context, Tensor packed, Tensor scale, MxFormat format, Tensor out) {
  with_mx(format,
          [&](auto element) { cuda::dequantize_blocks(context, packed, scale, cuda::Mx<decltype(element)>{}, out); });
}

void mx_qdq(const Context& context, Tensor x, MxFormat format, ScaleRule rule, Tensor out) {
  with_mx(format, [&](auto element) {
    with_float(x.dtype, [&](auto tag) {
      using T = decltype(tag);
      cuda::quantize_blocks<T>(context, x, cuda::Mx<decltype(element)>{rule}, cuda::StoreValues<T>{out.as<T>()});
    });
  });
}

void nvfp4_quant(const Context& context, Tensor x, Tensor global_scale, Tensor packed, Tensor scale) {
  cuda::quantize_to_codes(context, x, cuda::Nvfp4{global_scale.as<float>()}, packed, scale);
}

void nvfp4_dequant(const Context& context, Tensor packed, Tensor scale, Tensor global_scale, Tensor out) {
  cuda::dequantize_blocks(context, packed, scale, cuda::Nvfp4{global_scale.as<float>()}, out);
}

}  // namespace qc
