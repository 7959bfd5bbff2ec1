// FP8 quantizers and decoders, and the GEMMs of FP8 and INT8 matrices.
#include "cpu/codes.h"
#include "cpu/gemm.h"
#include "cpu/groups.h"

namespace qc {
namespace {

template <class T>
using Encoder = void (*)(const T* from, uint8_t* to, int64_t count, const float* scales, int64_t width, int64_t ahead);
template <class T>
using Decoder = void (*)(const uint8_t* from, T* to, int64_t count, float scale);

// `count` elements, with a scale for every `width`. NaN and extreme scales, which are rare, cost a second pass.
template <class Format, class T>
void encode_groups(const T* from, uint8_t* to, int64_t count, const float* scales, int64_t width, int64_t ahead) {
  Ints nan = {};
  bool again = false;
  for (int64_t at = 0, group = 0; at < count; at += width, ++group) {
    const float reciprocal = 1 / scales[group];
    again |= !has_reciprocal(scales[group]);
    for_each_chunk(from + at, to + at, std::min(width, count - at), [&](const T* x, uint8_t* q) QC_LAMBDA {
      prefetch_chunk(x, ahead);
      const Chunk chunk = load_chunk(x) * reciprocal;
      QC_UNROLL
      for (int i = 0; i < kChunkVectors; i += 2) nan |= unordered(chunk.part[i], chunk.part[i + 1]);
      write(q, encode<Format>(chunk));
    });
  }
  for (int lane = 0; lane < kLanes; ++lane) again |= nan[lane];
  if (!again) return;
  for (int64_t i = 0; i < count; ++i) to[i] = Format::encode(to_float(from[i]) / scales[i / width]);
}

template <class T>
Encoder<T> encoder(DType format) {
  Encoder<T> found = nullptr;
  with_fp8(format, [&](auto tag) { found = encode_groups<decltype(tag), T>; });
  return found;
}

template <class T>
Decoder<T> decoder(DType format) {
  Decoder<T> found = nullptr;
  with_fp8(format, [&](auto tag) { found = decode_fp8<decltype(tag), T>; });
  return found;
}

// An FP8 or int8 matrix under its scales and zero points, as an operand of a GEMM.
class ScaledMatrix {
 public:
  ScaledMatrix(Tensor codes, Tensor scale, Tensor zero, Granularity granularity)
      : codes_(codes.as<uint8_t>()),
        scale_(scale.as<float>()),
        zero_(zero.as<int32_t>()),
        groups_(codes.size(0), codes.size(1), granularity, 128),
        decode_(codes.dtype == DType::I8 ? nullptr : decoder<float>(codes.dtype)) {}

  void operator()(int64_t row, int64_t first, int64_t count, float* out) const {
    groups_.spans(row, first, count, [&](int64_t offset, int64_t length, int64_t index) {
      float* to = out + (offset - row * groups_.k - first);
      const float scale = scale_[index], zero = zero_ ? zero_[index] : 0;
      if (decode_) return decode_(codes_ + offset, to, length, scale);
      for_each_chunk(codes_ + offset, to, length, [=](const uint8_t* q, float* x) QC_LAMBDA {
        store_chunk(x, (decode_integers(read<Codes>(q)) - zero) * scale);
      });
    });
  }

 private:
  const uint8_t* codes_;
  const float* scale_;
  const int32_t* zero_;
  Groups groups_;
  Decoder<float> decode_;
};

}  // namespace

void fp8_quant(const Context& context, Tensor x, Granularity granularity, int64_t group_size, bool dynamic,
               double scale_ub, Tensor q, Tensor scale) {
  const Groups groups(x.size(0), x.size(1), granularity, group_size);
  float greatest = 0, *scales = scale.as<float>();
  with_fp8(q.dtype, [&](auto tag) { greatest = tag.max; });
  const float bound = scale_ub > FLT_MAX ? INFINITY : float(scale_ub);
  with_float(x.dtype, [&]<class T>(T) {
    const T* from = x.as<T>();
    const Encoder<T> encode = encoder<T>(q.dtype);
    const int64_t ahead = fetch_distance(groups, sizeof(T));
    const auto segment = [&](int64_t offset, int64_t count, int64_t index) {
      encode(from + offset, q.as<uint8_t>() + offset, count, scales + index, groups.width(), ahead);
    };
    if (!dynamic) return for_each_segment(context, groups, segment);
    quantize_groups<Amax>(
        context, groups, [=](int64_t offset, int64_t count) { return Amax{amax(from + offset, count)}; },
        [=](Amax peak, int64_t index) { scales[index] = std::max(std::min(peak.value, bound) / greatest, FLT_MIN); },
        segment);
  });
}

void fp8_dequant(const Context& context, Tensor q, Tensor scale, Granularity granularity, int64_t group_size,
                 Tensor out) {
  with_float(out.dtype, [&]<class T>(T) {
    const Decoder<T> decode = decoder<T>(q.dtype);
    for_each_span(context, Groups(q.size(0), q.size(1), granularity, group_size),
                  [&](int64_t offset, int64_t count, int64_t index) {
                    decode(q.as<uint8_t>() + offset, out.as<T>() + offset, count, scale.as<float>()[index]);
                  });
  });
}

void fp8_to_fnuz(const Context& context, Tensor q, Tensor scale, Tensor q_out, Tensor scale_out) {
  for (int64_t i = 0; i < scale.numel(); ++i) scale_out.as<float>()[i] = 2 * scale.as<float>()[i];
  parallel_for(context, q.numel(), grain_for(1), [&](int64_t begin, int64_t end) {
    for_each_chunk(q.as<uint8_t>() + begin, q_out.as<uint8_t>() + begin, end - begin,
                   [](const uint8_t* from, uint8_t* to) {
                     using Bytes = Vector<uint8_t, sizeof(Floats)>;
                     for (size_t i = 0; i < kChunk; i += sizeof(Bytes)) {
                       const Bytes codes = read<Bytes>(from + i), magnitude = codes & 0x7f;
                       write(to + i, magnitude == 0x7f ? Bytes{} + 0x80 : magnitude == 0 ? Bytes{} : codes);
                     }
                   });
  });
}

void kv_cache_quant(const Context& context, Tensor k, Tensor v, Tensor k_scale, Tensor v_scale, Tensor slot_mapping,
                    Tensor k_cache, Tensor v_cache) {
  const int64_t row = k.size(1) * k.size(2), width = row / k_scale.numel();
  with_float(k.dtype, [&]<class T>(T) {
    const Encoder<T> encode = encoder<T>(k_cache.dtype);
    parallel_for(context, k.size(0), grain_for(2 * row), [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        const int64_t slot = slot_mapping.as<int64_t>()[token];
        if (slot < 0 || slot >= k_cache.size(0)) continue;
        encode(k.as<T>() + token * row, k_cache.as<uint8_t>() + slot * row, row, k_scale.as<float>(), width, 4096);
        encode(v.as<T>() + token * row, v_cache.as<uint8_t>() + slot * row, row, v_scale.as<float>(), width, 4096);
      }
    });
  });
}

void scaled_mm(const Context& context, Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Granularity granularity,
               Tensor bias, Tensor a_zero, bool, Tensor out) {
  const Granularity of_a = granularity == Granularity::Block ? Granularity::Group : granularity;
  gemm(context, a.size(1), ScaledMatrix(a, a_scale, a_zero, of_a), ScaledMatrix(b, b_scale, {}, granularity), bias,
       out);
}

void fp8_weight_matmul(const Context& context, Tensor x, Tensor weight, Tensor scale, Granularity granularity,
                       Tensor bias, Tensor out) {
  gemm(context, x.size(1), FloatMatrix{x}, ScaledMatrix(weight, scale, {}, granularity), bias, out);
}

}  // namespace qc
