// The GEMM A @ B.T in float32, for operands in any format that can be decoded a part of a row at a time.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace qc {

// The cache block along K, which every format's block divides. An operand is asked for a whole row, or for one of
// these.
constexpr int kKc = 256;

// Writes `count` values of a row, from the column `first`: (row, first, count, out).
using Operand = Callback<int64_t, int64_t, int64_t, float*>;

struct FloatMatrix {
  Tensor values;
  void operator()(int64_t row, int64_t first, int64_t count, float* out) const {
    read_floats(values, row * values.size(1) + first, count, out);
  }
};

// out[M,N] = A[M,k] @ B[N,k].T + bias, where the bias is optional.
void gemm(const Context&, int64_t k, Operand a, Operand b, Tensor bias, Tensor out);

}  // namespace qc
