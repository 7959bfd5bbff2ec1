// The kernels of every quantizer with float32 scales. A codec says what differs:
//   kBits, kNeedsLow        the width of a code; whether a tile's least value matters apart from its magnitude
//   dynamic                 scales are computed and written, not read
//   fit(extent)             the parameters for a tile
//   read(tile), write(tile, parameters)
//   encode(floats, parameters)  a run of codes, from values that are already divided by the scale
#pragma once

#include <bit>

#include "cuda/codes.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/tiling.cuh"

namespace qc::cuda {

// How far some values reach above and below zero, as two magnitudes. Without NEEDS_LOW both count towards `above`.
template <bool NEEDS_LOW>
struct Extent {
  float above = 0, below = 0;

  __device__ __forceinline__ void add(Extent other) {
    above = max_or_nan(above, other.above);
    if constexpr (NEEDS_LOW) below = max_or_nan(below, other.below);
  }
  __device__ __forceinline__ void add(float x) { add(NEEDS_LOW && x < 0 ? Extent{0, fabsf(x)} : Extent{fabsf(x), 0}); }
  template <class T>
  __device__ __forceinline__ void add(const Eight<T>& x) {
    if constexpr (NEEDS_LOW) {
      for (const float value : x.floats().at) add(value);
    } else {
      add(Extent{x.amax(), 0});
    }
  }

  // Gives each thread of a team the team's extent. A team is a power of two within a warp, or the whole block.
  __device__ __forceinline__ void share(int team) {
    if (team >= kWarp) share_in_warp();
    for (int step = 1; step < team && team < kWarp; step *= 2) {
      add(Extent{__shfl_xor_sync(kAllLanes, above, step), NEEDS_LOW ? __shfl_xor_sync(kAllLanes, below, step) : 0});
    }
    if (team <= kWarp) return;
    __shared__ float2 of_warp[kWarp];
    const int lane = threadIdx.x % kWarp;
    if (lane == 0) of_warp[threadIdx.x / kWarp] = {above, below};
    __syncthreads();
    if (lane < team / kWarp) add(Extent{of_warp[lane].x, of_warp[lane].y});
    share_in_warp();
  }

 private:
  __device__ __forceinline__ void share_in_warp() {
    above = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(above)));
    if constexpr (NEEDS_LOW) below = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(below)));
  }
};

constexpr int kMostThreads = 1024;
constexpr int kHeldRuns = 4;

// The threads that hold one tile. Thread i starts at row i / across and run i % across, and moves on by one step.
struct Team {
  int threads, working, across, row_step, run_step;

  static Team of(int height, int runs) {
    const int rows = int(ceil_div(height, kHeldRuns));
    // Four threads side by side fill whole memory sectors.
    const int across = height > 1 ? runs : std::max(int(ceil_div(runs, kHeldRuns)), std::min(runs, 4));
    const int working = rows * across;
    const int threads = working <= kWarp ? std::bit_ceil(unsigned(working)) : ceil_div(working, kWarp) * kWarp;
    return height > 1 ? Team{threads, working, across, rows, 0} : Team{threads, threads, threads, 0, threads};
  }
};

// One pass over memory: a team keeps its tile in registers between finding the scale and using it.
template <class T, class Codec, bool FLAT>
__global__ void __launch_bounds__(kMostThreads)
    quantize_held(const T* x, uint8_t* q, const Tiling tiling, int64_t tiles, const Team team, const Codec codec) {
  const int shift = 31 - __clz(team.threads);
  const bool whole_block = team.threads > kWarp;
  const int member = whole_block ? threadIdx.x : threadIdx.x & (team.threads - 1);
  const int64_t index = whole_block ? blockIdx.x : (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> shift;
  const Tiling::Tile tile = FLAT ? Tiling::Tile{index * tiling.width, 1, tiling.width} : tiling.tile(index);
  const bool working = index < tiles && member < team.working;
  const int row = FLAT ? 0 : member / team.across, run = member - row * team.across;
  const int64_t first = (tile.start + row * tiling.columns >> 3) + run;
  const int64_t step = FLAT ? team.run_step : team.row_step * (tiling.columns >> 3) + team.run_step;
  const auto inside = [&](int i) {
    return working && (FLAT || row + i * team.row_step < int(tile.height)) &&
           8 * (run + i * team.run_step) < int(tile.width);
  };

  Eight<T> held[kHeldRuns] = {};
#pragma unroll
  for (int i = 0; i < kHeldRuns; ++i) {
    if (inside(i)) held[i] = Eight<T>::load(x, first + i * step);
  }
  typename Codec::Parameters parameters = {};
  if (codec.dynamic) {
    Extent<Codec::kNeedsLow> extent;
#pragma unroll
    for (int i = 0; i < kHeldRuns; ++i) extent.add(held[i]);
    extent.share(team.threads);
    parameters = codec.fit(extent);
    if (working && member == 0) codec.write(index, parameters);
  } else if (working) {
    parameters = codec.read(index);
  }
  const Divisor divisor(parameters.scale);
#pragma unroll
  for (int i = 0; i < kHeldRuns; ++i) {
    if (inside(i)) store_run<Codec::kBits>(q, first + i * step, codec.encode(held[i].floats() / divisor, parameters));
  }
}

// Any tile, by one block, a byte of codes at a time.
template <class Codec>
__global__ void __launch_bounds__(kMostThreads)
    quantize_any(const FloatArray x, uint8_t* q, const Tiling tiling, const Codec codec) {
  constexpr int kPerByte = 8 / Codec::kBits;
  const Tiling::Tile tile = tiling.tile(blockIdx.x);
  const int64_t width = tile.width / kPerByte, bytes = tile.height * width;
  const auto place = [&](int64_t i) {
    const int64_t row = tile.height == 1 ? 0 : i / width;
    return (tile.start + row * tiling.columns) / kPerByte + i - row * width;
  };
  Extent<Codec::kNeedsLow> extent;
  if (codec.dynamic) {
    for (int64_t i = threadIdx.x; i < bytes; i += blockDim.x) {
      for (const float value : x.load<kPerByte>(place(i)).at) extent.add(value);
    }
    extent.share(blockDim.x);
  }
  const auto parameters = codec.dynamic ? codec.fit(extent) : codec.read(blockIdx.x);
  if (codec.dynamic && threadIdx.x == 0) codec.write(blockIdx.x, parameters);
  const Divisor divisor(parameters.scale);
  for (int64_t i = threadIdx.x; i < bytes; i += blockDim.x) {
    store_run<1>(q, place(i), codec.encode(x.load<kPerByte>(place(i)) / divisor, parameters));
  }
}

// The extent of each block's share of a whole tensor.
template <class T, bool NEEDS_LOW>
__global__ void __launch_bounds__(kElementwiseThreads)
    partial_extents(const T* x, int64_t count, Extent<NEEDS_LOW>* partial) {
  Extent<NEEDS_LOW> extent;
  const int64_t runs = count / 8, stride = int64_t{gridDim.x} * kRunsPerBlock;
  for (int64_t first = int64_t{blockIdx.x} * kRunsPerBlock + threadIdx.x; first < runs; first += stride) {
    Eight<T> held[kRunsPerThread];
#pragma unroll
    for (int i = 0; i < kRunsPerThread; ++i)
      held[i] = Eight<T>::load(x, min(first + i * kElementwiseThreads, runs - 1));
#pragma unroll
    for (int i = 0; i < kRunsPerThread; ++i) extent.add(held[i]);
  }
  if (blockIdx.x == 0 && threadIdx.x < count % 8) extent.add(to_float(x[8 * runs + threadIdx.x]));
  extent.share(kElementwiseThreads);
  if (threadIdx.x == 0) partial[blockIdx.x] = extent;
}

template <class Codec>
__global__ void __launch_bounds__(kMostThreads)
    fit_whole(const Extent<Codec::kNeedsLow>* partial, int count, const Codec codec) {
  Extent<Codec::kNeedsLow> extent;
  for (int i = threadIdx.x; i < count; i += blockDim.x) extent.add(partial[i]);
  extent.share(blockDim.x);
  if (threadIdx.x == 0) codec.write(0, codec.fit(extent));
}

template <class T, class Codec>
struct QuantizeUnderOneScale {
  const T* x;
  uint8_t* q;
  Codec codec;

  struct Loaded {
    Eight<T> values;
    typename Codec::Parameters parameters;
  };
  __device__ Loaded load(int64_t index) const { return {Eight<T>::load(x, index), codec.read(0)}; }
  __device__ void store(int64_t index, const Loaded& in) const {
    store_run<Codec::kBits>(q, index, codec.encode(in.values.floats() / Divisor(in.parameters.scale), in.parameters));
  }
};

template <class Codec>
void quantize_tiles_of_any_shape(const Context& context, FloatArray x, uint8_t* q, const Tiling& tiling, Codec codec) {
  const int64_t warps = std::min<int64_t>(ceil_div(tiling.height * tiling.width, 8 * kWarp), kMostThreads / kWarp);
  launch(context, quantize_any<Codec>, {tiling.tiles(), int(warps) * kWarp}, x, q, tiling, codec);
}

template <class T, class Codec>
void quantize_whole(const Context& context, Tensor x, uint8_t* q, Codec codec) {
  const int64_t count = x.numel(), runs = count / 8, rest = count % 8;
  if (codec.dynamic) {
    const int resident = 8 * attribute(context, cudaDevAttrMultiProcessorCount);
    const int blocks = int(std::min<int64_t>(ceil_div(count, 8 * kRunsPerBlock), resident));
    auto* partial = context.scratch<Extent<Codec::kNeedsLow>>(blocks);
    launch(context, partial_extents<T, Codec::kNeedsLow>, {blocks, kElementwiseThreads}, x.as<T>(), count, partial);
    launch(context, fit_whole<Codec>, {1, kMostThreads}, partial, blocks, codec);
    codec.dynamic = false;
  }
  elementwise(context, runs, QuantizeUnderOneScale<T, Codec>{x.as<T>(), q, codec});
  if (rest == 0) return;
  x.data = x.as<T>() + 8 * runs;
  quantize_tiles_of_any_shape(context, x, q + runs * Codec::kBits, Tiling::of(1, rest, Granularity::Tensor, 0), codec);
}

template <class Codec>
void quantize(const Context& context, Tensor x, Granularity granularity, int64_t group_size, Tensor q, Codec codec) {
  const Tiling tiling = Tiling::of(x.size(0), x.size(1), granularity, group_size);
  const int64_t tiles = tiling.tiles(), runs = tiling.width / 8;
  const int64_t threads = tiling.height > 1 ? ceil_div(tiling.height, kHeldRuns) * runs : ceil_div(runs, kHeldRuns);
  const bool holds = tiling.splits_into_eights() && threads <= kMostThreads;
  with_float(x.dtype, [&](auto tag) {
    using T = decltype(tag);
    if (holds) {
      const Team team = Team::of(int(tiling.height), int(runs));
      const Grid grid =
          team.threads > kWarp ? Grid{tiles, team.threads} : Grid{ceil_div(tiles * team.threads, 128), 128};
      const bool flat = tiling.rows == 1 && tiling.columns % tiling.width == 0;
      const auto kernel = flat ? quantize_held<T, Codec, true> : quantize_held<T, Codec, false>;
      launch(context, kernel, grid, x.as<T>(), q.as<uint8_t>(), tiling, tiles, team, codec);
    } else if (tiles == 1 && x.numel() > 8 * kMostThreads) {
      quantize_whole<T>(context, x, q.as<uint8_t>(), codec);
    } else {
      quantize_tiles_of_any_shape(context, x, q.as<uint8_t>(), tiling, codec);
    }
  });
}

}  // namespace qc::cuda
