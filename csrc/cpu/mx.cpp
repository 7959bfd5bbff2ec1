// The MX formats, whose block is one chunk, and NVFP4, whose block is half of one.
#include "cpu/codes.h"
#include "cpu/gemm.h"

namespace qc {
namespace {

constexpr int kNvBlock = 16;
// Blocks are quantized this many at a time: first all their scales, so that no encoding waits for one.
constexpr int kBatch = 16;

template <class Format, class T>
void encode_blocks(const T* x, int64_t blocks, ScaleRule rule, uint8_t* packed, uint8_t* scales) {
  using Words = Vector<uint32_t, kLanes>;
  const uint32_t carry = mx_carry<Format>(rule);
  float peaks[kBatch] = {};
  for (int64_t first = 0; first < blocks; first += kBatch) {
    const int count = std::min<int64_t>(kBatch, blocks - first);
    const T* from = x + first * kChunk;
    float factors[kBatch];
    uint32_t codes[kBatch];
    for (int i = 0; i < count; ++i) peaks[i] = amax(from + i * kChunk, kChunk);
    QC_UNROLL
    for (int i = 0; i < kBatch; i += kLanes) {  // as mx_scale_code
      const Words bits = read<Words>(peaks + i) & 0x7fffffff;
      const Ints exponent = greater(bit_cast<Ints>((bits + carry) >> 23) - Format::emax, Ints{});
      const Words code = bit_cast<Words>(bit_cast<Ints>(bits) >= 0x7f800000 ? Ints{} + 255 : exponent);
      write(codes + i, code);
      write(factors + i, (254 - code) << 23);
    }
    for (int i = 0; i < count; ++i) {
      prefetch_chunk(from + i * kChunk, 4096);
      scales[first + i] = codes[i];
      pack<Format::bits>(encode<Format>(load_chunk(from + i * kChunk) * factors[i]),
                         packed + (first + i) * 4 * Format::bits);
    }
  }
}

template <class Format, class T>
__attribute__((noinline)) void decode_blocks(const uint8_t* packed, const uint8_t* scales, int64_t blocks, T* out) {
  for (int64_t i = 0; i < blocks; ++i) {
    const Chunk values = decode<Format>(unpack<Format::bits>(packed + i * 4 * Format::bits));
    store_chunk(out + i * kChunk, values * e8m0_to_float(scales[i]));
  }
}

// The functions for one format and one float type.
template <class T>
struct Codec {
  void (*encode)(const T* x, int64_t blocks, ScaleRule, uint8_t* packed, uint8_t* scales);
  void (*decode)(const uint8_t* packed, const uint8_t* scales, int64_t blocks, T* out);
  int64_t block_bytes;

  explicit Codec(MxFormat format) {
    with_mx(format, [&]<class Format>(Format) {
      encode = encode_blocks<Format, T>, decode = decode_blocks<Format, T>, block_bytes = 4 * Format::bits;
    });
  }
};

struct MxMatrix {
  Tensor packed, scale;
  Codec<float> codec;

  void operator()(int64_t row, int64_t first, int64_t count, float* out) const {
    const int64_t block = row * scale.size(1) + first / kChunk;
    codec.decode(packed.as<uint8_t>() + block * codec.block_bytes, scale.as<uint8_t>() + block, count / kChunk, out);
  }
};

}  // namespace

void mx_quant(const Context& context, Tensor x, MxFormat format, ScaleRule rule, Tensor packed, Tensor scale) {
  with_float(x.dtype, [&]<class T>(T) {
    const Codec<T> codec(format);
    parallel_for(context, scale.numel(), grain_for(kChunk), [&](int64_t begin, int64_t end) {
      codec.encode(x.as<T>() + begin * kChunk, end - begin, rule, packed.as<uint8_t>() + begin * codec.block_bytes,
                   scale.as<uint8_t>() + begin);
    });
  });
}

void mx_dequant(const Context& context, Tensor packed, Tensor scale, MxFormat format, Tensor out) {
  with_float(out.dtype, [&]<class T>(T) {
    const Codec<T> codec(format);
    parallel_for(context, scale.numel(), grain_for(kChunk), [&](int64_t begin, int64_t end) {
      codec.decode(packed.as<uint8_t>() + begin * codec.block_bytes, scale.as<uint8_t>() + begin, end - begin,
                   out.as<T>() + begin * kChunk);
    });
  });
}

void mx_qdq(const Context& context, Tensor x, MxFormat format, ScaleRule rule, Tensor out) {
  with_float(x.dtype, [&]<class T>(T) {
    const Codec<T> codec(format);
    parallel_for(context, x.numel() / kChunk, grain_for(kChunk), [&](int64_t begin, int64_t end) {
      uint8_t packed[kBatch * kChunk], scales[kBatch];
      for (int64_t first = begin; first < end; first += kBatch) {
        const int64_t blocks = std::min<int64_t>(kBatch, end - first);
        codec.encode(x.as<T>() + first * kChunk, blocks, rule, packed, scales);
        codec.decode(packed, scales, blocks, out.as<T>() + first * kChunk);
      }
    });
  });
}

void mx_matmul(const Context& context, Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, MxFormat a_format,
               MxFormat b_format, Tensor out) {
  gemm(context, a_scale.size(1) * kChunk, MxMatrix{a, a_scale, Codec<float>(a_format)},
       MxMatrix{b, b_scale, Codec<float>(b_format)}, {}, out);
}

void nvfp4_quant(const Context& context, Tensor x, Tensor global_scale, Tensor packed, Tensor scale) {
  const float global = *global_scale.as<float>();
  with_float(x.dtype, [&]<class T>(T) {
    parallel_for(context, scale.numel(), grain_for(kNvBlock), [&](int64_t begin, int64_t end) {
      int64_t block = begin;
      const auto step = [&](const T* from, uint8_t* to) QC_LAMBDA {
        Chunk chunk = load_chunk(from);
        QC_UNROLL
        for (int half = 0; half < 2; ++half, ++block) {
          const uint32_t code = E4M3FN::encode(amax(from + half * kNvBlock, kNvBlock) / E2M1::max / global);
          if (block < end) scale.as<uint8_t>()[block] = code;
          const float divisor = code ? E4M3FN::decode(code) * global : INFINITY;
          QC_UNROLL
          for (int i = 0; i < kChunkVectors / 2; ++i) chunk.part[half * kChunkVectors / 2 + i] /= divisor;
        }
        pack<4>(encode<E2M1>(chunk), to);
      };
      for_each_chunk<kChunk, kChunk / 2>(x.as<T>() + begin * kNvBlock, packed.as<uint8_t>() + begin * kNvBlock / 2,
                                         (end - begin) * kNvBlock, step);
    });
  });
}

void nvfp4_dequant(const Context& context, Tensor packed, Tensor scale, Tensor global_scale, Tensor out) {
  const float global = *global_scale.as<float>();
  with_float(out.dtype, [&]<class T>(T) {
    parallel_for(context, scale.numel(), grain_for(kNvBlock), [&](int64_t begin, int64_t end) {
      int64_t block = begin;
      const auto step = [&](const uint8_t* from, T* to) QC_LAMBDA {
        Chunk chunk = decode<E2M1>(unpack<4>(from));
        QC_UNROLL
        for (int half = 0; half < 2; ++half, ++block) {
          const float factor = block < end ? E4M3FN::decode(scale.as<uint8_t>()[block]) : 0;
          QC_UNROLL
          for (int i = 0; i < kChunkVectors / 2; ++i) chunk.part[half * kChunkVectors / 2 + i] *= factor;
        }
        store_chunk(to, chunk * global);
      };
      for_each_chunk<kChunk / 2, kChunk>(packed.as<uint8_t>() + begin * kNvBlock / 2, out.as<T>() + begin * kNvBlock,
                                         (end - begin) * kNvBlock, step);
    });
  });
}

}  // namespace qc
