#include "cpu/microkernel.h"

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace qc {
namespace {

// `Rows` rows by two vectors, summed in registers.
template <int Lanes, int Rows>
QC_INLINE void multiply_rows(const Tile& tile, int64_t row) {
  using V = Vector<float, Lanes>;
  const int64_t a_row = tile.a_row, a_step = tile.a_step;
  for (int column = 0; column < kPanel; column += 2 * Lanes) {
    V sums[Rows][2] = {};
    const float *a = tile.a + row * a_row, *panel = tile.panel + column;
    for (int64_t d = tile.depth; d > 0; --d, a += a_step, panel += kPanel) {
      const V left = read<V>(panel), right = read<V>(panel + Lanes);
      QC_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][0] += a[r * a_row] * left, sums[r][1] += a[r * a_row] * right;
    }
    QC_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) {
      float* c = tile.c + (row + i / 2) * tile.c_row + column + i % 2 * Lanes;
      write(c, tile.accumulate ? read<V>(c) + sums[i / 2][i % 2] : sums[i / 2][i % 2]);
    }
  }
}

template <int Lanes, int... Rows>
QC_INLINE void multiply_all(const Tile tile) {
  int64_t row = 0;
  const auto take = [&]<int Count>() QC_LAMBDA {
    for (; row + Count <= tile.rows; row += Count) multiply_rows<Lanes, Count>(tile, row);
  };
  (take.template operator()<Rows>(), ...);
}

#ifdef __AVX2__
__attribute__((target("avx512f"))) void microkernel_avx512(const Tile& tile) { multiply_all<16, 8, 4, 1>(tile); }
#endif

}  // namespace

void microkernel(const Tile& tile) {
#ifdef __AVX2__
  if (avx512_enabled()) return microkernel_avx512(tile);
#endif
  multiply_all<kLanes, 6, 2, 1>(tile);
}

}  // namespace qc
