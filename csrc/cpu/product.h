// A @ B.T in float32, for operands in any format that can be decoded a piece of a row at a time.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace qc {

// A piece is a whole row, or starts at a multiple of this and is at most this long. Every format's block divides it.
constexpr int kPiece = 256;

// Writes `count` values of a row, from the column `first`: (row, first, count, out).
using Operand = Callback<int64_t, int64_t, int64_t, float*>;

struct FloatMatrix {
  Tensor values;
  void operator()(int64_t row, int64_t first, int64_t count, float* out) const {
    read_floats(values, row * values.size(1) + first, count, out);
  }
};

// out[M,N] = A[M,k] @ B[N,k].T + bias, where the bias is optional.
void product(const Context&, int64_t k, Operand a, Operand b, Tensor bias, Tensor out);

}  // namespace qc
