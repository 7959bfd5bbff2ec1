// The GGUF block formats whose codes are bit fields. gguf.h says what a description holds.
#pragma once

#include "gguf_bits.h"

// The generated header is written in terms of the one above.
#include "gguf_codebooks.h"

namespace qc::gguf {

template <int WEIGHTS, int BYTES, int GROUP, bool OFFSET = false>
struct Block {
  static constexpr int kWeights = WEIGHTS;
  static constexpr int kBytes = BYTES;
  static constexpr int kGroup = GROUP;
  static constexpr bool kHasOffset = OFFSET;
  static constexpr int kAlign = (BYTES & -BYTES) < 16 ? (BYTES & -BYTES) : 16;
};

// 32 nibbles in 16 bytes: the low halves, then the high ones.
template <int N, int ALIGN>
QC_GGUF_FN Codes<N> nibbles(const uint8_t* p, unsigned at) {
  return field<4>(load<N, ALIGN>(p + at % 16), at / 16 * 4);
}

// 256 pairs of bits in two runs of 32 bytes, each run read four times.
template <int N, int ALIGN>
QC_GGUF_FN Codes<N> bit_pairs(const uint8_t* p, unsigned at) {
  return field<2>(load<N, ALIGN>(p + at / 128 * 32 + at % 32), at / 32 % 4 * 2);
}

// 256 bits in 32 bytes, read eight times.
template <int N, int ALIGN>
QC_GGUF_FN Codes<N> bit_planes(const uint8_t* p, unsigned at) {
  return field<1>(load<N, ALIGN>(p + at % 32), at / 32);
}

// A type whose codes are its `stored` ones less ZERO.
template <class Type, int ZERO>
struct Centred {
  static constexpr int kZero = ZERO;
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    return less<ZERO>(Type::template stored<N>(b, at));
  }
};

struct Q4_0 : Block<32, 18, 32>, Centred<Q4_0, 8> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned) { return {load_half(b), 0}; }
  template <int N>
  static QC_GGUF_FN Codes<N> stored(const uint8_t* b, unsigned at) {
    return nibbles<N, 2>(b + 2, at);
  }
};

struct Q4_1 : Block<32, 20, 32, true> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned) { return {load_half(b), load_half(b + 2)}; }
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    return nibbles<N, 4>(b + 4, at);
  }
};

struct Q5_0 : Block<32, 22, 32>, Centred<Q5_0, 16> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned) { return {load_half(b), 0}; }
  template <int N>
  static QC_GGUF_FN Codes<N> stored(const uint8_t* b, unsigned at) {
    return join<4>(nibbles<N, 2>(b + 6, at), spread<N>(load32<2>(b + 2) >> at));
  }
};

struct Q5_1 : Block<32, 24, 32, true> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned) { return {load_half(b), load_half(b + 2)}; }
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    return join<4>(nibbles<N, 8>(b + 8, at), spread<N>(load32<4>(b + 4) >> at));
  }
};

struct Q8_0 : Block<32, 34, 32> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned) { return {load_half(b), 0}; }
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    return load<N, 2>(b + 2 + at);
  }
};

struct Q2_K : Block<256, 84, 16, true> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    const int both = b[at / 16];
    return {load_half(b + 80) * float(both & 15), -load_half(b + 82) * float(both >> 4)};
  }
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    return bit_pairs<N, 4>(b + 16, at);
  }
};

struct Q3_K : Block<256, 110, 16> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    const unsigned group = at / 16;
    const int low = b[96 + group % 8] >> (group / 8 * 4) & 15, high = b[104 + group % 4] >> (group / 4 * 2) & 3;
    return {load_half(b + 108) * float((low | high << 4) - 32), 0};
  }
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    return less<4>(join<2>(bit_pairs<N, 2>(b + 32, at), bit_planes<N, 2>(b, at)));
  }
};

// What Q4_K and Q5_K share: a 16-byte head with eight 6-bit scales and minima, and nibbles at the end.
template <int BYTES>
struct SixBitScales : Block<256, BYTES, 32, true> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    const Codes<16> head = load<16, 16>(b);
    const uint32_t a = head.word[1], m = head.word[2], rest = head.word[3];
    const uint32_t scales = at < 128 ? a : (rest & kOnes * 0x0F) | (a >> 2 & kOnes * 0x30);
    const uint32_t minima = at < 128 ? m : (rest >> 4 & kOnes * 0x0F) | (m >> 2 & kOnes * 0x30);
    const unsigned shift = at / 32 % 4 * 8;
    return {half_from_bits(head.word[0] & 0xFFFF) * float(scales >> shift & 63),
            -half_from_bits(head.word[0] >> 16) * float(minima >> shift & 63)};
  }
  template <int N>
  static QC_GGUF_FN Codes<N> low_bits(const uint8_t* b, unsigned at) {
    return field<4>(load<N, 16>(b + (BYTES - 128) + at / 64 * 32 + at % 32), at / 32 % 2 * 4);
  }
};

struct Q4_K : SixBitScales<144> {
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    return low_bits<N>(b, at);
  }
};

struct Q5_K : SixBitScales<176> {
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    return join<4>(low_bits<N>(b, at), bit_planes<N, 16>(b + 16, at));
  }
};

struct Q6_K : Block<256, 210, 16> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    return {load_half(b + 208) * float(static_cast<int8_t>(b[192 + at / 16])), 0};
  }
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    const Codes<N> low = field<4>(load<N, 2>(b + at / 128 * 64 + at % 64), at / 64 % 2 * 4);
    return less<32>(join<4>(low, bit_pairs<N, 2>(b + 128, at)));
  }
};

// Five base-3 digits a byte, as a fraction of 256: in runs of 32 and 16 bytes, then four digits in each of 4.
struct TQ1_0 : Block<256, 54, 256> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned) { return {load_half(b + 52), 0}; }
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    constexpr uint32_t kEven = 0x00FF00FFu;
    Codes<N> out;
    for (int i = 0; i < N / 4; ++i) {
      const unsigned w = at + 4 * i;
      const unsigned start = w < 160 ? w % 32 : w < 240 ? 32 + w % 16 : 48;
      const unsigned digit = w < 160 ? w / 32 : w < 240 ? (w - 160) / 16 : (w - 240) / 4;
      const uint32_t power = static_cast<uint32_t>(0x511B090301ull >> 8 * digit) & 255;
      const uint32_t bytes = load32<2>(b + start);
      const uint32_t even = ((bytes & kEven) * power & kEven) * 3, odd = ((bytes >> 8 & kEven) * power & kEven) * 3;
      out.word[i] = (even >> 8 & kEven) | (odd & ~kEven);
    }
    return less<1>(out);
  }
};

struct TQ2_0 : Block<256, 66, 256> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned) { return {load_half(b + 64), 0}; }
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    return less<1>(bit_pairs<N, 2>(b, at));
  }
};

}  // namespace qc::gguf
