// One AWQ layer: decoding it, and multiplying by it.
#pragma once

#include "common/call.h"

namespace qc {

class AwqLayer {
 public:
  // The rows of a GEMM's result are padded to a multiple of this.
  static constexpr int kTileN = 128;

  // `expert` indexes the leading axis of tensors that have one.
  AwqLayer(Tensor weight, Tensor scales, Tensor zeros, int64_t expert = 0);

  int64_t inputs() const { return k_; }
  int64_t outputs() const { return 8 * words_; }
  int64_t padded_outputs() const { return ceil_div(outputs(), kTileN) * kTileN; }

  // `count` rows of W from `first`, and the columns of an N tile that exist, as float32 in rows of `row_stride`.
  // Each 32 columns lie `panel_stride` after those before.
  void decode(int64_t first, int64_t count, int64_t n_tile, float* out, int64_t row_stride, int64_t panel_stride) const;

  // y[rows][padded_outputs] = x[rows][inputs] @ W. What lands in the padding is zero.
  void multiply(const Context&, const float* x, int64_t rows, float* y) const;

 private:
  void multiply_decoded(const float* x, int64_t rows, float* y, int64_t n_tile) const;
  void multiply_packed(const float* x, int64_t rows, float* y, int64_t begin, int64_t end) const;

  const uint32_t *weight_, *zeros_;
  Tensor scales_;
  int64_t k_, words_, group_size_, first_scale_;
};

}  // namespace qc
