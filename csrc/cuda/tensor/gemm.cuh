// The GEMM `a @ b.T`, which every matmul with many tokens ends in: its parameters, tile order and epilogue.
#pragma once

#include <span>

#include "cuda/tensor/epilogue.cuh"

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
struct GemmParams {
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

// Chooses among the three kernels below, and their tiles.
void gemm(const Context&, const GemmParams&);

void gemm_sm80(const Context&, const GemmParams&);

// CTAs of 128 rows of `a` and `width` of `b`, which are `paired` along M or not.
struct WideTiles {
  int width;
  bool paired;
};

// The widths that there are kernels for, the widest first.
std::span<const int> tile_widths(const GemmParams&);
void gemm_sm90(const Context&, const GemmParams&, const WideTiles&);

// CTAs of `tokens` rows of `a` (16, 32 or 64) and `rows` of `b` (a multiple of 8, up to 64), in clusters that split K.
struct SwappedTiles {
  int tokens, rows, split_k;
};

constexpr int swapped_ctas_per_sm(int tokens) { return tokens == 16 ? 3 : tokens == 32 ? 2 : 1; }

void gemm_swapped_sm90(const Context&, const GemmParams&, const SwappedTiles&);

// How K tiles are added up.
enum class Sum {
  Plain,     // in the tensor cores' accumulators
  Promoted,  // in float32, because FP8 tensor cores keep only 14 bits, or because int32 could overflow
  Scaled     // in float32, under block scales
};

// Calls `f<operand type, Sum>()`.
template <class F>
void with_variant(const GemmParams& p, F&& f) {
  const auto unless_scaled = [&]<class T, Sum Kind>() {
    p.blocks ? f.template operator()<T, Sum::Scaled>() : f.template operator()<T, Kind>();
  };
  switch (p.dtype) {
    case DType::E4M3FN:
      return unless_scaled.template operator()<E4M3FN, Sum::Promoted>();
    case DType::E5M2:
      return unless_scaled.template operator()<E5M2, Sum::Promoted>();
    case DType::I8:
      if (p.a.bytes >= 1 << 17) return unless_scaled.template operator()<int8_t, Sum::Promoted>();
      return unless_scaled.template operator()<int8_t, Sum::Plain>();
    case DType::F16:
      return unless_scaled.template operator()<f16, Sum::Plain>();
    case DType::BF16:
      return f.template operator()<bf16, Sum::Plain>();
    default:
      fail("tensor cores do not take this dtype");
  }
}

// The block scales along one row of `a` or of `b`, which is clamped to the operand.
struct BlockScales {
  const float* data;

  static QC_DEVICE BlockScales of_a(const GemmParams& p, int64_t row) {
    return {p.a_blocks + min(row, p.a.count - 1) * p.blocks};
  }
  static QC_DEVICE BlockScales of_b(const GemmParams& p, int64_t row) {
    return {p.b_blocks + min(row, p.b.count - 1) / kScaleBlock * p.blocks};
  }
  // That of a K tile, which is 128 bytes of elements of type T.
  template <class T>
  QC_DEVICE const float& at(unsigned k_tile) const {
    return data[k_tile / unsigned(sizeof(T))];
  }
};

struct TileCoord {
  int row, column;
};

// The threadblock swizzle: tiles go down groups of GroupM rows, so that CTAs that run together share operands in L2.
template <int GroupM>
QC_DEVICE TileCoord swizzled_tile(int tile, int rows, int columns) {
  const int top = tile / columns / GroupM * GroupM, height = min(GroupM, rows - top), rest = tile - top * columns;
  return {top + rest % height, rest / height};
}

// What the epilogue needs to know of a row and of a column.
struct RowEpilogue {
  float scale = 0;
  int32_t zero = 0;

  RowEpilogue() = default;
  QC_DEVICE RowEpilogue(const GemmParams& p, int64_t row) {
    if (row < p.a.count) scale = p.a_scale.at(row, 1), zero = p.a_zero.at(row, 0);
  }
};

struct ColumnEpilogue {
  float scale = 0, bias = 0;

  ColumnEpilogue() = default;
  QC_DEVICE ColumnEpilogue(const GemmParams& p, int64_t column) {
    if (column >= p.b.count) return;
    scale = p.b_scale.at(column, 1);
    if (p.bias.data) bias = p.bias.load<1>(column).at[0];
  }
};

// The scales and biases of a tile's columns, in shared memory.
template <int Width>
struct alignas(16) EpilogueVectors {
  float scale[Width], bias[Width];

  QC_DEVICE void set(int i, const ColumnEpilogue& terms) { scale[i] = terms.scale, bias[i] = terms.bias; }
};

// Scales a warp's 16 x 2N accumulators, and calls `store(subtile, values)` for each subtile of 32 columns, with this
// lane's values in each of its two rows. The first column is entry `entry` of `vectors`. Without `Scale` only the
// biases are added.
template <bool Scale = true, class S, int N, int Width, class Store>
QC_DEVICE void epilogue(const S (&acc)[N], const RowEpilogue (&rows)[2], const EpilogueVectors<Width>& vectors,
                        int entry, Store&& store) {
  const int own = lane_id() % 4 * 2;
#pragma unroll
  for (int subtile = 0; subtile < N / 16; ++subtile) {
    float values[2][8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int at = own + 32 * subtile + i / 2 * 8 + i % 2;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = acc[16 * subtile + i / 2 * 4 + 2 * half + i % 2];
        values[half][i] = Scale ? fmaf(sum * rows[half].scale, vectors.scale[entry + at], vectors.bias[entry + at])
                                : sum + vectors.bias[entry + at];
      }
    }
    store(subtile, values);
  }
}

// A warp's accumulators from `column` on, less the zero-point correction, which is made before they are rounded.
template <class T, class S, int N>
QC_DEVICE void as_floats(const GemmParams& p, const S (&acc)[N], const RowEpilogue (&rows)[2], int64_t column,
                         float (&out)[N]) {
  if (std::is_same_v<T, int8_t> && p.a_zero.data) {
    const int last = min(p.b.count - 1 - column, int64_t{2 * N});
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int32_t b_sum = __ldg(p.b_sums.data + column + min(i / 4 * 8 + i % 2 + lane_id() % 4 * 2, last));
      out[i] = int64_t(acc[i]) - int64_t{rows[i / 2 % 2].zero} * b_sum;
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) out[i] = acc[i];
  }
}

// Stores 32 columns from `column` on, straight from registers. This lane's first row is `row`.
QC_DEVICE void store_subtile(const GemmParams& p, int64_t row, int64_t column, const float (&values)[2][8]) {
  const int columns = min(p.b.count - column, int64_t{32});
#pragma unroll
  for (int half = 0; half < 2; ++half, row += 8) {
    p.out.store_row(row * p.b.count + column, row < p.a.count ? columns : 0, p.b.count % 8 == 0, values[half]);
  }
}

}  // namespace qc::tensor
