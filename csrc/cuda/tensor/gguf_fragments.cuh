// GGUF weights, from blocks in shared memory to the pairs of 16 bits that an MMA takes.
#pragma once

#include "cuda/gguf_staging.cuh"
#include "cuda/tensor/epilogue.cuh"

namespace qc::tensor {

// The power of two by which a row of weights is kept in float16's range. The first one suits real weights. A row that
// it does not suit gets another, and must be multiplied again.
struct Float16Range {
  float factor = 16, bound = 0;

  QC_DEVICE gguf::Affine apply(gguf::Affine affine) {
    affine = {affine.scale * factor, affine.offset * factor};
    bound = fmaxf(bound, fmaf(fabsf(affine.scale), 128, fabsf(affine.offset)));
    return affine;
  }

  // The lanes of a quad share the row. True if the factor has changed.
  QC_DEVICE bool adjust() {
    for (int bit = 1; bit <= 2; bit *= 2) bound = fmaxf(bound, __shfl_xor_sync(kFullMask, bound, bit));
    if (bound == 0 || (bound >= 0x1p-7f && bound <= 65504)) return false;
    factor *= power_of_two(min(14 - (int(bit_cast<uint32_t>(bound) >> 23) - 127), 100));
    return true;
  }
};

// 64 consecutive weights of a row, on their way to float16 or bfloat16.
template <class Type, class T>
class WeightRun {
 public:
  // `first` is the block that holds the weight `column` of a K tile, a multiple of 64.
  QC_DEVICE WeightRun(const uint8_t* first, unsigned column, Float16Range& range) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint8_t* block = first + 16 * i / Type::kWeights * Type::kBytes;
      const unsigned at = (column | 16 * i) % Type::kWeights;
      if constexpr (requires { Type::kZero; }) {
        bytes_[i] = Type::template stored<16>(block, at);
      } else {
        bytes_[i] = cuda::staged_codes<Type>(block, at);
        for (uint32_t& word : bytes_[i].word) word ^= gguf::kOnes * kBias;
      }
      if (16 * i % Type::kGroup) {
        affines_[i] = affines_[i - 1];
      } else {
        affines_[i] = std::is_same_v<T, f16> ? range.apply(Type::affine(block, at)) : Type::affine(block, at);
      }
    }
  }

  // The `part`th 16 weights, as 8 pairs. Each byte is first placed in the mantissa of a power of two. bfloat16 is
  // rounded once, from float32, and float16 has the bits to be worked out in pairs.
  QC_DEVICE void dequantize(int part, uint32_t* pairs) const {
    const gguf::Affine affine = affines_[part];
    const __half2 both = __floats2half2_rn(affine.scale, affine.offset), scale = __low2half2(both);
    for (int i = 0; i < 8; ++i) {
      const uint32_t word = bytes_[part].word[i / 2];
      if constexpr (std::is_same_v<T, f16>) {
        const __half2 placed = bit_cast<__half2>(__byte_perm(word, 0x64646464, i % 2 ? 0x4342 : 0x4140));
        const __half2 code = __hsub2(placed, __float2half2_rn(1024 + kBias));
        pairs[i] =
            bit_cast<uint32_t>(Type::kHasOffset ? __hfma2(code, scale, __high2half2(both)) : __hmul2(code, scale));
      } else {
        const auto weight = [&](int byte) {
          const float code = __uint_as_float(__byte_perm(word, 0x4B000000u, 0x7440 + byte)) - (0x1p23f + kBias);
          return Type::kHasOffset ? fmaf(code, affine.scale, affine.offset) : code * affine.scale;
        };
        pairs[i] = narrow<T>(weight(i % 2 * 2), weight(i % 2 * 2 + 1));
      }
    }
  }

 private:
  // The codes are held as unsigned bytes, which are too large by this.
  static constexpr int kBias = [] {
    if constexpr (requires { Type::kZero; }) {
      return Type::kZero;
    } else {
      return Type::kHasOffset ? 0 : 128;
    }
  }();

  gguf::Codes<16> bytes_[4];
  gguf::Affine affines_[4];
};

}  // namespace qc::tensor
