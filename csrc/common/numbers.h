// Number formats, one value at a time, for the host and the device. Everything rounds to nearest, ties to even.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "common/ops.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define QC_INLINE __host__ __device__ __forceinline__
#else
#define QC_INLINE inline __attribute__((always_inline))
#endif
#if defined(__F16C__) && !defined(__CUDACC__)
#include <immintrin.h>
#endif

namespace qc {

template <class To, class From>
QC_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// 2^exponent, for an exponent from -126 to 127.
QC_INLINE float power_of_two(int exponent) { return bit_cast<float>(uint32_t(exponent + 127) << 23); }

// The bits of a float16 and of a bfloat16.
struct f16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};

QC_INLINE float to_float(float x) { return x; }
QC_INLINE float to_float(bf16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }
QC_INLINE float to_float(f16 x) {
#if defined(__CUDA_ARCH__)
  return __half2float(__ushort_as_half(x.bits));
#elif defined(__F16C__) && !defined(__CUDACC__)
  return _cvtsh_ss(x.bits);
#else
  const uint32_t magnitude = x.bits & 0x7fffu, sign = uint32_t(x.bits & 0x8000u) << 16;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  return bit_cast<float>(sign | (magnitude < 0x400 ? bit_cast<uint32_t>(float(magnitude) * 0x1p-24f) : normal));
#endif
}

// The code of a magnitude that is finite and not negative, with no limit on the exponent.
template <int Mantissa, int Bias>
QC_INLINE uint32_t round_magnitude(float magnitude) {
  constexpr int dropped = 23 - Mantissa;
  const uint32_t bits = bit_cast<uint32_t>(magnitude);
  if (bits < uint32_t(128 - Bias) << 23) {
    // Adding a number whose ulp is the least subnormal rounds, and leaves the code in the low bits.
    const float anchor = power_of_two(1 - Bias + dropped);
    return bit_cast<uint32_t>(magnitude + anchor) - bit_cast<uint32_t>(anchor);
  }
  return (bits - (uint32_t(127 - Bias) << 23) + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// Overflows to Inf.
template <class T>
QC_INLINE T from_float(float x);
template <>
QC_INLINE float from_float<float>(float x) {
  return x;
}
template <>
QC_INLINE bf16 from_float<bf16>(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {uint16_t(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}
template <>
QC_INLINE f16 from_float<f16>(float x) {
#if defined(__CUDA_ARCH__)
  return {__half_as_ushort(__float2half_rn(x))};
#elif defined(__F16C__) && !defined(__CUDACC__)
  return {_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)};
#else
  if (x != x) return {0x7e00};
  const float magnitude = fabsf(x) < 65536.0f ? fabsf(x) : 65536.0f;
  return {uint16_t((bit_cast<uint32_t>(x) >> 16 & 0x8000) | round_magnitude<10, 15>(magnitude))};
#endif
}

// Which codes are not finite numbers.
enum class Specials {
  None,
  TopNan,  // all ones after the sign is NaN
  Ieee,    // the top exponent holds Inf and NaN
  Fnuz,    // the code of negative zero is NaN
};

// A float of eight bits or fewer, whose code lies in the low bits of an integer.
template <int Exponent, int Mantissa, int Bias, Specials Kind>
struct MiniFloat {
  static constexpr int bits = 1 + Exponent + Mantissa, mantissa = Mantissa, bias = Bias;
  static constexpr Specials specials = Kind;
  static constexpr uint32_t sign = 1u << (bits - 1);
  static constexpr uint32_t max_code = sign - 1 -
                                       (Kind == Specials::Ieee     ? 1u << Mantissa
                                        : Kind == Specials::TopNan ? 1
                                                                   : 0);
  static constexpr uint32_t nan_code = Kind == Specials::Fnuz ? sign : sign - 1;
  static constexpr int emax = int(max_code >> Mantissa) - Bias;
  static constexpr float max = float(1 << emax) * (1 + float(max_code % (1 << Mantissa)) / (1 << Mantissa));

  static QC_INLINE float decode(uint32_t code) {
    const uint32_t magnitude = code & (sign - 1);
    uint32_t wide = (magnitude << (23 - Mantissa)) + (uint32_t(127 - Bias) << 23);
    if (magnitude < 1u << Mantissa) wide = bit_cast<uint32_t>(float(magnitude) * power_of_two(1 - Bias - Mantissa));
    if (Kind == Specials::Fnuz ? code == sign : magnitude > max_code) wide = 0x7fc00000;
    if (Kind == Specials::Ieee && magnitude == max_code + 1) wide = 0x7f800000;
    return bit_cast<float>(wide | (code & sign) << (32 - bits));
  }

  // Saturates. NaN stays NaN where the format has one.
  static QC_INLINE uint32_t encode(float x) {
    if (Kind != Specials::None && x != x) return nan_code;
    const uint32_t magnitude = round_magnitude<Mantissa, Bias>(fabsf(x) < max ? fabsf(x) : max);
    if (Kind == Specials::Fnuz && magnitude == 0) return 0;
    return magnitude | (bit_cast<uint32_t>(x) >> (32 - bits) & sign);
  }
};

using E4M3FN = MiniFloat<4, 3, 7, Specials::TopNan>;
using E4M3FNUZ = MiniFloat<4, 3, 8, Specials::Fnuz>;
using E5M2 = MiniFloat<5, 2, 15, Specials::Ieee>;
using E5M2FNUZ = MiniFloat<5, 2, 16, Specials::Fnuz>;
using E3M2 = MiniFloat<3, 2, 3, Specials::None>;
using E2M3 = MiniFloat<2, 3, 1, Specials::None>;
using E2M1 = MiniFloat<2, 1, 1, Specials::None>;

// Code 0 is the float32 subnormal 2^-127, and code 255 is NaN.
QC_INLINE float e8m0_to_float(uint32_t code) {
  return bit_cast<float>(code == 0 ? 0x00400000u : code == 255 ? 0x7fc00000u : code << 23);
}

// The scale rules differ only in which mantissas of amax carry into its exponent: those that overflow with this added.
template <class Element>
QC_INLINE uint32_t mx_carry(ScaleRule rule) {
  return rule == ScaleRule::Floor  ? 0
         : rule == ScaleRule::Even ? 1u << (22 - Element::mantissa)
         : rule == ScaleRule::Ceil ? 0x7fffff
                                   : 0x7fffff - (bit_cast<uint32_t>(float(Element::max)) & 0x7fffff);
}

// The E8M0 code of a block whose greatest magnitude is `amax`: 255 if that is Inf or NaN.
template <class Element>
QC_INLINE uint32_t mx_scale_code(float amax, ScaleRule rule) {
  const uint32_t bits = bit_cast<uint32_t>(amax) & 0x7fffffff;
  const int code = int((bits + mx_carry<Element>(rule)) >> 23) - Element::emax;
  return bits >= 0x7f800000 ? 255 : code < 0 ? 0 : code;
}

// Each of these calls `f` with a value of the type that its first argument names: [&](auto tag) { decltype(tag) }.

template <class F>
void with_float(DType dtype, F&& f) {
  switch (dtype) {
    case DType::F32: return f(float{});
    case DType::F16: return f(f16{});
    case DType::BF16: return f(bf16{});
    default: fail("expected float16, bfloat16 or float32");
  }
}

template <class F>
void with_half(DType dtype, F&& f) {
  switch (dtype) {
    case DType::F16: return f(f16{});
    case DType::BF16: return f(bf16{});
    default: fail("expected float16 or bfloat16");
  }
}

template <class F>
void with_fp8(DType dtype, F&& f) {
  switch (dtype) {
    case DType::E4M3FN: return f(E4M3FN{});
    case DType::E4M3FNUZ: return f(E4M3FNUZ{});
    case DType::E5M2: return f(E5M2{});
    case DType::E5M2FNUZ: return f(E5M2FNUZ{});
    default: fail("expected an FP8 dtype");
  }
}

template <class F>
void with_mx(MxFormat format, F&& f) {
  switch (format) {
    case MxFormat::Fp4: return f(E2M1{});
    case MxFormat::Fp6E2M3: return f(E2M3{});
    case MxFormat::Fp6E3M2: return f(E3M2{});
    case MxFormat::Fp8E4M3: return f(E4M3FN{});
    case MxFormat::Fp8E5M2: return f(E5M2{});
  }
  fail("expected an MX format");
}

}  // namespace qc
