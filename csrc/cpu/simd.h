// Vectors, and chunks of 32 floats. Arithmetic uses the compiler's vector types; conversions have an AVX2 form and a
// portable one. Nothing here needs aligned memory.
#pragma once

#include <algorithm>

#include "common/numbers.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define QC_UNROLL _Pragma("GCC unroll 16")
#define QC_LAMBDA __attribute__((always_inline))

namespace qc {

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};
template <class T, int Lanes>
using Vector = typename VectorOf<T, Lanes>::type;

#ifdef __AVX2__
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kChunk = 32, kChunkVectors = kChunk / kLanes;

using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;

template <class V>
QC_INLINE V read(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
QC_INLINE void write(void* to, const V& value) {
  memcpy(to, &value, sizeof value);
}

// Asks for the cache line some way past `address`, which need not exist.
QC_INLINE void prefetch(const void* address, int64_t bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes_ahead));
}

template <class T>
QC_INLINE void prefetch_chunk(const T* chunk, int64_t bytes_ahead) {
  QC_UNROLL
  for (size_t line = 0; line < kChunk * sizeof(T); line += 64) prefetch(chunk, bytes_ahead + line);
}

QC_INLINE Floats splat(float x) { return x - Floats{}; }

// As x86's instructions: where either is NaN, the result is `b`.
template <class V>
QC_INLINE V greater(V a, V b) {
  return a > b ? a : b;
}
template <class V>
QC_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}

// All ones where either is NaN.
QC_INLINE Ints unordered(Floats a, Floats b) {
#ifdef __AVX2__
  return bit_cast<Ints>(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
#else
  return (a != a) | (b != b);
#endif
}

QC_INLINE float lane_sum(Floats v) {
  Vector<float, 4> sum = {v[0], v[1], v[2], v[3]};
#ifdef __AVX2__
  sum += _mm256_extractf128_ps(v, 1);
#endif
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// 2^x for x <= 0, within two ulps, down through the subnormals.
QC_INLINE Floats exp2_negative(Floats x) {
  constexpr float kRounder = 0x1.8p23f, kLn2 = 0.6931471805599453f, kLeast = -151;
  const Floats clamped = greater(splat(kLeast), x), shifted = clamped + kRounder;
  const Floats t = (clamped - (shifted - kRounder)) * kLn2;
  Floats series = splat(1.0f / 5040);
  QC_UNROLL
  for (const float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * t + coefficient;
  }
  // Lanes that end as zero are cleared first, because a product that underflows is slow.
  const Floats power = bit_cast<Floats>((bit_cast<Vector<uint32_t, kLanes>>(shifted) + 127 + 32) << 23);
  return series * (x < kLeast ? Floats{} : power) * 0x1p-32f;
}
constexpr double kLog2E = 1.4426950408889634;

QC_INLINE Floats load(const float* from) { return read<Floats>(from); }
QC_INLINE void store(float* to, Floats v) { write(to, v); }

#ifdef __AVX2__
QC_INLINE Floats load(const f16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
QC_INLINE Floats load(const bf16* from) {
  const __m256i places = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                           -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(from)), places));
}
QC_INLINE void store(f16* to, Floats v) { write(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#else
QC_INLINE Floats load(const f16* from) {
  const Ints bits = __builtin_convertvector(read<Vector<int16_t, kLanes>>(from), Ints), magnitude = bits & 0x7fff;
  const Ints normal = (magnitude << 13) + (112 << 23) + ((magnitude >= 0x7c00) & 112 << 23);
  const Ints subnormal = bit_cast<Ints>(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  return bit_cast<Floats>((magnitude < 0x400 ? subnormal : normal) | (bits & INT32_MIN));
}
QC_INLINE Floats load(const bf16* from) {
  return bit_cast<Floats>(__builtin_convertvector(read<Vector<uint16_t, kLanes>>(from), Vector<uint32_t, kLanes>)
                          << 16);
}
__attribute__((noinline)) inline void store(f16* to, Floats v) {
  for (int i = 0; i < kLanes; ++i) to[i] = from_float<f16>(v[i]);
}
#endif

QC_INLINE void store(bf16* to, Floats v) {
  const auto bits = bit_cast<Vector<uint32_t, kLanes>>(v);
  const auto rounded = ((bits + 0x7fff + (bits >> 16 & 1)) | bit_cast<Vector<uint32_t, kLanes>>(v != v)) >> 16;
#ifdef __AVX2__
  const __m256i wide = bit_cast<__m256i>(rounded);
  write(to, _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
#else
  write(to, __builtin_convertvector(rounded, Vector<uint16_t, kLanes>));
#endif
}

struct Chunk {
  Floats part[kChunkVectors];

  template <class F>
  QC_INLINE Chunk map(F f) const {
    Chunk out;
    QC_UNROLL
    for (int i = 0; i < kChunkVectors; ++i) out.part[i] = f(part[i]);
    return out;
  }
  QC_INLINE Chunk operator*(float factor) const {
    return map([=](Floats v) { return v * factor; });
  }
  QC_INLINE Chunk operator-(float term) const {
    return map([=](Floats v) { return v - term; });
  }
};

template <class T>
QC_INLINE Chunk load_chunk(const T* from) {
  Chunk chunk;
  QC_UNROLL
  for (int i = 0; i < kChunkVectors; ++i) chunk.part[i] = load(from + i * kLanes);
  return chunk;
}

template <class T>
QC_INLINE void store_chunk(T* to, const Chunk& chunk) {
  QC_UNROLL
  for (int i = 0; i < kChunkVectors; ++i) store(to + i * kLanes, chunk.part[i]);
}

// Calls `step(from, to)` for each chunk of `count` elements, which take up `InItems` and `OutItems` a chunk. A last,
// partial chunk goes through buffers padded with zeros, so a step always handles 32 elements.
template <int InItems = kChunk, int OutItems = kChunk, class In, class Out, class Step>
QC_INLINE void for_each_chunk(const In* from, Out* to, int64_t count, Step step) {
  for (; count >= kChunk; count -= kChunk, from += InItems, to += OutItems) step(from, to);
  if (count == 0) return;
  In padded[InItems] = {};
  Out result[OutItems];
  memcpy(padded, from, count * InItems / kChunk * sizeof(In));
  step(padded, result);
  memcpy(to, result, count * OutItems / kChunk * sizeof(Out));
}

template <class In, class Out>
void convert(const In* from, Out* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  for (; i < count; ++i) to[i] = from_float<Out>(to_float(from[i]));
}

// `count` elements of a float tensor of any width, from the flat index `first`.
inline void read_floats(const Tensor& from, int64_t first, int64_t count, float* to) {
  with_float(from.dtype, [&](auto tag) { convert(from.as<decltype(tag)>() + first, to, count); });
}
inline void write_floats(const float* from, int64_t count, const Tensor& to, int64_t first) {
  with_float(to.dtype, [&](auto tag) { convert(from, to.as<decltype(tag)>() + first, count); });
}

// The greatest magnitude, or NaN if there is one. Magnitudes order as their bits do.
template <class T>
QC_INLINE float amax(const T* from, int64_t count) {
  using Bits = std::conditional_t<sizeof(T) == 2, int16_t, int32_t>;
  constexpr int kStep = sizeof(Floats) / sizeof(T);
  constexpr Bits kMagnitude = sizeof(T) == 2 ? 0x7fff : 0x7fffffff;
  using V = Vector<Bits, kStep>;
  V tops = {};
  int64_t i = 0;
  _Pragma("GCC unroll 4") for (; i + kStep <= count; i += kStep) tops = greater(tops, read<V>(from + i) & kMagnitude);
  Bits top = 0;
#ifdef __AVX2__
  using Half = Vector<Bits, kStep / 2>;
  const __m256i wide = bit_cast<__m256i>(tops);
  __m128i half = bit_cast<__m128i>(
      greater(bit_cast<Half>(_mm256_castsi256_si128(wide)), bit_cast<Half>(_mm256_extracti128_si256(wide, 1))));
  if constexpr (sizeof(T) == 2) {
    top = Bits(~_mm_cvtsi128_si32(_mm_minpos_epu16(~half)));
  } else {
    half = _mm_max_epi32(half, _mm_shuffle_epi32(half, 0x4e));
    top = _mm_cvtsi128_si32(_mm_max_epi32(half, _mm_shuffle_epi32(half, 0xb1)));
  }
#else
  for (int lane = 0; lane < kStep; ++lane) top = std::max<Bits>(top, tops[lane]);
#endif
  for (; i < count; ++i) top = std::max<Bits>(top, read<Bits>(from + i) & kMagnitude);
  return to_float(bit_cast<T>(top));
}

// Whether a scale's reciprocal is a normal number, and so can stand in for dividing by it.
QC_INLINE bool has_reciprocal(float scale) { return scale >= FLT_MIN && scale <= 0x1p126f; }

class Divisor {
 public:
  QC_INLINE explicit Divisor(float scale) : scale_(scale), reciprocal_(1 / scale), ordinary_(has_reciprocal(scale)) {}
  QC_INLINE Chunk operator()(const Chunk& chunk) const {
    return __builtin_expect(ordinary_, true) ? chunk * reciprocal_ : chunk.map([&](Floats v) { return v / scale_; });
  }

 private:
  float scale_, reciprocal_;
  bool ordinary_;
};

}  // namespace qc
