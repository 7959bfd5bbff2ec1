// The 23 GGUF block formats, each described once for host and device. Kernels are templates over a description:
//
//   kWeights, kBytes     the size of a block
//   kGroup               how many consecutive weights share a scale and an offset: at least 16
//   kHasOffset           false if the offset is always zero; if true, no code is negative
//   kAlign               on the device, a block's address is a multiple of this; the host takes any address
//   affine(block, at)    the scale and offset of the group that holds weight `at` of the block
//   codes<N>(block, at)  the signed 8-bit codes of N (8 or 16) weights from `at`, a multiple of N
//   kZero, stored<N>     only in some: the codes before a constant is taken off, which a product can take off once
//   Grid                 only in some: the codebook, of which `codes` can be handed a copy
//   Table, indices<N>    only in some: a `NibbleTable`, and the bytes whose nibbles name its entries
//
// scale * code + offset in float32, fused or not, gives the bits of `gguf.dequantize`, but for the sign of zero.
#pragma once

#include <string_view>

#include "gguf_blocks.h"
#include "gguf_codebook_blocks.h"

// clang-format off
#define QC_GGUF_TYPES(X) \
  X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) \
  X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ4_NL) X(IQ4_XS) \
  X(TQ1_0) X(TQ2_0) X(MXFP4) X(NVFP4)
// clang-format on

namespace qc::gguf {

// Calls `f(Type{})` for the type of that name. False if there is none.
template <class F>
bool visit(std::string_view name, F&& f) {
#define QC_GGUF_VISIT(Type) \
  if (name == #Type) return f(Type{}), true;
  QC_GGUF_TYPES(QC_GGUF_VISIT)
#undef QC_GGUF_VISIT
  return false;
}

// The N (8 or 16) weights from `at` of a block.
template <class Type, int N>
QC_GGUF_FN void decode(const uint8_t* block, unsigned at, float* out) {
  const Affine affine = Type::affine(block, at);
  const Codes<N> codes = Type::template codes<N>(block, at);
  for (int i = 0; i < N; ++i) {
#ifdef __CUDA_ARCH__
    // A byte placed in the mantissa of 2^23: conversion instructions run at an eighth of this speed.
    const float code =
        __uint_as_float(__byte_perm(codes.word[i / 4] ^ kOnes * 128, 0x4B000000u, 0x7440 + i % 4)) - (0x1p23f + 128);
#else
    const float code = static_cast<float>(codes[i]);
#endif
    out[i] = Type::kHasOffset ? affine.scale * code + affine.offset : affine.scale * code;
  }
}

}  // namespace qc::gguf
