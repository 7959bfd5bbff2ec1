// fp8_dequant, fp8_to_fnuz and kv_cache_quant.
#include "cuda/codes.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/tiling.cuh"

namespace qc {
namespace cuda {
namespace {

template <class Format, int N>
struct Fp8Dequant {
  const uint8_t* q;
  const float* scales;
  Tiling tiling;
  FloatArray out;

  struct Loaded {
    uint64_t codes;
    float scale;
  };
  __device__ Loaded load(int64_t index) const { return {load_packed<N>(q, index), scales[tiling.tile_of(index * N)]}; }
  __device__ void store(int64_t index, Loaded in) const { out.store(index, decode<Format, N>(in.codes) * in.scale); }
};

// Negative zero becomes zero, and both NaNs become the one that e4m3fnuz has.
template <int N>
struct ToFnuz {
  const uint8_t* q;
  uint8_t* out;

  __device__ uint64_t load(int64_t index) const { return load_packed<N>(q, index); }
  __device__ void store(int64_t index, uint64_t codes) const {
    constexpr uint64_t ones = 0x0101010101010101, signs = ones * 0x80;
    const uint64_t magnitudes = codes & ~signs;
    const uint64_t nonzero = (magnitudes + ones * 0x7f) & signs, nan = (magnitudes + ones) & signs;
    store_packed<N>(out, index, (codes & nonzero) | nan | (magnitudes ^ (nan >> 7) * 0x7f));
  }
};

struct Doubled {
  const float* scales;
  float* out;

  __device__ float load(int64_t index) const { return scales[index]; }
  __device__ void store(int64_t index, float scale) const { out[index] = 2 * scale; }
};

template <class Format, int N>
struct CacheQuant {
  FloatArray x;
  const float* scales;
  const int64_t* slot_mapping;
  uint8_t* cache;
  int64_t slots, vecs_per_token, vecs_per_scale;

  struct Loaded {
    Floats<N> values;
    float scale;
    int64_t place;  // in the cache, or -1
  };
  __device__ Loaded load(int64_t index) const {
    const int64_t token = index / vecs_per_token, vec = index - token * vecs_per_token, slot = slot_mapping[token];
    return {x.load<N>(index), scales[vec / vecs_per_scale],
            slot < 0 || slot >= slots ? -1 : slot * vecs_per_token + vec};
  }
  __device__ void store(int64_t, const Loaded& in) const {
    if (in.place >= 0) store_packed<N>(cache, in.place, encode<Format>(in.values / Divisor(in.scale)));
  }
};

void quantize_into_cache(const Context& context, Tensor x, Tensor scale, Tensor slot_mapping, Tensor cache) {
  const int64_t per_token = x.size(1) * x.size(2), per_scale = per_token / scale.numel();
  with_fp8(cache.dtype, [&](auto format) {
    with_vector_width(per_scale % 8 == 0, [&](auto length) {
      constexpr int n = decltype(length)::value;
      elementwise(context, x.numel() / n,
                  CacheQuant<decltype(format), n>{x, scale.as<float>(), slot_mapping.as<int64_t>(), cache.as<uint8_t>(),
                                                  cache.size(0), per_token / n, per_scale / n});
    });
  });
}

}  // namespace
}  // namespace cuda

void fp8_dequant(const Context& context, Tensor q, Tensor scale, Granularity granularity, int64_t group_size,
                 Tensor out) {
  const auto tiling = cuda::Tiling::of(q.size(0), q.size(1), granularity, group_size);
  with_fp8(q.dtype, [&](auto format) {
    cuda::with_vector_width(tiling.vectorizable(), [&](auto length) {
      constexpr int n = decltype(length)::value;
      cuda::elementwise(context, q.numel() / n,
                        cuda::Fp8Dequant<decltype(format), n>{q.as<uint8_t>(), scale.as<float>(), tiling, out});
    });
  });
}

void fp8_to_fnuz(const Context& context, Tensor q, Tensor scale, Tensor q_out, Tensor scale_out) {
  cuda::with_vector_width(q.numel() % 8 == 0, [&](auto length) {
    constexpr int n = decltype(length)::value;
    cuda::elementwise(context, q.numel() / n, cuda::ToFnuz<n>{q.as<uint8_t>(), q_out.as<uint8_t>()});
  });
  cuda::elementwise(context, scale.numel(), cuda::Doubled{scale.as<float>(), scale_out.as<float>()});
}

void kv_cache_quant(const Context& context, Tensor k, Tensor v, Tensor k_scale, Tensor v_scale, Tensor slot_mapping,
                    Tensor k_cache, Tensor v_cache) {
  cuda::quantize_into_cache(context, k, k_scale, slot_mapping, k_cache);
  cuda::quantize_into_cache(context, v, v_scale, slot_mapping, v_cache);
}

}  // namespace qc
