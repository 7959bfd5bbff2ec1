// INT8 and INT4 quantizers, and the INT4 decoder.
#include "cpu/codes.h"
#include "cpu/groups.h"

namespace qc {
namespace {

// The least and the greatest of some values and zero. NaN is passed over.
struct Range {
  float low = 0, high = 0;
  Range merged(Range other) const { return {std::min(low, other.low), std::max(high, other.high)}; }
};

template <class T>
Range range(const T* from, int64_t count) {
  Floats low = {}, high = {};
  int64_t i = 0;
  for (; i + kChunk <= count; i += kChunk) {
    const Chunk chunk = load_chunk(from + i);
    Floats chunk_low = {}, chunk_high = {};
    QC_UNROLL
    for (const Floats part : chunk.part) chunk_low = lesser(part, chunk_low), chunk_high = greater(part, chunk_high);
    low = lesser(chunk_low, low), high = greater(chunk_high, high);
  }
  Range result;
  for (int lane = 0; lane < kLanes; ++lane) result = result.merged({low[lane], high[lane]});
  for (; i < count; ++i) result = result.merged({to_float(from[i]), to_float(from[i])});
  return result;
}

// Codes of `Bits` bits from `least` up. A group starts on a whole byte.
template <int Bits, class T>
void quantize(const Context& context, const T* x, const Groups& groups, int least, bool dynamic, uint8_t* codes,
              float* scales, int32_t* zero_points) {
  constexpr int kSteps = (1 << Bits) - 1;
  const int64_t ahead = fetch_distance(groups, sizeof(T));
  const auto encode = [=, width = groups.width()](int64_t offset, int64_t count,
                                                  int64_t index) __attribute__((noinline)) {
    for (const int64_t end = offset + count; offset < end; offset += width, ++index) {
      const Divisor divide(scales[index]);
      const float zero_point = zero_points ? zero_points[index] : 0, low = least, high = least + kSteps;
      const auto step = [=](const T* from, uint8_t* to) QC_LAMBDA {
        prefetch_chunk(from, ahead);
        pack<Bits>(encode_integers(divide(load_chunk(from)), zero_point, low, high) & kSteps, to);
      };
      for_each_chunk<kChunk, 4 * Bits>(x + offset, codes + offset * Bits / 8, std::min(width, end - offset), step);
    }
  };
  if (!dynamic) return for_each_segment(context, groups, encode);
  if (!zero_points) {
    return quantize_groups<Amax>(
        context, groups, [=](int64_t offset, int64_t count) { return Amax{amax(x + offset, count)}; },
        [=](Amax peak, int64_t index) { scales[index] = std::max(peak.value / (kSteps / 2), FLT_MIN); }, encode);
  }
  const auto set_scale = [=](Range range, int64_t index) {
    const float scale = std::max(float((double(range.high) - range.low) / kSteps), FLT_MIN);
    scales[index] = scale;
    zero_points[index] = least + int(lesser<double>(rint(-double(range.low) / scale), kSteps));
  };
  quantize_groups<Range>(
      context, groups, [=](int64_t offset, int64_t count) { return range(x + offset, count); }, set_scale, encode);
}

}  // namespace

void int8_quant(const Context& context, Tensor x, Granularity granularity, bool dynamic, Tensor q, Tensor scale,
                Tensor zero_point) {
  with_float(x.dtype, [&]<class T>(T) {
    quantize<8>(context, x.as<T>(), Groups(x.size(0), x.size(1), granularity, 0), -128, dynamic, q.as<uint8_t>(),
                scale.as<float>(), zero_point.as<int32_t>());
  });
}

void int4_quant(const Context& context, Tensor x, int64_t group_size, Tensor packed, Tensor scale, Tensor zero_point) {
  with_float(x.dtype, [&]<class T>(T) {
    quantize<4>(context, x.as<T>(), Groups(x.size(0), x.size(1), Granularity::Group, group_size), zero_point ? 0 : -8,
                true, packed.as<uint8_t>(), scale.as<float>(), zero_point.as<int32_t>());
  });
}

void int4_dequant(const Context& context, Tensor packed, Tensor scale, Tensor zero_point, int64_t group_size,
                  Tensor out) {
  const Groups groups(out.size(0), out.size(1), Granularity::Group, group_size);
  // With its top bit flipped, a two's complement code has a zero point of 8.
  const uint8_t flip = zero_point ? 0 : 8;
  with_float(out.dtype, [&]<class T>(T) {
    for_each_span(context, groups, [&](int64_t offset, int64_t count, int64_t index) {
      const float factor = scale.as<float>()[index], zero = zero_point ? zero_point.as<int32_t>()[index] : 8;
      for_each_chunk<kChunk / 2, kChunk>(packed.as<uint8_t>() + offset / 2, out.as<T>() + offset, count,
                                         [=](const uint8_t* from, T* to) QC_LAMBDA {
                                           store_chunk(to, (decode_integers(unpack<4>(from) ^ flip) - zero) * factor);
                                         });
    });
  });
}

}  // namespace qc
