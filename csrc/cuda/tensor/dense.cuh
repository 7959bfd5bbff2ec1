// The dense product `a @ b.T`, which every matmul with many tokens ends in, and what its two kernels share.
#pragma once

#include "cuda/tensor/output.cuh"

namespace qc::tensor {

// One value for each row or column, one for all of them (a `step` of 0), or none.
template <class T>
struct Broadcast {
  const T* data = nullptr;
  int step = 1;

  QC_DEVICE T at(int64_t index, T otherwise) const { return data ? data[index * step] : otherwise; }
};

constexpr int kScaleBlock = 128;

// out = (a @ b.T - a_zero * b_sums) * a_scale * b_scale + bias
struct DenseProduct {
  DType dtype;  // of both operands: float16, bfloat16, e4m3fn, e5m2 or int8
  Rows a, b;
  Output out;
  FloatArray bias = Tensor{};
  Broadcast<float> a_scale, b_scale;
  Broadcast<int32_t> a_zero, b_sums;  // int8 only
  // Scales for each 128 terms, [M, blocks] and [N / 128, blocks], which are applied within the sum. Not for bfloat16.
  const float *a_blocks = nullptr, *b_blocks = nullptr;
  int64_t blocks = 0;
};

void multiply_by_warps(const Context&, const DenseProduct&);
void multiply_on_hopper(const Context&, const DenseProduct&);

inline void multiply(const Context& context, const DenseProduct& product) {
  (isa_of(context) == Isa::Hopper ? multiply_on_hopper : multiply_by_warps)(context, product);
}

// Calls `f(operand type, promoted)`. A promoted kernel adds the sums over each line into float32: for block scales,
// because FP8 tensor cores keep only 14 bits, or because int32 could overflow.
template <class F>
void with_variant(const DenseProduct& p, F&& f) {
  const auto either = [&](auto type, bool promoted) {
    promoted ? f(type, std::true_type{}) : f(type, std::false_type{});
  };
  switch (p.dtype) {
    case DType::E4M3FN:
      return f(E4M3FN{}, std::true_type{});
    case DType::E5M2:
      return f(E5M2{}, std::true_type{});
    case DType::I8:
      return either(int8_t{}, p.blocks || p.a.bytes >= 1 << 17);
    case DType::F16:
      return either(f16{}, p.blocks);
    case DType::BF16:
      return f(bf16{}, std::false_type{});
    default:
      fail("tensor cores do not take this dtype");
  }
}

// The block scales along one row of `a` or of `b`, which is clamped to the operand.
struct BlockScales {
  const float* data;

  static QC_DEVICE BlockScales of_a(const DenseProduct& p, int64_t row) {
    return {p.a_blocks + min(row, p.a.count - 1) * p.blocks};
  }
  static QC_DEVICE BlockScales of_b(const DenseProduct& p, int64_t row) {
    return {p.b_blocks + min(row, p.b.count - 1) / kScaleBlock * p.blocks};
  }
  // That of the `step`th line of elements of type T.
  template <class T>
  QC_DEVICE float at(unsigned step) const {
    return __ldg(data + step / unsigned(sizeof(T)));
  }
};

struct Place {
  int row, column;
};

// The place of a tile of the output. Tiles go down bands of Band rows, so that those under way share operands in L2.
template <int Band>
QC_DEVICE Place place_of(int tile, int rows, int columns) {
  const int top = tile / columns / Band * Band, height = min(Band, rows - top), rest = tile - top * columns;
  return {top + rest % height, rest / height};
}

// What the last step needs to know of a row and of a column.
struct RowTerms {
  float scale = 0;
  int32_t zero = 0;

  RowTerms() = default;
  QC_DEVICE RowTerms(const DenseProduct& p, int64_t row) {
    if (row < p.a.count) scale = p.a_scale.at(row, 1), zero = p.a_zero.at(row, 0);
  }
};

struct ColumnTerms {
  float scale = 0, bias = 0;

  ColumnTerms() = default;
  QC_DEVICE ColumnTerms(const DenseProduct& p, int64_t column) {
    if (column >= p.b.count) return;
    scale = p.b_scale.at(column, 1);
    if (p.bias.data) bias = p.bias.load<1>(column).at[0];
  }
};

// The terms of a tile's columns, in shared memory.
template <int Width>
struct alignas(16) ColumnTable {
  float scale[Width], bias[Width];

  QC_DEVICE void set(int i, const ColumnTerms& terms) { scale[i] = terms.scale, bias[i] = terms.bias; }
};

// Scales a warp's 16 x 2N sums, and calls `store(run, values)` for each run of 32 columns, with this lane's values in
// each of its two rows. The first column is entry `entry` of the table.
template <class S, int N, int Width, class Store>
QC_DEVICE void finish(const S (&sums)[N], const RowTerms (&rows)[2], const ColumnTable<Width>& table, int entry,
                      Store&& store) {
  const int own = lane_id() % 4 * 2;
#pragma unroll
  for (int run = 0; run < N / 16; ++run) {
    float values[2][8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int at = own + 32 * run + i / 2 * 8 + i % 2;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = sums[16 * run + i / 2 * 4 + 2 * half + i % 2];
        values[half][i] = fmaf(sum * rows[half].scale, table.scale[entry + at], table.bias[entry + at]);
      }
    }
    store(run, values);
  }
}

// A warp's sums from `column` on, less the zero points' share, which is taken out before they are rounded.
template <class T, class S, int N>
QC_DEVICE void as_floats(const DenseProduct& p, const S (&sums)[N], const RowTerms (&rows)[2], int64_t column,
                         float (&out)[N]) {
  if (std::is_same_v<T, int8_t> && p.a_zero.data) {
    const int last = min(p.b.count - 1 - column, int64_t{2 * N});
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int32_t b_sum = __ldg(p.b_sums.data + column + min(i / 4 * 8 + i % 2 + lane_id() % 4 * 2, last));
      out[i] = int64_t(sums[i]) - int64_t{rows[i / 2 % 2].zero} * b_sum;
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = sums[i];
  }
}

// Stores 32 columns from `column` on, straight from registers. This lane's first row is `row`.
QC_DEVICE void store_run(const DenseProduct& p, int64_t row, int64_t column, const float (&values)[2][8]) {
  const int columns = min(p.b.count - column, int64_t{32});
#pragma unroll
  for (int half = 0; half < 2; ++half, row += 8) {
    p.out.store_row(row * p.b.count + column, row < p.a.count ? columns : 0, p.b.count % 8 == 0, values[half]);
  }
}

}  // namespace qc::tensor
