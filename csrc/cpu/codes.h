// Chunks of floats to and from codes, a byte each, and codes to and from packed bits.
#pragma once

#include "cpu/simd.h"

namespace qc {

using Codes = Vector<uint8_t, kChunk>;

template <class Format>
__attribute__((noinline)) void decode_singly(const Codes& codes, Chunk& chunk) {
  for (int i = 0; i < kChunk; ++i) chunk.part[i / kLanes][i % kLanes] = Format::decode(codes[i]);
}

#ifdef __AVX2__

// Two rounds of packing leave the groups of four bytes in the order 0, 2, 4, 6, 1, 3, 5, 7.
QC_INLINE Codes in_order(__m256i packed) {
  return bit_cast<Codes>(_mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

// As `Format::encode`, but that NaN gives some finite code.
template <class Format>
QC_INLINE Codes encode(const Chunk& chunk) {
  constexpr int kDropped = 23 - Format::mantissa, kShift = 7 - Format::mantissa, kLeastExponent = 128 - Format::bias;
  __m256i wide[4], signs[4];
  QC_UNROLL
  for (int i = 0; i < 4; ++i) {
    // Adding 2^kDropped times the binade rounds: the sum's high half is then the exponent, and its low half the
    // significand. One multiply-add lines them up.
    const Ints bits = bit_cast<Ints>(chunk.part[i]);
    const Floats binade = bit_cast<Floats>(greater(bits & 0x7f800000, Ints{} + (kLeastExponent << 23)));
    const __m256 sum = _mm256_fmadd_ps(binade, splat(1 << kDropped), bit_cast<Floats>(bits & 0x7fffffff));
    wide[i] = _mm256_madd_epi16(_mm256_castps_si256(sum), _mm256_set1_epi32(1 << 16 | 1 << kShift));
    signs[i] = bit_cast<__m256i>(bits);
  }
  const auto narrow = [](__m256i a, __m256i b) {
    const __m256i bias = _mm256_set1_epi16((kLeastExponent + kDropped) << 7);
    return _mm256_srli_epi16(_mm256_sub_epi16(_mm256_packs_epi32(a, b), bias), kShift);
  };
  const __m256i magnitude = _mm256_min_epu8(_mm256_packus_epi16(narrow(wide[0], wide[1]), narrow(wide[2], wide[3])),
                                            _mm256_set1_epi8(Format::max_code));
  __m256i sign = _mm256_packs_epi16(_mm256_packs_epi32(signs[0], signs[1]), _mm256_packs_epi32(signs[2], signs[3]));
  if (Format::bits < 8) sign = _mm256_srli_epi16(sign, 8 - Format::bits);
  sign &= _mm256_set1_epi8(char(Format::sign));
  if (Format::specials == Specials::Fnuz) sign = _mm256_sign_epi8(sign, magnitude);
  return in_order(magnitude | sign);
}

// Through float16, whose subnormals line up with the format's. Codes that float16 would misread go one at a time.
template <class Format>
QC_INLINE Chunk decode(Codes codes) {
  constexpr int kExponent = Format::bits - 1 - Format::mantissa;
  Vector<int8_t, kChunk> misread = {};
  if (Format::specials == Specials::TopNan) misread = (codes & 0x7f) == 0x7f;
  if (Format::specials == Specials::Fnuz) misread = codes == 0x80;
  if (Format::specials == Specials::Fnuz && kExponent == 5) misread |= (codes & 0x7c) == 0x7c;
  Chunk chunk;
  if (__builtin_expect(_mm256_movemask_epi8(bit_cast<__m256i>(misread)), false)) {
    Chunk slow;
    decode_singly<Format>(Codes(codes), slow);
    return slow.map([](Floats v) { return v; });
  }
  QC_UNROLL
  for (int i = 0; i < 2; ++i) {
    const __m256i all = bit_cast<__m256i>(codes);
    __m256i half = _mm256_cvtepu8_epi16(i ? _mm256_extracti128_si256(all, 1) : _mm256_castsi256_si128(all));
    half = _mm256_srai_epi16(_mm256_slli_epi16(half, 16 - Format::bits), 5 - kExponent);
    half &= _mm256_set1_epi16(short(0x8000 | ((1 << (10 + kExponent)) - 1)));
    chunk.part[2 * i] = _mm256_cvtph_ps(_mm256_castsi256_si128(half));
    chunk.part[2 * i + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(half, 1));
  }
  return chunk * power_of_two(15 - Format::bias);
}

// round(x) + zero_point within [least, most], as signed bytes. NaN gives `least`.
QC_INLINE Codes encode_integers(const Chunk& chunk, float zero_point, float least, float most) {
  __m256i wide[4];
  QC_UNROLL
  for (int i = 0; i < 4; ++i) {
    const __m256 code = _mm256_round_ps(chunk.part[i], _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC) + zero_point;
    wide[i] = _mm256_cvtps_epi32(_mm256_min_ps(_mm256_max_ps(code, splat(least)), splat(most)));
  }
  return in_order(_mm256_packs_epi16(_mm256_packs_epi32(wide[0], wide[1]), _mm256_packs_epi32(wide[2], wide[3])));
}

// Sixteen signed bytes as floats.
QC_INLINE void decode_integers(Vector<uint8_t, 16> codes, Floats* to) {
  const __m128i bytes = bit_cast<__m128i>(codes);
  to[0] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
  to[1] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_unpackhi_epi64(bytes, bytes)));
}

// The low `Bits` of each code, which has no others, as a little-endian stream of 4 * Bits bytes.
template <int Bits>
QC_INLINE void pack(Codes codes, uint8_t* to) {
  if constexpr (Bits == 8) return write(to, codes);
  const __m256i pairs = _mm256_maddubs_epi16(bit_cast<__m256i>(codes), _mm256_set1_epi16(1 | 256 << Bits % 8));
  if constexpr (Bits == 4) {
    write(to, _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
  } else if constexpr (Bits == 6) {
    const __m256i threes = _mm256_shuffle_epi8(
        _mm256_madd_epi16(pairs, _mm256_set1_epi32(1 | 1 << 28)),
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0)));
    const __m256i stream = _mm256_permutevar8x32_epi32(threes, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0));
    write(to, _mm256_castsi256_si128(stream));
    write(to + 16, _mm_cvtsi128_si64(_mm256_extracti128_si256(stream, 1)));
  }
}

template <int Bits>
QC_INLINE Codes unpack(const uint8_t* from) {
  if constexpr (Bits == 4) {
    const __m256i pairs = _mm256_cvtepu8_epi16(read<__m128i>(from));
    return bit_cast<Codes>(pairs | _mm256_slli_epi16(pairs, 4)) & 15;
  } else if constexpr (Bits == 6) {
    const auto threes = bit_cast<Vector<uint32_t, 8>>(
        _mm256_shuffle_epi8(_mm256_set_m128i(read<__m128i>(from + 8), read<__m128i>(from)),
                            _mm256_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1,  //
                                             4, 5, 6, -1, 7, 8, 9, -1, 10, 11, 12, -1, 13, 14, 15, -1)));
    const auto pairs = (threes & 0xfff) | (threes << 4 & 0xfff0000);
    return bit_cast<Codes>((pairs & 0x3f003f) | (pairs << 2 & 0x3f003f00));
  } else {
    return read<Codes>(from);
  }
}

#else

template <class Format>
__attribute__((noinline)) Codes encode(const Chunk& chunk) {
  Codes codes;
  for (int i = 0; i < kChunk; ++i) codes[i] = Format::encode(chunk.part[i / kLanes][i % kLanes]);
  return codes;
}

template <class Format>
QC_INLINE Chunk decode(Codes codes) {
  Chunk chunk;
  decode_singly<Format>(codes, chunk);
  return chunk;
}

QC_INLINE Codes encode_integers(const Chunk& chunk, float zero_point, float least, float most) {
  Codes codes;
  for (int i = 0; i < kChunk; ++i) {
    codes[i] = int(lesser(greater(rintf(chunk.part[i / kLanes][i % kLanes]) + zero_point, least), most));
  }
  return codes;
}

QC_INLINE void decode_integers(Vector<uint8_t, 16> codes, Floats* to) {
  for (int i = 0; i < 16; ++i) to[i / kLanes][i % kLanes] = int8_t(codes[i]);
}

template <int Bits>
QC_INLINE void pack(Codes codes, uint8_t* to) {
  for (int i = 0; i < kChunk; i += 4) {
    uint32_t four = 0;
    for (int j = 0; j < 4; ++j) four |= uint32_t(codes[i + j]) << j * Bits;
    for (int j = 0; j < Bits / 2; ++j) *to++ = four >> 8 * j;
  }
}

template <int Bits>
QC_INLINE Codes unpack(const uint8_t* from) {
  Codes codes;
  for (int i = 0; i < kChunk; i += 4) {
    uint32_t four = 0;
    for (int j = 0; j < Bits / 2; ++j) four |= uint32_t(*from++) << 8 * j;
    for (int j = 0; j < 4; ++j) codes[i + j] = four >> j * Bits & ((1 << Bits) - 1);
  }
  return codes;
}

#endif

QC_INLINE Chunk decode_integers(Codes codes) {
  Chunk chunk;
  QC_UNROLL
  for (int i = 0; i < 2; ++i) {
    const auto half = read<Vector<uint8_t, 16>>(reinterpret_cast<const uint8_t*>(&codes) + 16 * i);
    decode_integers(half, chunk.part + i * kChunkVectors / 2);
  }
  return chunk;
}

// `count` FP8 codes times a scale.
template <class Format, class T>
void decode_fp8(const uint8_t* from, T* to, int64_t count, float scale) {
  for_each_chunk(from, to, count, [=](const uint8_t* codes, T* out) QC_LAMBDA {
    store_chunk(out, decode<Format>(read<Codes>(codes)) * scale);
  });
}

}  // namespace qc
