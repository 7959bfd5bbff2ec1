// The bit handling that the GGUF block descriptions are written in, for host and device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define QC_GGUF_FN __host__ __device__ __forceinline__
#else
#define QC_GGUF_FN inline __attribute__((always_inline))
#endif
#if defined(__AVX2__) && !defined(__CUDACC__)
#include <immintrin.h>
#define QC_GGUF_AVX2
#endif

namespace qc::gguf {

// N signed 8-bit codes, four to a word, the first in the lowest byte.
template <int N>
struct Codes {
  static_assert(N == 8 || N == 16);
  uint32_t word[N / 4];

  QC_GGUF_FN int operator[](int i) const { return static_cast<int8_t>(word[i / 4] >> (i % 4 * 8)); }
};

// weight = scale * code + offset
struct Affine {
  float scale;
  float offset;
};

constexpr uint32_t kOnes = 0x01010101u;

// The loads take any address on the host. On the device the address is a multiple of ALIGN.
QC_GGUF_FN uint32_t load16(const uint8_t* p) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const uint16_t*>(p);
#else
  return p[0] | uint32_t{p[1]} << 8;
#endif
}

template <int ALIGN>
QC_GGUF_FN uint32_t load32(const uint8_t* p) {
#ifdef __CUDA_ARCH__
  if constexpr (ALIGN >= 4) {
    return *reinterpret_cast<const uint32_t*>(p);
  } else if constexpr (ALIGN == 2) {
    return __byte_perm(load16(p), load16(p + 2), 0x5410);
  } else {
    return p[0] | p[1] << 8 | p[2] << 16 | uint32_t{p[3]} << 24;
  }
#else
  uint32_t word;
  std::memcpy(&word, p, sizeof word);
  return word;
#endif
}

// N bytes from an address that is a multiple of ALIGN or of N, whichever is less.
template <int N, int ALIGN>
QC_GGUF_FN Codes<N> load(const uint8_t* p) {
  Codes<N> out;
#ifdef __CUDA_ARCH__
  if constexpr (ALIGN >= 16 && N == 16) {
    const uint4 v = *reinterpret_cast<const uint4*>(p);
    out.word[0] = v.x, out.word[1] = v.y, out.word[2] = v.z, out.word[3] = v.w;
  } else if constexpr (ALIGN >= 8) {
    for (int i = 0; i < N / 8; ++i) {
      const uint2 v = reinterpret_cast<const uint2*>(p)[i];
      out.word[2 * i] = v.x;
      out.word[2 * i + 1] = v.y;
    }
  } else if constexpr (ALIGN < 4) {
    // Aligned words from the boundary before `p`, then the last bytes on their own, so nothing past the end is read.
    const uint32_t lead = reinterpret_cast<uintptr_t>(p) & (4 - ALIGN);
    uint32_t words[N / 4 + 1];
    for (int i = 0; i < N / 4; ++i) words[i] = load32<4>(p - lead + 4 * i);
    words[N / 4] = ALIGN == 2 ? load16(p + N - 2) : load32<1>(p + N - 4) >> ((32 - 8 * lead) & 31);
    for (int i = 0; i < N / 4; ++i) out.word[i] = __funnelshift_r(words[i], words[i + 1], 8 * lead);
  } else
#endif
  {
    for (int i = 0; i < N / 4; ++i) out.word[i] = load32<ALIGN>(p + 4 * i);
  }
  return out;
}

QC_GGUF_FN float float_from_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
#endif
}

QC_GGUF_FN float half_from_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
#elif defined(QC_GGUF_AVX2)
  return _cvtsh_ss(static_cast<uint16_t>(bits));
#else
  const uint32_t magnitude = bits & 0x7FFF;
  const float value = magnitude < 0x400    ? static_cast<float>(magnitude) * 0x1p-24f
                      : magnitude < 0x7C00 ? float_from_bits((magnitude << 13) + (112u << 23))
                                           : float_from_bits(magnitude << 13 | 0x7F800000u);
  return bits & 0x8000 ? -value : value;
#endif
}

QC_GGUF_FN float load_half(const uint8_t* p) { return half_from_bits(load16(p)); }

// The BITS bits of each byte that start at `shift`.
template <int BITS, int N>
QC_GGUF_FN Codes<N> field(Codes<N> bytes, unsigned shift) {
  for (uint32_t& word : bytes.word) word = word >> shift & kOnes * ((1u << BITS) - 1);
  return bytes;
}

// `high` placed above the BITS bits of `low`.
template <int BITS, int N>
QC_GGUF_FN Codes<N> join(Codes<N> low, Codes<N> high) {
  for (int i = 0; i < N / 4; ++i) low.word[i] |= high.word[i] << BITS;
  return low;
}

// Codes under 128, less ZERO. No borrow crosses a byte.
template <int ZERO, int N>
QC_GGUF_FN Codes<N> less(Codes<N> codes) {
  for (uint32_t& word : codes.word) word = (word + kOnes * (128 - ZERO)) ^ kOnes * 128;
  return codes;
}

// One byte for each of the N lowest bits.
template <int N>
QC_GGUF_FN Codes<N> spread(uint32_t bits) {
  Codes<N> out;
  for (int i = 0; i < N / 4; ++i) out.word[i] = (bits >> 4 * i & 15) * 0x00204081u & kOnes;
  return out;
}

#ifdef __CUDACC__
// `__byte_perm`, but for a selector's top bit: that fills the byte with the top bit of the chosen one.
__device__ __forceinline__ uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t chosen;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(low), "r"(high), "r"(selectors));
  return chosen;
}
#endif

// Four codes above zero, negated where the same byte of `tops` has its top bit.
QC_GGUF_FN uint32_t negate_where(uint32_t codes, uint32_t tops) {
#ifdef __CUDA_ARCH__
  const uint32_t mask = prmt(tops, 0, 0xBA98);
#else
  const uint32_t mask = (tops >> 7 & kOnes) * 255;
#endif
  return (((kOnes << 8) - codes) & mask) | (codes & ~mask);
}

// A product with this moves bit i of up to seven to the top of byte i.
constexpr uint32_t kToTops = 0x10204080u;

// Eight codes above zero, negated where `signs` has a bit.
QC_GGUF_FN Codes<8> with_signs(Codes<8> codes, uint32_t signs) {
  return {{negate_where(codes.word[0], (signs & 15) * kToTops),
           negate_where(codes.word[1], (signs & 240) * (kToTops >> 4))}};
}

// The same for seven sign bits. The eighth makes their count even.
QC_GGUF_FN Codes<8> with_even_signs(Codes<8> codes, uint32_t signs) {
  signs &= 127;
#ifdef __CUDA_ARCH__
  const uint32_t odd = __popc(signs);
#else
  const uint32_t odd = __builtin_parity(signs);
#endif
  return {{negate_where(codes.word[0], signs * kToTops),
           negate_where(codes.word[1], signs * (kToTops >> 4) + (odd << 31))}};
}

// Entry `index` of a grid of eight bytes an entry.
QC_GGUF_FN Codes<8> grid_entry(const uint32_t* grid, uint32_t index) {
  return load<8, 8>(reinterpret_cast<const uint8_t*>(grid + 2 * index));
}

// Sixteen signed bytes, four to a word.
template <uint32_t A, uint32_t B, uint32_t C, uint32_t D>
struct NibbleTable {
  static constexpr uint32_t kWords[4] = {A, B, C, D};

  // The entries that the nibbles at `shift` (0 or 4) of each byte name.
  template <int N>
  static QC_GGUF_FN Codes<N> look_up(Codes<N> bytes, unsigned shift) {
#if defined(__CUDA_ARCH__)
    for (uint32_t& word : bytes.word) word = __byte_perm(four(word), four(word >> 16), shift ? 0x7531 : 0x6420);
#elif defined(QC_GGUF_AVX2)
    __m128i all = {};
    std::memcpy(&all, &bytes, N);
    all = _mm_shuffle_epi8(_mm_setr_epi32(A, B, C, D), _mm_srli_epi16(all, shift) & _mm_set1_epi8(15));
    std::memcpy(&bytes, &all, N);
#else
    for (uint32_t& word : bytes.word) {
      uint32_t entries = 0;
      for (unsigned i = 0; i < 32; i += 8) {
        const uint32_t index = word >> (i + shift) & 15;
        entries |= (kWords[index / 4] >> (index % 4 * 8) & 255) << i;
      }
      word = entries;
    }
#endif
    return bytes;
  }

#ifdef __CUDACC__
  // The entries that the four lowest nibbles name.
  static __device__ __forceinline__ uint32_t four(uint32_t nibbles) {
    return prmt(prmt(A, B, nibbles), prmt(C, D, nibbles ^ 0x8888), 0x3210 | (nibbles >> 1 & 0x4444));
  }

  // The product of the 32 entries that `bytes` name, the low nibbles' and then the high ones', with 32 signed bytes.
  // One half of the table is never positive and the other never negative, and `prmt` gives the magnitudes of one half
  // with zeros for the other.
  static __device__ __forceinline__ int dot(const Codes<16>& bytes, const int (&x)[8]) {
    constexpr uint32_t kA = magnitudes(A), kB = magnitudes(B), kC = magnitudes(C), kD = magnitudes(D);
    int front = 0, back = 0;
    for (int i = 0; i < 8; ++i) {
      const int paired = __byte_perm(x[i / 2], x[4 + i / 2], i % 2 ? 0x7362 : 0x5140);
      front = __dp4a(int(prmt(kA, kB, bytes.word[i / 2] >> i % 2 * 16)), paired, front);
      back = __dp4a(int(prmt(kC, kD, (bytes.word[i / 2] ^ 0x88888888u) >> i % 2 * 16)), paired, back);
    }
    return B >> 31 ? back - front : front - back;
  }

  static constexpr uint32_t magnitudes(uint32_t word) {
    const uint32_t negative = word >> 7 & kOnes;
    return (word ^ negative * 255) + negative;
  }
#endif
};

}  // namespace qc::gguf
