// The kernels of every quantizer with float32 scales. A codec says what differs:
//   kBits, kNeedsLow        the width of a code; whether a tile's least value matters apart from its magnitude
//   dynamic                 scales are computed and written, not read
//   choose_qparams(range)   the scale and zero point for a tile
//   read(tile), write(tile, qparams)
//   encode(floats, qparams) a vector of codes, from values that are already divided by the scale
#pragma once

#include <bit>

#include "cuda/codes.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/tiling.cuh"

namespace qc::cuda {

// How far some values reach above and below zero, as two magnitudes. Without NEEDS_LOW both count towards `above`.
template <bool NEEDS_LOW>
struct AbsRange {
  float above = 0, below = 0;

  __device__ __forceinline__ void add(AbsRange other) {
    above = max_or_nan(above, other.above);
    if constexpr (NEEDS_LOW) below = max_or_nan(below, other.below);
  }
  __device__ __forceinline__ void add(float x) {
    add(NEEDS_LOW && x < 0 ? AbsRange{0, fabsf(x)} : AbsRange{fabsf(x), 0});
  }
  template <class T>
  __device__ __forceinline__ void add(const Vec8<T>& x) {
    if constexpr (NEEDS_LOW) {
      for (const float value : x.floats().at) add(value);
    } else {
      add(AbsRange{x.amax(), 0});
    }
  }

  // Gives each thread of a group the group's range. A group is a power of two within a warp, or the whole CTA.
  __device__ __forceinline__ void all_reduce(int group) {
    if (group >= kWarpSize) warp_all_reduce();
    for (int step = 1; step < group && group < kWarpSize; step *= 2) {
      add(AbsRange{__shfl_xor_sync(kFullMask, above, step), NEEDS_LOW ? __shfl_xor_sync(kFullMask, below, step) : 0});
    }
    if (group <= kWarpSize) return;
    __shared__ float2 of_warp[kWarpSize];
    const int lane = threadIdx.x % kWarpSize;
    if (lane == 0) of_warp[threadIdx.x / kWarpSize] = {above, below};
    __syncthreads();
    if (lane < group / kWarpSize) add(AbsRange{of_warp[lane].x, of_warp[lane].y});
    warp_all_reduce();
  }

 private:
  __device__ __forceinline__ void warp_all_reduce() {
    above = __uint_as_float(__reduce_max_sync(kFullMask, __float_as_uint(above)));
    if constexpr (NEEDS_LOW) below = __uint_as_float(__reduce_max_sync(kFullMask, __float_as_uint(below)));
  }
};

constexpr int kMaxThreads = 1024;
constexpr int kVecsInRegisters = 4;

// The threads that hold one tile. Thread i starts at row i / across and vector i % across, and moves on by one step.
struct ThreadGroup {
  int threads, working, across, row_step, vec_step;

  static ThreadGroup of(int height, int vecs) {
    const int rows = int(ceil_div(height, kVecsInRegisters));
    // Four threads side by side fill whole memory sectors.
    const int across = height > 1 ? vecs : std::max(int(ceil_div(vecs, kVecsInRegisters)), std::min(vecs, 4));
    const int working = rows * across;
    const int threads =
        working <= kWarpSize ? std::bit_ceil(unsigned(working)) : ceil_div(working, kWarpSize) * kWarpSize;
    return height > 1 ? ThreadGroup{threads, working, across, rows, 0}
                      : ThreadGroup{threads, threads, threads, 0, threads};
  }
};

// One pass over memory: a thread group keeps its tile in registers between finding the scale and using it.
template <class T, class Codec, bool FLAT>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_in_registers(const T* x, uint8_t* q, const Tiling tiling, int64_t tiles, const ThreadGroup group,
                          const Codec codec) {
  const int shift = 31 - __clz(group.threads);
  const bool whole_cta = group.threads > kWarpSize;
  const int member = whole_cta ? threadIdx.x : threadIdx.x & (group.threads - 1);
  const int64_t index = whole_cta ? blockIdx.x : (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> shift;
  const Tiling::Tile tile = FLAT ? Tiling::Tile{index * tiling.width, 1, tiling.width} : tiling.tile(index);
  const bool working = index < tiles && member < group.working;
  const int row = FLAT ? 0 : member / group.across, vec = member - row * group.across;
  const int64_t first = (tile.start + row * tiling.columns >> 3) + vec;
  const int64_t step = FLAT ? group.vec_step : group.row_step * (tiling.columns >> 3) + group.vec_step;
  const auto inside = [&](int i) {
    return working && (FLAT || row + i * group.row_step < int(tile.height)) &&
           8 * (vec + i * group.vec_step) < int(tile.width);
  };

  Vec8<T> held[kVecsInRegisters] = {};
#pragma unroll
  for (int i = 0; i < kVecsInRegisters; ++i) {
    if (inside(i)) held[i] = Vec8<T>::load(x, first + i * step);
  }
  typename Codec::QParams qparams = {};
  if (codec.dynamic) {
    AbsRange<Codec::kNeedsLow> range;
#pragma unroll
    for (int i = 0; i < kVecsInRegisters; ++i) range.add(held[i]);
    range.all_reduce(group.threads);
    qparams = codec.choose_qparams(range);
    if (working && member == 0) codec.write(index, qparams);
  } else if (working) {
    qparams = codec.read(index);
  }
  const Divisor divisor(qparams.scale);
#pragma unroll
  for (int i = 0; i < kVecsInRegisters; ++i) {
    if (inside(i)) store_packed<Codec::kBits>(q, first + i * step, codec.encode(held[i].floats() / divisor, qparams));
  }
}

// Any tile, by one CTA, a byte of codes at a time.
template <class Codec>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_any(const FloatArray x, uint8_t* q, const Tiling tiling, const Codec codec) {
  constexpr int kPerByte = 8 / Codec::kBits;
  const Tiling::Tile tile = tiling.tile(blockIdx.x);
  const int64_t width = tile.width / kPerByte, bytes = tile.height * width;
  const auto place = [&](int64_t i) {
    const int64_t row = tile.height == 1 ? 0 : i / width;
    return (tile.start + row * tiling.columns) / kPerByte + i - row * width;
  };
  AbsRange<Codec::kNeedsLow> range;
  if (codec.dynamic) {
    for (int64_t i = threadIdx.x; i < bytes; i += blockDim.x) {
      for (const float value : x.load<kPerByte>(place(i)).at) range.add(value);
    }
    range.all_reduce(blockDim.x);
  }
  const auto qparams = codec.dynamic ? codec.choose_qparams(range) : codec.read(blockIdx.x);
  if (codec.dynamic && threadIdx.x == 0) codec.write(blockIdx.x, qparams);
  const Divisor divisor(qparams.scale);
  for (int64_t i = threadIdx.x; i < bytes; i += blockDim.x) {
    store_packed<1>(q, place(i), codec.encode(x.load<kPerByte>(place(i)) / divisor, qparams));
  }
}

// The range of each CTA's share of a whole tensor.
template <class T, bool NEEDS_LOW>
__global__ void __launch_bounds__(kElementwiseThreads)
    partial_ranges(const T* x, int64_t count, AbsRange<NEEDS_LOW>* partial) {
  AbsRange<NEEDS_LOW> range;
  const int64_t vecs = count / 8, stride = int64_t{gridDim.x} * kVecsPerCta;
  for (int64_t first = int64_t{blockIdx.x} * kVecsPerCta + threadIdx.x; first < vecs; first += stride) {
    Vec8<T> held[kVecsPerThread];
#pragma unroll
    for (int i = 0; i < kVecsPerThread; ++i) held[i] = Vec8<T>::load(x, min(first + i * kElementwiseThreads, vecs - 1));
#pragma unroll
    for (int i = 0; i < kVecsPerThread; ++i) range.add(held[i]);
  }
  if (blockIdx.x == 0 && threadIdx.x < count % 8) range.add(to_float(x[8 * vecs + threadIdx.x]));
  range.all_reduce(kElementwiseThreads);
  if (threadIdx.x == 0) partial[blockIdx.x] = range;
}

template <class Codec>
__global__ void __launch_bounds__(kMaxThreads)
    per_tensor_qparams(const AbsRange<Codec::kNeedsLow>* partial, int count, const Codec codec) {
  AbsRange<Codec::kNeedsLow> range;
  for (int i = threadIdx.x; i < count; i += blockDim.x) range.add(partial[i]);
  range.all_reduce(blockDim.x);
  if (threadIdx.x == 0) codec.write(0, codec.choose_qparams(range));
}

template <class T, class Codec>
struct QuantizePerTensor {
  const T* x;
  uint8_t* q;
  Codec codec;

  struct Loaded {
    Vec8<T> values;
    typename Codec::QParams qparams;
  };
  __device__ Loaded load(int64_t index) const { return {Vec8<T>::load(x, index), codec.read(0)}; }
  __device__ void store(int64_t index, const Loaded& in) const {
    store_packed<Codec::kBits>(q, index, codec.encode(in.values.floats() / Divisor(in.qparams.scale), in.qparams));
  }
};

template <class Codec>
void quantize_tiles_of_any_shape(const Context& context, FloatArray x, uint8_t* q, const Tiling& tiling, Codec codec) {
  const int64_t warps =
      std::min<int64_t>(ceil_div(tiling.height * tiling.width, 8 * kWarpSize), kMaxThreads / kWarpSize);
  launch(context, quantize_any<Codec>, {tiling.tiles(), int(warps) * kWarpSize}, x, q, tiling, codec);
}

template <class T, class Codec>
void quantize_per_tensor(const Context& context, Tensor x, uint8_t* q, Codec codec) {
  const int64_t count = x.numel(), vecs = count / 8, rest = count % 8;
  if (codec.dynamic) {
    const int resident = 8 * attribute(context, cudaDevAttrMultiProcessorCount);
    const int blocks = int(std::min<int64_t>(ceil_div(count, 8 * kVecsPerCta), resident));
    auto* partial = context.scratch<AbsRange<Codec::kNeedsLow>>(blocks);
    launch(context, partial_ranges<T, Codec::kNeedsLow>, {blocks, kElementwiseThreads}, x.as<T>(), count, partial);
    launch(context, per_tensor_qparams<Codec>, {1, kMaxThreads}, partial, blocks, codec);
    codec.dynamic = false;
  }
  elementwise(context, vecs, QuantizePerTensor<T, Codec>{x.as<T>(), q, codec});
  if (rest == 0) return;
  x.data = x.as<T>() + 8 * vecs;
  quantize_tiles_of_any_shape(context, x, q + vecs * Codec::kBits, Tiling::of(1, rest, Granularity::Tensor, 0), codec);
}

template <class Codec>
void quantize(const Context& context, Tensor x, Granularity granularity, int64_t group_size, Tensor q, Codec codec) {
  const Tiling tiling = Tiling::of(x.size(0), x.size(1), granularity, group_size);
  const int64_t tiles = tiling.tiles(), vecs = tiling.width / 8;
  const int64_t threads =
      tiling.height > 1 ? ceil_div(tiling.height, kVecsInRegisters) * vecs : ceil_div(vecs, kVecsInRegisters);
  const bool holds = tiling.vectorizable() && threads <= kMaxThreads;
  with_float(x.dtype, [&](auto tag) {
    using T = decltype(tag);
    if (holds) {
      const ThreadGroup group = ThreadGroup::of(int(tiling.height), int(vecs));
      const LaunchConfig grid = group.threads > kWarpSize ? LaunchConfig{tiles, group.threads}
                                                          : LaunchConfig{ceil_div(tiles * group.threads, 128), 128};
      const bool flat = tiling.rows == 1 && tiling.columns % tiling.width == 0;
      const auto kernel = flat ? quantize_in_registers<T, Codec, true> : quantize_in_registers<T, Codec, false>;
      launch(context, kernel, grid, x.as<T>(), q.as<uint8_t>(), tiling, tiles, group, codec);
    } else if (tiles == 1 && x.numel() > 8 * kMaxThreads) {
      quantize_per_tensor<T>(context, x, q.as<uint8_t>(), codec);
    } else {
      quantize_tiles_of_any_shape(context, x, q.as<uint8_t>(), tiling, codec);
    }
  });
}

}  // namespace qc::cuda
