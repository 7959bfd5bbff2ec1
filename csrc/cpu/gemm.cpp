#include "cpu/gemm.h"

#include "cpu/microkernel.h"

namespace qc {
namespace {

// Up to this many rows of A, dot products beat a panel that is mostly padding.
constexpr int kSmallM = 6;
// A task takes this many rows of B, against this many panels of A.
constexpr int kNc = 48, kPanels = 8;

struct Gemm {
  const Context& context;
  int64_t m, n, k;
  Operand a, b;
  Tensor bias, out;

  // Stores up to kNc sums of one row of the result.
  void epilogue(int64_t row, int64_t column, int64_t count, float* sums) const {
    if (bias) {
      float terms[kNc];
      read_floats(bias, column, count, terms);
      for (int64_t i = 0; i < count; ++i) sums[i] += terms[i];
    }
    write_floats(sums, count, out, row * n + column);
  }

  void by_dots() const {
    const int64_t padded = ceil_div(k, kChunk) * kChunk;
    float* x = context.scratch<float>(m * padded);
    for (int64_t row = 0; row < m; ++row) {
      a(row, 0, k, x + row * padded);
      std::fill(x + row * padded + k, x + (row + 1) * padded, 0.0f);
    }
    parallel_for(context, n, kNc, [&](int64_t begin, int64_t end) {
      alignas(64) float decoded[kKc];
      float sums[kSmallM][kNc];
      for (int64_t column = begin; column < end; ++column) {
        Floats totals[kSmallM] = {};
        for (int64_t first = 0; first < k; first += kKc) {
          const int64_t count = std::min<int64_t>(kKc, k - first), whole = std::min<int64_t>(kKc, padded - first);
          b(column, first, count, decoded);
          std::fill(decoded + count, decoded + whole, 0.0f);
          for (int64_t row = 0; row < m; ++row) totals[row] += dot(x + row * padded + first, decoded, whole);
        }
        for (int64_t row = 0; row < m; ++row) sums[row][column - begin] = lane_sum(totals[row]);
      }
      for (int64_t row = 0; row < m; ++row) epilogue(row, begin, end - begin, sums[row]);
    });
  }

  static Floats dot(const float* x, const float* w, int64_t count) {
    Floats sums[4] = {};
    for (int64_t at = 0; at < count; at += 4 * kLanes) {
      QC_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += load(x + at + i * kLanes) * load(w + at + i * kLanes);
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // Rows of A from `top`, transposed into [k][kPanel], with zeros for those past the end.
  void pack_panel(int64_t top, float* panel) const {
    float decoded[kKc];
    for (int64_t first = 0; first < k; first += kKc) {
      const int64_t count = std::min<int64_t>(kKc, k - first);
      for (int lane = 0; lane < kPanel; ++lane) {
        if (top + lane < m) a(top + lane, first, count, decoded);
        for (int64_t i = 0; i < count; ++i) panel[(first + i) * kPanel + lane] = top + lane < m ? decoded[i] : 0;
      }
    }
  }

  void macrokernel(int64_t top, int64_t rows, const float* panels, int64_t begin, int64_t end) const {
    constexpr int kStride = kKc + 16;  // so that the rows fall in different cache sets
    alignas(64) float decoded[kNc][kStride], sums[kPanels][kNc][kPanel];
    for (int64_t first = 0; first < k; first += kKc) {
      const int64_t count = std::min<int64_t>(kKc, k - first);
      for (int64_t column = begin; column < end; ++column) b(column, first, count, decoded[column - begin]);
      for (int64_t p = 0; p * kPanel < rows; ++p) {
        const float* panel = panels + (p * k + first) * kPanel;
        microkernel({decoded[0], kStride, 1, panel, sums[p][0], kPanel, end - begin, count, first > 0});
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      float line[kNc];
      for (int64_t i = 0; i < end - begin; ++i) line[i] = sums[row / kPanel][i][row % kPanel];
      epilogue(top + row, begin, end - begin, line);
    }
  }

  void by_panels() const {
    float* panels = context.scratch<float>(std::min<int64_t>(kPanels, ceil_div(m, kPanel)) * k * kPanel);
    for (int64_t top = 0; top < m; top += kPanels * kPanel) {
      const int64_t rows = std::min<int64_t>(kPanels * kPanel, m - top);
      parallel_for(context, ceil_div(rows, kPanel), 1,
                   [&](int64_t p, int64_t) { pack_panel(top + p * kPanel, panels + p * k * kPanel); });
      parallel_for(context, n, kNc, [&](int64_t begin, int64_t end) { macrokernel(top, rows, panels, begin, end); });
    }
  }
};

}  // namespace

void gemm(const Context& context, int64_t k, Operand a, Operand b, Tensor bias, Tensor out) {
  const Gemm work{context, out.size(0), out.size(1), k, a, b, bias, out};
  work.m <= kSmallM ? work.by_dots() : work.by_panels();
}

}  // namespace qc
