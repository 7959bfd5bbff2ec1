// Each step takes 256 weights, as eight groups of 32. A vector of codes holds 16 of group j in its low half and the
// same 16 of group j + 4 in its high half, so that summing four such groups within halves leaves the eight sums in
// order.
#include "cpu/gguf_int8.h"

#ifdef __AVX2__

#include "common/gguf.h"
#include "cpu/codes.h"
#include "cpu/runtime.h"

namespace qc {
namespace {

constexpr int kStep = 256, kRows = 32;

// The activations of one step.
struct Activations {
  __m256i codes[4][2];  // [j][first or second 16]
  __m256i half_sums;    // of each 16 codes, as int16
  __m256i sums;         // of each group's codes
  __m256 scales;
  __m256 totals;  // sums * scales
};

void quantize(const float* x, Activations& out) {
  for (int group = 0; group < 8; ++group, x += kChunk) {
    const float scale = std::max(amax(x, kChunk) / 127, FLT_MIN);
    const Codes codes = encode_integers(Divisor(scale)(load_chunk(x)), 0, -127, 127);
    out.scales[group] = scale;
    for (int half = 0; half < 2; ++half) {
      const auto bytes = read<__m128i>(reinterpret_cast<const uint8_t*>(&codes) + 16 * half);
      write(reinterpret_cast<uint8_t*>(&out.codes[group % 4][half]) + group / 4 * 16, bytes);
      const __m128i eights = _mm_sad_epu8(bytes ^ _mm_set1_epi8(-128), __m128i{});
      write(reinterpret_cast<uint8_t*>(&out.half_sums) + 4 * group + 2 * half,
            int16_t(eights[0] + eights[1] - 16 * 128));
    }
  }
  out.sums = _mm256_madd_epi16(out.half_sums, _mm256_set1_epi16(1));
  out.totals = _mm256_cvtepi32_ps(out.sums) * out.scales;
}

QC_INLINE __m256i halves(const uint8_t* low, int distance) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(read<__m128i>(low)), read<__m128i>(low + distance), 1);
}
QC_INLINE __m256i nibbles(__m256i bytes, int high) {
  return (high ? _mm256_srli_epi16(bytes, 4) : bytes) & _mm256_set1_epi8(15);
}
QC_INLINE __m256i widen(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }
QC_INLINE __m256 broadcast_half(const uint8_t* p) { return _mm256_cvtph_ps(_mm_set1_epi16(read<int16_t>(p))); }

// The float16 that starts each of eight blocks.
template <int Bytes>
QC_INLINE __m256 block_scales(const uint8_t* p) {
  const auto at = [=](int block) { return read<int16_t>(p + block * Bytes); };
  return _mm256_cvtph_ps(_mm_setr_epi16(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)));
}

// 16-bit sums of products of group j, for codes from 0 to 15.
QC_INLINE __m256i nibble_products(__m256i first, __m256i second, const __m256i* x) {
  return _mm256_add_epi16(_mm256_maddubs_epi16(first, x[0]), _mm256_maddubs_epi16(second, x[1]));
}
// The eight sums of four such vectors. Sixteen of those products still fit in 16 bits.
QC_INLINE __m256i nibble_sums(const __m256i* p) {
  const auto fold = [](__m256i a, __m256i b) { return widen(_mm256_packs_epi32(a, b)); };
  return fold(fold(widen(p[0]), widen(p[1])), fold(widen(p[2]), widen(p[3])));
}

// 32-bit sums of products of group j, for signed codes.
QC_INLINE __m256i signed_products(__m256i first, __m256i second, const __m256i* x) {
  const auto part = [](__m256i w, __m256i a) {
    return widen(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(a, w)));
  };
  return _mm256_add_epi32(part(first, x[0]), part(second, x[1]));
}
QC_INLINE __m256i wide_sums(const __m256i* p) {
  return _mm256_hadd_epi32(_mm256_hadd_epi32(p[0], p[1]), _mm256_hadd_epi32(p[2], p[3]));
}

QC_INLINE __m256 step(gguf::Q4_0, const uint8_t* w, const Activations& x) {
  constexpr int kBytes = gguf::Q4_0::kBytes;
  __m256i p[4];
  QC_UNROLL
  for (int j = 0; j < 4; ++j) {
    const __m256i bytes = halves(w + j * kBytes + 2, 4 * kBytes);
    p[j] = nibble_products(nibbles(bytes, 0), nibbles(bytes, 1), x.codes[j]);
  }
  const __m256i sums = _mm256_sub_epi32(nibble_sums(p), _mm256_slli_epi32(x.sums, 3));
  return _mm256_cvtepi32_ps(sums) * block_scales<kBytes>(w) * x.scales;
}

QC_INLINE __m256 step(gguf::Q8_0, const uint8_t* w, const Activations& x) {
  constexpr int kBytes = gguf::Q8_0::kBytes;
  __m256i p[4];
  QC_UNROLL
  for (int j = 0; j < 4; ++j) {
    const uint8_t* codes = w + j * kBytes + 2;
    p[j] = signed_products(halves(codes, 4 * kBytes), halves(codes + 16, 4 * kBytes), x.codes[j]);
  }
  return _mm256_cvtepi32_ps(wide_sums(p)) * block_scales<kBytes>(w) * x.scales;
}

QC_INLINE __m256 step(gguf::Q4_K, const uint8_t* w, const Activations& x) {
  __m256i p[4];
  QC_UNROLL
  for (int j = 0; j < 4; j += 2) {
    const __m256i first = halves(w + 16 + 16 * j, 64), second = halves(w + 32 + 16 * j, 64);
    p[j] = nibble_products(nibbles(first, 0), nibbles(second, 0), x.codes[j]);
    p[j + 1] = nibble_products(nibbles(first, 1), nibbles(second, 1), x.codes[j + 1]);
  }
  // The last four scales and minima have a nibble in the third word, and two more bits on top of the first four.
  const uint32_t scales = read<uint32_t>(w + 4), minima = read<uint32_t>(w + 8), rest = read<uint32_t>(w + 12);
  const auto eight = [](uint32_t six_bits, uint32_t low_bits) {
    const uint64_t later = (low_bits & 0x0f0f0f0f) | (six_bits >> 2 & 0x30303030);
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((six_bits & 0x3f3f3f3f) | later << 32)));
  };
  const __m256 both = _mm256_cvtph_ps(_mm_set1_epi32(read<int32_t>(w)));
  return _mm256_cvtepi32_ps(nibble_sums(p)) * (eight(scales, rest) * _mm256_moveldup_ps(both)) * x.scales -
         eight(minima, rest >> 4) * _mm256_movehdup_ps(both) * x.totals;
}

QC_INLINE __m256 step(gguf::Q6_K, const uint8_t* w, const Activations& x) {
  const __m256i scales = _mm256_cvtepi8_epi16(read<__m128i>(w + 192));
  __m256i p[4] = {};
  QC_UNROLL
  for (int half = 0; half < 2; ++half) {
    const __m256i low[2] = {halves(w + 16 * half, 64), halves(w + 32 + 16 * half, 64)};
    const __m256i high = halves(w + 128 + 16 * half, 32);
    QC_UNROLL
    for (int j = 0; j < 4; ++j) {
      const __m256i top = j < 2 ? _mm256_slli_epi16(high, 4 - 2 * j) : j == 2 ? high : _mm256_srli_epi16(high, 2);
      const __m256i codes = nibbles(low[j % 2], j / 2) | (top & _mm256_set1_epi8(0x30));
      const __m256i scale = _mm256_shuffle_epi8(scales, _mm256_set1_epi16(0x0100 + 0x0202 * (2 * j + half)));
      p[j] = _mm256_add_epi32(p[j], _mm256_madd_epi16(_mm256_maddubs_epi16(codes, x.codes[j][half]), scale));
    }
  }
  const __m256i sums = _mm256_sub_epi32(wide_sums(p), _mm256_slli_epi32(_mm256_madd_epi16(scales, x.half_sums), 5));
  return _mm256_cvtepi32_ps(sums) * broadcast_half(w + 208) * x.scales;
}

QC_INLINE __m256 step(gguf::IQ4_XS, const uint8_t* w, const Activations& x) {
  const __m256i table = _mm256_broadcastsi128_si256(read<__m128i>(gguf::codebook::IQ4_NL::kWords));
  __m256i p[4];
  QC_UNROLL
  for (int j = 0; j < 4; ++j) {
    const __m256i bytes = halves(w + 8 + 16 * j, 64);
    p[j] = signed_products(_mm256_shuffle_epi8(table, nibbles(bytes, 0)), _mm256_shuffle_epi8(table, nibbles(bytes, 1)),
                           x.codes[j]);
  }
  constexpr Ints kGroup = {0, 1, 2, 3, 4, 5, 6, 7};
  const Ints low = (Ints{} + read<int32_t>(w + 4)) >> (4 * kGroup) & 15;
  const Ints high = (Ints{} + read<int32_t>(w)) >> (12 + 2 * kGroup) & 0x30;
  const __m256 scales = __builtin_convertvector((low | high) - 32, Floats) * broadcast_half(w);
  return _mm256_cvtepi32_ps(wide_sums(p)) * scales * x.scales;
}

template <class Type>
void multiply_rows(const uint8_t* w, int64_t rows, const Activations* x, int64_t steps, float* sums) {
  constexpr int kBytes = Type::kBytes * (kStep / Type::kWeights);
  for (int64_t row = 0; row < rows; ++row) {
    __m256 sum = {};
    for (int64_t i = 0; i < steps; ++i, w += kBytes) {
      QC_UNROLL
      for (int line = 0; line < kBytes; line += 64) prefetch(w, 4096 + line);
      sum += step(Type{}, w, x[i]);
    }
    sums[row] = lane_sum(sum);
  }
}

}  // namespace

bool gguf_matvec_int8(const Context& context, Tensor x, Tensor blocks, std::string_view qtype, Tensor out) {
  decltype(&multiply_rows<gguf::Q4_0>) multiply = nullptr;
  gguf::visit(qtype, [&]<class Type>(Type type) {
    if constexpr (requires(Activations activations) { step(type, nullptr, activations); })
      multiply = multiply_rows<Type>;
  });
  if (!multiply || x.size(1) % kStep) return false;
  const int64_t steps = x.size(1) / kStep;
  Activations* activations = context.scratch<Activations>(steps);
  for (int64_t i = 0; i < steps; ++i) {
    float values[kStep];
    read_floats(x, i * kStep, kStep, values);
    quantize(values, activations[i]);
  }
  parallel_for(context, blocks.size(0), kRows, [&](int64_t begin, int64_t end) {
    float sums[kRows];
    multiply(blocks.as<uint8_t>() + begin * blocks.size(1), end - begin, activations, steps, sums);
    write_floats(sums, end - begin, out, begin);
  });
  return true;
}

}  // namespace qc

#else

bool qc::gguf_matvec_int8(const Context&, Tensor, Tensor, std::string_view, Tensor) { return false; }

#endif
