// The GGUF block formats whose codes come from a codebook. gguf.h says what a description holds.
#pragma once

#include "gguf_blocks.h"

namespace qc::gguf {

// For formats that are stored eight weights at a time: `Self::eight(block, i, grid)` gives weights 8i to 8i + 7.
template <class Self, class GRID, int BYTES, int GROUP>
struct ByEights : Block<256, BYTES, GROUP> {
  using Grid = GRID;
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at, const uint32_t* grid = Grid::words()) {
    Codes<N> out;
    for (int i = 0; i < N / 8; ++i) {
      const Codes<8> part = Self::eight(b, at / 8 + i, grid);
      out.word[2 * i] = part.word[0];
      out.word[2 * i + 1] = part.word[1];
    }
    return out;
  }
};

// 2s + 1, for the sub-scale s.
QC_GGUF_FN float odd(uint32_t s) { return float(2 * s + 1); }

QC_GGUF_FN uint32_t nibble(const uint8_t* p, unsigned i) { return p[i / 2] >> (i % 2 * 4) & 15; }

// A ternary grid entry moved by 1/8 up or down, in eighths.
QC_GGUF_FN Codes<8> shifted_ternary(const uint32_t* grid, uint32_t index, bool down) {
  Codes<8> out = grid_entry(grid, index);
  for (uint32_t& word : out.word) word = (((word & kOnes * 3) ^ kOnes * 2) << 3) + kOnes * (down ? 0 : 2);
  return less<17>(out);
}

struct IQ1_S : ByEights<IQ1_S, codebook::IQ1_S, 50, 32> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    return {load_half(b) * odd(load16(b + 34 + at / 32 * 2) >> 12 & 7) * 0.125f, 0};
  }
  static QC_GGUF_FN Codes<8> eight(const uint8_t* b, unsigned i, const uint32_t* grid) {
    const uint32_t high = load16(b + 34 + i / 4 * 2);
    return shifted_ternary(grid, b[2 + i] | (high >> (i % 4 * 3) & 7) << 8, high >> 15);
  }
};

struct IQ1_M : ByEights<IQ1_M, codebook::IQ1_S, 56, 16> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    const Codes<8> tail = load<8, 8>(b + 48);
    const uint32_t lo = tail.word[0], hi = tail.word[1];
    const uint32_t d = (lo >> 12 & 0xF) | (lo >> 24 & 0xF0) | (hi >> 4 & 0xF00) | (hi >> 16 & 0xF000);
    return {half_from_bits(d) * odd((at < 128 ? lo : hi) >> (at / 64 % 2 * 16 + at / 16 % 4 * 3) & 7) * 0.125f, 0};
  }
  static QC_GGUF_FN Codes<8> eight(const uint8_t* b, unsigned i, const uint32_t* grid) {
    const uint32_t high = nibble(b + 32, i);
    return shifted_ternary(grid, b[i] | (high & 7) << 8, high >> 3);
  }
};

struct IQ2_XXS : ByEights<IQ2_XXS, codebook::IQ2_XXS, 66, 32> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    return {load_half(b) * odd(load32<2>(b + 6 + at / 32 * 8) >> 28) * 0.125f, 0};
  }
  static QC_GGUF_FN Codes<8> eight(const uint8_t* b, unsigned i, const uint32_t* grid) {
    const uint8_t* group = b + 2 + i / 4 * 8;
    return with_even_signs(grid_entry(grid, group[i % 4]), load32<2>(group + 4) >> (i % 4 * 7));
  }
};

struct IQ2_XS : ByEights<IQ2_XS, codebook::IQ2_XS, 74, 16> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    return {load_half(b) * odd(nibble(b + 66, at / 16)) * 0.125f, 0};
  }
  static QC_GGUF_FN Codes<8> eight(const uint8_t* b, unsigned i, const uint32_t* grid) {
    const uint32_t both = load16(b + 2 + 2 * i);
    return with_even_signs(grid_entry(grid, both & 511), both >> 9);
  }
};

struct IQ2_S : ByEights<IQ2_S, codebook::IQ2_S, 82, 16> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    return {load_half(b) * odd(nibble(b + 74, at / 16)) * 0.125f, 0};
  }
  static QC_GGUF_FN Codes<8> eight(const uint8_t* b, unsigned i, const uint32_t* grid) {
    const uint32_t high = b[66 + i / 4] >> (i % 4 * 2) & 3;
    return with_signs(grid_entry(grid, b[2 + i] | high << 8), b[34 + i]);
  }
};

struct IQ3_XXS : ByEights<IQ3_XXS, codebook::IQ3_XXS, 98, 32> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    return {load_half(b) * odd(load32<2>(b + 66 + at / 32 * 4) >> 28) * 0.25f, 0};
  }
  static QC_GGUF_FN Codes<8> eight(const uint8_t* b, unsigned i, const uint32_t* grid) {
    const uint32_t both = load16(b + 2 + 2 * i), signs = load32<2>(b + 66 + i / 4 * 4) >> (i % 4 * 7);
    return with_even_signs(Codes<8>{{grid[both & 255], grid[both >> 8]}}, signs);
  }
};

struct IQ3_S : ByEights<IQ3_S, codebook::IQ3_S, 110, 32> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    return {load_half(b) * odd(nibble(b + 106, at / 32)), 0};
  }
  static QC_GGUF_FN Codes<8> eight(const uint8_t* b, unsigned i, const uint32_t* grid) {
    const uint32_t both = load16(b + 2 + 2 * i), high = b[66 + i / 4] >> (i % 4 * 2);
    return with_signs(Codes<8>{{grid[(both & 255) | (high & 1) << 8], grid[both >> 8 | (high & 2) << 7]}}, b[74 + i]);
  }
};

// For formats whose runs of 32 weights are 16 bytes of indices into a table: `Self::indices<N>(block, at)` gives the
// bytes that hold those of N weights from `at`.
template <class Self, class TABLE, int WEIGHTS, int BYTES>
struct ByNibbles : Block<WEIGHTS, BYTES, 32> {
  using Table = TABLE;
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    return Table::look_up(Self::template indices<N>(b, at), at / 16 % 2 * 4);
  }
};

struct IQ4_NL : ByNibbles<IQ4_NL, codebook::IQ4_NL, 32, 18> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned) { return {load_half(b), 0}; }
  template <int N>
  static QC_GGUF_FN Codes<N> indices(const uint8_t* b, unsigned at) {
    return load<N, 2>(b + 2 + at % 16);
  }
};

struct IQ4_XS : ByNibbles<IQ4_XS, codebook::IQ4_NL, 256, 136> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    const Codes<8> head = load<8, 8>(b);
    const int low = head.word[1] >> (at / 32 * 4) & 15, high = head.word[0] >> (16 + at / 32 * 2) & 3;
    return {half_from_bits(head.word[0] & 0xFFFF) * float((low | high << 4) - 32), 0};
  }
  template <int N>
  static QC_GGUF_FN Codes<N> indices(const uint8_t* b, unsigned at) {
    return load<N, 8>(b + 8 + at / 32 * 16 + at % 16);
  }
};

// The codes are twice the E2M1 values, under half the E8M0 scale. GGUF reads the scale code 255 as a number.
struct MXFP4 : ByNibbles<MXFP4, codebook::MXFP4, 32, 17> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned) {
    const uint32_t e = b[0];
    return {float_from_bits(e < 2 ? 0x00200000u << e : (e - 1) << 23), 0};
  }
  template <int N>
  static QC_GGUF_FN Codes<N> indices(const uint8_t* b, unsigned at) {
    return load<N, 1>(b + 1 + at % 16);
  }
};

// The same codes, under half an unsigned E4M3 scale whose code 0x7F means zero.
struct NVFP4 : Block<64, 36, 16> {
  static QC_GGUF_FN Affine affine(const uint8_t* b, unsigned at) {
    const uint32_t e = b[at / 16];
    return {e == 0x7F ? 0.0f : half_from_bits((e & 0x7F) << 7) * 128.0f, 0};
  }
  template <int N>
  static QC_GGUF_FN Codes<N> codes(const uint8_t* b, unsigned at) {
    const Codes<8> bytes = load<8, 4>(b + 4 + at / 16 * 8);
    if constexpr (N == 8) {
      return codebook::MXFP4::look_up(bytes, at / 8 % 2 * 4);
    } else {
      const Codes<8> low = codebook::MXFP4::look_up(bytes, 0), high = codebook::MXFP4::look_up(bytes, 4);
      return {{low.word[0], low.word[1], high.word[0], high.word[1]}};
    }
  }
};

}  // namespace qc::gguf
