// Packed vectors of narrow codes: their loads and stores, and the conversions of minifloats from and to float32.
// A vector of N codes lies in a uint64_t, the first in the lowest bits.
#pragma once

#include <cuda_fp8.h>

#include "cuda/vectors.cuh"

namespace qc::cuda {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
constexpr bool kFp8Instructions = false;
#else
constexpr bool kFp8Instructions = true;
#endif

// Vector `index` of an array of vectors of BYTES bytes each.
template <int BYTES>
__device__ __forceinline__ uint64_t load_packed(const uint8_t* data, int64_t index) {
  if constexpr (BYTES == 8) {
    return __ldg(reinterpret_cast<const unsigned long long*>(data) + index);
  } else if constexpr (BYTES == 6) {
    const uint16_t* p = reinterpret_cast<const uint16_t*>(data) + 3 * index;
    return __ldg(p) | uint32_t{__ldg(p + 1)} << 16 | uint64_t{__ldg(p + 2)} << 32;
  } else if constexpr (BYTES == 4) {
    return __ldg(reinterpret_cast<const uint32_t*>(data) + index);
  } else {
    static_assert(BYTES == 1);
    return __ldg(data + index);
  }
}

template <int BYTES>
__device__ __forceinline__ void store_packed(uint8_t* data, int64_t index, uint64_t packed) {
  static_assert(BYTES == 8 || BYTES == 4 || BYTES == 1);
  using Word = std::conditional_t<BYTES == 8, uint64_t, std::conditional_t<BYTES == 4, uint32_t, uint8_t>>;
  reinterpret_cast<Word*>(data)[index] = static_cast<Word>(packed);
}

template <class Format>
__device__ __forceinline__ uint32_t encode_two_fp8(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE,
                                  std::is_same_v<Format, E4M3FN> ? __NV_E4M3 : __NV_E5M2);
}

// E2M1's code for a magnitude is the least of three lines and the greatest code. In units of the least float32
// subnormal, one fused multiply-add evaluates a line, rounds it, and leaves the code as its bits.
__device__ __forceinline__ uint32_t e2m1_magnitude(float half_of_it) {
  const auto line = [&](float slope, float offset) {
    return __float_as_uint(fmaf(half_of_it, slope * 0x1p-149f, offset * 0x1p-149f));
  };
  return min(min(line(4, 0), line(2, 2)), min(line(1, 4), 7u));
}

template <class Format>
__device__ __forceinline__ uint32_t encode_four(const float* x, float factor) {
  uint32_t codes = 0;
  if constexpr (kFp8Instructions && (std::is_same_v<Format, E4M3FN> || std::is_same_v<Format, E5M2>)) {
    codes = encode_two_fp8<Format>(x[0] * factor, x[1] * factor) | encode_two_fp8<Format>(x[2] * factor, x[3] * factor)
                                                                       << 16;
  } else if constexpr (kFp8Instructions && Format::bits == 6) {
    // Each FP6 format is the low end of the FP8 format with its mantissa. A magnitude of 32 goes back to 31.
    using Wide = std::conditional_t<Format::mantissa == 3, E4M3FN, E5M2>;
    const uint32_t wide = encode_four<Wide>(x, factor * power_of_two(Format::bias - Wide::bias));
    const uint32_t bytes = ((wide - (wide >> 5 & 0x01010101)) & 0x1f1f1f1f) | (wide >> 2 & 0x20202020);
    const uint32_t pairs = (bytes & 0x003f003f) | (bytes >> 2 & 0x0fc00fc0);
    codes = (pairs & 0xfff) | (pairs >> 4 & 0xfff000);
  } else if constexpr (std::is_same_v<Format, E2M1>) {
    for (int i = 3; i >= 0; --i) {
      codes = __funnelshift_l(__float_as_uint(x[i]), codes, 1) * 8 + e2m1_magnitude(fabsf(x[i]) * (factor / 2));
    }
  } else {
    for (int i = 0; i < 4; ++i) codes |= Format::encode(x[i] * factor) << i * Format::bits;
  }
  return codes;
}

// The codes of `x` times a positive factor: saturated, and rounded to nearest, ties to even. For FP6 the product must
// lie under the power of two after the greatest code, as every MX scale rule makes it.
template <class Format, int N>
__device__ __forceinline__ uint64_t encode(const Floats<N>& x, float factor = 1) {
  if constexpr (N == 8) {
    return encode_four<Format>(x.at, factor) | uint64_t{encode_four<Format>(x.at + 4, factor)} << 4 * Format::bits;
  } else {
    static_assert(N == 1);
    return Format::encode(x.at[0] * factor);
  }
}

template <class Format, int N>
__device__ __forceinline__ Floats<N> decode(uint64_t packed) {
  Floats<N> x;
  if constexpr (N == 8 && kFp8Instructions && (std::is_same_v<Format, E4M3FN> || std::is_same_v<Format, E5M2>)) {
    for (int i = 0; i < N; i += 2) {
      const auto kind = std::is_same_v<Format, E4M3FN> ? __NV_E4M3 : __NV_E5M2;
      const float2 two = widen(__half2(__nv_cvt_fp8x2_to_halfraw2(static_cast<uint16_t>(packed >> 8 * i), kind)));
      x.at[i] = two.x;
      x.at[i + 1] = two.y;
    }
  } else if constexpr (Format::specials == Specials::None) {
    // The code's fields go to the low end of float32's, where its subnormals are float32's too.
    constexpr int exponent_bits = Format::bits - 1 - Format::mantissa;
    constexpr uint32_t fields = 0x80000000u | (Format::sign - 1) << (23 - Format::mantissa);
    for (int i = 0; i < N; ++i) {
      const uint32_t four = static_cast<uint32_t>(packed >> i / 4 * 4 * Format::bits);
      const int32_t top = static_cast<int32_t>(four << (32 - (i % 4 + 1) * Format::bits));
      x.at[i] = __uint_as_float(top >> (8 - exponent_bits) & fields) * power_of_two(127 - Format::bias);
    }
  } else {
    for (int i = 0; i < N; ++i) x.at[i] = Format::decode(packed >> 8 * i & 255);
  }
  return x;
}

}  // namespace qc::cuda
