// The epilogue's direct stores, from accumulator registers to a tensor whose dtype is known only at run time.
#pragma once

#include "cuda/tensor/mma.cuh"
#include "cuda/vectors.cuh"

namespace qc::tensor {

using cuda::FloatArray, cuda::Floats, cuda::narrow;

// Eight values rounded to float16 or bfloat16. The compiler would make a branch of this choice.
QC_DEVICE Fragment pack(DType dtype, const float (&values)[8]) {
  Fragment f;
  for (int i = 0; i < 4; ++i) {
    asm("{ .reg .pred half; setp.ne.b32 half, %3, 0; cvt.rn.bf16x2.f32 %0, %2, %1; @half cvt.rn.f16x2.f32 %0, %2, %1; }"
        : "=&r"(f.word[i])
        : "f"(values[2 * i]), "f"(values[2 * i + 1]), "r"(int(dtype == DType::F16)));
  }
  return f;
}

// Lane t of each quad gets word t of all four lanes.
QC_DEVICE void transpose_quad(Fragment& f) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane_id() & bit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const uint32_t received = __shfl_xor_sync(kFullMask, upper ? f.word[i] : f.word[i + bit], bit);
      f.word[i] = upper ? received : f.word[i];
      f.word[i + bit] = upper ? f.word[i + bit] : received;
    }
  }
}

// A tensor of float16, bfloat16 or float32.
struct Output : FloatArray {
  Output(const Tensor& tensor) : FloatArray(tensor) {}
  Output(void* data, DType dtype) : FloatArray(Tensor{data, dtype}) {}

  QC_DEVICE void store_one(int64_t index, float value) const { store<1>(index, {value}); }

  // Stores the first `count` of four values from `index` on. If `aligned`, `index` and `count` are multiples of 4.
  QC_DEVICE void store_four(int64_t index, int count, bool aligned, const Floats<4>& values) const {
    const auto [a, b, c, d] = values.at;
    if (__builtin_expect(!aligned, 0)) {
#pragma unroll 1
      for (int i = 0; i < min(count, 4); ++i) store_one(index + i, i == 0 ? a : i == 1 ? b : i == 2 ? c : d);
    } else if (__builtin_expect(dtype == DType::F32, 0)) {
      static_cast<float4*>(data)[index / 4] = {a, b, c, d};
    } else {
      const Fragment packed = pack(dtype, {a, b, c, d});
      static_cast<uint2*>(data)[index / 4] = {packed.word[0], packed.word[1]};
    }
  }

  // Stores 32 columns of one row of a GEMM from `index` on, or the first `columns` if that is less. All lanes call
  // it, each with its eight values of that row. If `whole_chunks`, `index` and `columns` are multiples of 8.
  QC_DEVICE void store_row(int64_t index, int columns, bool whole_chunks, const float (&values)[8]) const {
    const int t = lane_id() % 4;
    if (dtype == DType::F32) {
      float* out = static_cast<float*>(data) + index + 2 * t;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i / 2 * 8 + i % 2 < columns - 2 * t) out[i / 2 * 8 + i % 2] = values[i];
      }
      return;
    }
    Fragment chunk = pack(dtype, values);
    transpose_quad(chunk);
    uint16_t* out = static_cast<uint16_t*>(data) + index + 8 * t;
    if (whole_chunks) {
      if (8 * t < columns) *reinterpret_cast<uint4*>(out) = bit_cast<uint4>(chunk);
      return;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i < columns - 8 * t) out[i] = chunk.word[i / 2] >> (i % 2 * 16);
    }
  }
};

}  // namespace qc::tensor
