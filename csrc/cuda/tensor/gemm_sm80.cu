// The multistage GEMM for sm80 and sm89, on cp.async and mma.sync: CTA tiles of 128 x 128, and warp tiles of 32 x 64.
#include "cuda/tensor/gemm.cuh"

namespace qc::tensor {
namespace {

constexpr int kTile = 128, kThreads = 256, kStages = 3;

struct SharedStorage {
  uint8_t a[kStages][kTile * kSwizzleBytes], b[kStages][kTile * kSwizzleBytes];
  EpilogueVectors<kTile> columns;
};

template <class T>
QC_DEVICE void mma_k_tile(Accumulator<T> (&acc)[2][32], uint32_t a, int warp_m, uint32_t b, int warp_n) {
#pragma unroll
  for (int k_block = 0; k_block < 4; ++k_block) {
    const Fragment a_fragments[2] = {load_a_fragment(a, warp_m, k_block), load_a_fragment(a, warp_m + 16, k_block)};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Fragment b_fragment = load_b_fragment(b, warp_n + 16 * j, k_block);
      for (int i = 0; i < 2; ++i) mma_m16n16<T>(acc[i] + 8 * j, a_fragments[i], b_fragment);
    }
  }
}

template <class T, bool Promoted>
__global__ void __launch_bounds__(kThreads)
    gemm_sm80_kernel(GemmParams p, int tile_rows, int tile_columns, int k_tiles) {
#ifndef QC_HOPPER
  SharedStorage& shared = shared_as<SharedStorage>();
  const TileCoord coord = swizzled_tile<16>(blockIdx.x, tile_rows, tile_columns);
  const int64_t m0 = int64_t{coord.row} * kTile, n0 = int64_t{coord.column} * kTile;
  const int warp_m = warp_id() % 4 * 32, warp_n = warp_id() / 4 * 64;
  const int64_t row = m0 + warp_m + lane_id() / 4;

  const auto fetch = [&](int k_tile) {
    if (k_tile < k_tiles) {
      cp_async_tile<kTile, kThreads>(shared_address(shared.a[k_tile % kStages]), p.a, m0,
                                     int64_t{k_tile} * kSwizzleBytes);
      cp_async_tile<kTile, kThreads>(shared_address(shared.b[k_tile % kStages]), p.b, n0,
                                     int64_t{k_tile} * kSwizzleBytes);
    }
    cp_async_commit();
  };
#pragma unroll 1
  for (int k_tile = 0; k_tile < kStages - 1; ++k_tile) fetch(k_tile);
  if (threadIdx.x < kTile) shared.columns.set(threadIdx.x, ColumnEpilogue(p, n0 + threadIdx.x));

  std::conditional_t<Promoted, float, Accumulator<T>> acc[2][32] = {};
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
    cp_async_wait<kStages - 2>();
    __syncthreads();
    fetch(k_tile + kStages - 1);
    const uint32_t a = shared_address(shared.a[k_tile % kStages]), b = shared_address(shared.b[k_tile % kStages]);
    if constexpr (Promoted) {
      float scales[4] = {1, 1, 1, 1};
      if (p.blocks) {
        const float of_b = BlockScales::of_b(p, n0).at<T>(k_tile);
        for (int i = 0; i < 4; ++i) scales[i] = BlockScales::of_a(p, row + 8 * i).at<T>(k_tile) * of_b;
      }
      Accumulator<T> partial[2][32] = {};
      mma_k_tile<T>(partial, a, warp_m, b, warp_n);
#pragma unroll
      for (int i = 0; i < 64; ++i) acc[i / 32][i % 32] += partial[i / 32][i % 32] * scales[i / 32 * 2 + i / 2 % 2];
    } else {
      mma_k_tile<T>(acc, a, warp_m, b, warp_n);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const RowEpilogue rows[2] = {{p, row + 16 * i}, {p, row + 16 * i + 8}};
    float floats[32];
    as_floats<T>(p, acc[i], rows, n0 + warp_n, floats);
    epilogue(floats, rows, shared.columns, warp_n, [&](int subtile, const auto& values) {
      store_subtile(p, row + 16 * i, n0 + warp_n + 32 * subtile, values);
    });
  }
#endif
}

}  // namespace

void gemm_sm80(const Context& context, const GemmParams& p) {
  const int64_t rows = ceil_div(p.a.count, kTile), columns = ceil_div(p.b.count, kTile);
  with_variant(p, [&]<class T, Sum Kind>() {
    const LaunchConfig grid{rows * columns, kThreads, sizeof(SharedStorage)};
    launch(context, gemm_sm80_kernel<T, Kind != Sum::Plain>, grid, p, rows, columns,
           ceil_div(p.a.bytes, kSwizzleBytes));
  });
}

}  // namespace qc::tensor
