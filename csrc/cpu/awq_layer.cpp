#include "cpu/awq_layer.h"

#include "cpu/microkernel.h"
#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace qc {
namespace {

constexpr int kTileN = AwqLayer::kTileN, kTileWords = kTileN / 8;
// Up to this many rows, multiplying by the packed weights beats decoding them first.
constexpr int kSmallM = 24;
// The packed GEMM takes this many rows of W at a time, across up to this many N tiles.
constexpr int kDepth = 32, kTilesPerTask = 8;
// The bits of 2^23, whose mantissa holds an integer as it is.
constexpr uint32_t kInteger = 0x4b000000;

constexpr int column_of(int nibble) { return nibble % 4 * 2 + nibble / 4; }

// The eight codes of a word, in the order of their columns.
QC_INLINE void unpack_word(uint32_t word, Floats* out) {
  static constexpr uint32_t kShifts[8] = {0, 16, 4, 20, 8, 24, 12, 28};
  using Words = Vector<uint32_t, kLanes>;
  QC_UNROLL
  for (int i = 0; i < 8 / kLanes; ++i) {
    out[i] =
        __builtin_convertvector(bit_cast<Ints>((Words{} + word) >> read<Words>(kShifts + i * kLanes) & 15), Floats);
  }
}

// An N tile's values by nibble, then by word, which is the order that masking a vector of words gives.
using Planes = float[8][kTileWords];

// Up to kDepth rows of W in one group, by one N tile, against some rows of x.
struct Packed {
  const uint32_t* weight;
  int64_t words, depth, ahead;
  // Nibble i is masked where it lies in its half of the word, so it is 16^(i % 4) too large, as are `zeros`, which are
  // also offset by 2^23. `scales` are too small by the same factor.
  const Planes *zeros, *scales;
  const float (*x)[kDepth];
  Planes* sums;
};

template <int Lanes, int Rows>
QC_INLINE void add_rows(const Packed& p, int row) {
  using V = Vector<float, Lanes>;
  using Words = Vector<uint32_t, Lanes>;
  for (int word = 0; word < kTileWords; word += Lanes) {
    for (int half = 0; half < 2; ++half) {
      V sums[Rows][4] = {};
      const uint32_t* weight = p.weight + word;
      const Words shift = Words{} + 16 * half;
      const int64_t ahead = row == 0 && word == 0 && half == 0 ? p.ahead : 0;
      for (int64_t d = 0; d < p.depth; ++d, weight += p.words) {
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(weight) + ahead), 0, 2);
        const Words codes = Lanes > 4 ? read<Words>(weight) >> shift : read<Words>(weight) >> 16 * half;
        QC_UNROLL
        for (int i = 0; i < 4; ++i) {
          const V value = bit_cast<V>((codes & 15u << 4 * i) | kInteger) - read<V>((*p.zeros)[4 * half + i] + word);
          QC_UNROLL
          for (int r = 0; r < Rows; ++r) sums[r][i] += p.x[row + r][d] * value;
        }
      }
      QC_UNROLL
      for (int i = 0; i < 4; ++i) {
        const V scale = read<V>((*p.scales)[4 * half + i] + word);
        QC_UNROLL
        for (int r = 0; r < Rows; ++r) {
          float* total = p.sums[row + r][4 * half + i] + word;
          write(total, read<V>(total) + sums[r][i] * scale);
        }
      }
    }
  }
}

template <int Lanes, int... Rows>
QC_INLINE void add_all(const Packed p, int rows) {
  int row = 0;
  const auto take = [&]<int Count>() QC_LAMBDA {
    for (; row + Count <= rows; row += Count) add_rows<Lanes, Count>(p, row);
  };
  (take.template operator()<Rows>(), ...);
}

#ifdef __AVX2__
__attribute__((target("avx512f"))) void add_avx512(const Packed& p, int rows) { add_all<16, 5, 4, 3, 2, 1>(p, rows); }
#endif

void add_packed(const Packed& p, int rows) {
#ifdef __AVX2__
  if (avx512_enabled()) return add_avx512(p, rows);
#endif
  add_all<kLanes, 3, 2, 1>(p, rows);
}

// An N tile of one group's zeros and scales, as `Packed` holds them.
void to_planes(const uint32_t* zeros, const float* scales, Planes& zero_planes, Planes& scale_planes) {
  QC_UNROLL
  for (int i = 0; i < 8; ++i) {
    QC_UNROLL
    for (int word = 0; word < kTileWords; word += kLanes) {
      write(zero_planes[i] + word,
            (read<Vector<uint32_t, kLanes>>(zeros + word) >> i / 4 * 16 & 15u << i % 4 * 4) | kInteger);
      Floats plane;
      QC_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) plane[lane] = scales[8 * (word + lane) + column_of(i)];
      store(scale_planes[i] + word, plane * power_of_two(-4 * (i % 4)));
    }
  }
}

}  // namespace

AwqLayer::AwqLayer(Tensor weight, Tensor scales, Tensor zeros, int64_t expert)
    : scales_(scales), k_(weight.size(weight.ndim - 2)), words_(weight.size(weight.ndim - 1)) {
  const int64_t groups = scales.size(scales.ndim - 2);
  weight_ = weight.as<uint32_t>() + expert * k_ * words_;
  zeros_ = zeros.as<uint32_t>() + expert * groups * words_;
  group_size_ = k_ / groups;
  first_scale_ = expert * groups * outputs();
}

void AwqLayer::decode(int64_t first, int64_t count, int64_t n_tile, float* out, int64_t row_stride,
                      int64_t panel_stride) const {
  constexpr int kParts = 8 / kLanes;
  const int64_t start = n_tile * kTileWords, words = std::min<int64_t>(kTileWords, words_ - start);
  for (int64_t row = first, last = first + count; row < last;) {
    const int64_t group = row / group_size_, stop = std::min(last, (group + 1) * group_size_);
    float scales[kTileN];
    Floats zeros[kTileWords][kParts];
    read_floats(scales_, first_scale_ + 8 * (group * words_ + start), 8 * words, scales);
    for (int word = 0; word < words; ++word) unpack_word(zeros_[group * words_ + start + word], zeros[word]);
    for (; row < stop; ++row, out += row_stride) {
      const uint32_t* weight = weight_ + row * words_ + start;
      prefetch(weight, 8 * words_ * sizeof(uint32_t));
      for (unsigned word = 0; word < words; ++word) {
        Floats codes[kParts];
        unpack_word(weight[word], codes);
        QC_UNROLL
        for (int i = 0; i < kParts; ++i) {
          const Floats values = (codes[i] - zeros[word][i]) * load(scales + 8 * word + i * kLanes);
          store(out + word / 4 * panel_stride + word % 4 * 8 + i * kLanes, values);
        }
      }
    }
  }
}

void AwqLayer::multiply_decoded(const float* x, int64_t rows, float* y, int64_t n_tile) const {
  constexpr int kPanels = kTileN / kPanel, kRowsOfW = 128;
  alignas(64) float panels[kPanels][kRowsOfW][kPanel];
  if ((n_tile + 1) * kTileN > outputs()) memset(panels, 0, sizeof panels);
  for (int64_t first = 0; first < k_; first += kRowsOfW) {
    const int64_t depth = std::min<int64_t>(kRowsOfW, k_ - first);
    decode(first, depth, n_tile, &panels[0][0][0], kPanel, kRowsOfW * kPanel);
    for (int p = 0; p < kPanels; ++p) {
      float* c = y + n_tile * kTileN + p * kPanel;
      microkernel({x + first, k_, 1, panels[p][0], c, padded_outputs(), rows, depth, first > 0});
    }
  }
}

void AwqLayer::multiply_packed(const float* x, int64_t rows, float* y, int64_t begin, int64_t end) const {
  alignas(64) Planes sums[kTilesPerTask][kSmallM], zeros[kTilesPerTask], scales[kTilesPerTask];
  float inputs[kSmallM][kDepth];
  const int64_t n_tiles = end - begin, ahead = kDepth * words_ * sizeof(uint32_t);
  for (int s = 0; s < n_tiles; ++s) memset(sums[s], 0, rows * sizeof(Planes));
  for (int64_t group = 0; group < k_ / group_size_; ++group) {
    for (int s = 0; s < n_tiles; ++s) {
      const int64_t word = group * words_ + (begin + s) * kTileWords;
      float values[kTileN];
      read_floats(scales_, first_scale_ + 8 * word, kTileN, values);
      to_planes(zeros_ + word, values, zeros[s], scales[s]);
    }
    for (int64_t first = group * group_size_, last = first + group_size_; first < last; first += kDepth) {
      const int64_t depth = std::min<int64_t>(kDepth, last - first);
      for (int row = 0; row < rows; ++row) std::copy_n(x + row * k_ + first, depth, inputs[row]);
      for (int s = 0; s < n_tiles; ++s) {
        const uint32_t* weight = weight_ + first * words_ + (begin + s) * kTileWords;
        add_packed({weight, words_, depth, ahead, zeros + s, scales + s, inputs, sums[s]}, rows);
      }
    }
  }
  for (int row = 0; row < rows; ++row) {
    float* out = y + row * outputs() + begin * kTileN;
    for (int word = 0; word < n_tiles * kTileWords; ++word) {
      QC_UNROLL
      for (int i = 0; i < 8; ++i) out[8 * word + column_of(i)] = sums[word / kTileWords][row][i][word % kTileWords];
    }
  }
}

void AwqLayer::multiply(const Context& context, const float* x, int64_t rows, float* y) const {
  const int64_t n_tiles = padded_outputs() / kTileN;
  if (rows > kSmallM || outputs() % kTileN) {
    return parallel_for(context, n_tiles, 1, [&](int64_t n_tile, int64_t) { multiply_decoded(x, rows, y, n_tile); });
  }
  parallel_for(context, n_tiles, std::min<int64_t>(kTilesPerTask, ceil_div(n_tiles, context.threads)),
               [&](int64_t begin, int64_t end) { multiply_packed(x, rows, y, begin, end); });
}

}  // namespace qc
