// The GEMM microkernel: a register tile of rows of A against a packed panel.
#pragma once

#include <cstdint>

namespace qc {

constexpr int kPanel = 32;

// c[r][j] (+)= Σ a[r * a_row + d * a_step] * panel[d][j], for r < rows, d < depth and j < kPanel.
struct Tile {
  const float* a;
  int64_t a_row, a_step;
  const float* panel;
  float* c;
  int64_t c_row;
  int64_t rows, depth;
  bool accumulate;
};

void microkernel(const Tile&);

}  // namespace qc
