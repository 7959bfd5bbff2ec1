// The dense product for sm80 and sm89: tiles of 128 x 128, in which each of eight warps has 32 x 64.
#include "cuda/tensor/dense.cuh"

namespace qc::tensor {
namespace {

constexpr int kTile = 128, kThreads = 256, kStages = 3;

struct Shared {
  uint8_t a[kStages][kTile * kLineBytes], b[kStages][kTile * kLineBytes];
  ColumnTable<kTile> columns;
};

template <class T>
QC_DEVICE void multiply_line(Sum<T> (&sums)[2][32], uint32_t a, int a_line, uint32_t b, int b_line) {
#pragma unroll
  for (int slice = 0; slice < 4; ++slice) {
    const Fragment left[2] = {load_left(a, a_line, slice), load_left(a, a_line + 16, slice)};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Fragment right = load_right(b, b_line + 16 * j, slice);
      for (int i = 0; i < 2; ++i) multiply_16<T>(sums[i] + 8 * j, left[i], right);
    }
  }
}

template <class T, bool Promoted>
__global__ void __launch_bounds__(kThreads) dense_by_warps(DenseProduct p, int tile_rows, int tile_columns, int steps) {
#ifndef QC_HOPPER
  Shared& shared = shared_as<Shared>();
  const Place place = place_of<16>(blockIdx.x, tile_rows, tile_columns);
  const int64_t top = int64_t{place.row} * kTile, left = int64_t{place.column} * kTile;
  const int a_line = warp_id() % 4 * 32, b_line = warp_id() / 4 * 64;
  const int64_t row = top + a_line + lane_id() / 4;

  const auto fetch = [&](int step) {
    if (step < steps) {
      copy_tile<kTile, kThreads>(shared_address(shared.a[step % kStages]), p.a, top, int64_t{step} * kLineBytes);
      copy_tile<kTile, kThreads>(shared_address(shared.b[step % kStages]), p.b, left, int64_t{step} * kLineBytes);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  if (threadIdx.x < kTile) shared.columns.set(threadIdx.x, ColumnTerms(p, left + threadIdx.x));

  std::conditional_t<Promoted, float, Sum<T>> sums[2][32] = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch(step + kStages - 1);
    const uint32_t a = shared_address(shared.a[step % kStages]), b = shared_address(shared.b[step % kStages]);
    if constexpr (Promoted) {
      float scales[4] = {1, 1, 1, 1};
      if (p.blocks) {
        const float of_b = BlockScales::of_b(p, left).at<T>(step);
        for (int i = 0; i < 4; ++i) scales[i] = BlockScales::of_a(p, row + 8 * i).at<T>(step) * of_b;
      }
      Sum<T> part[2][32] = {};
      multiply_line<T>(part, a, a_line, b, b_line);
#pragma unroll
      for (int i = 0; i < 64; ++i) sums[i / 32][i % 32] += part[i / 32][i % 32] * scales[i / 32 * 2 + i / 2 % 2];
    } else {
      multiply_line<T>(sums, a, a_line, b, b_line);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const RowTerms rows[2] = {{p, row + 16 * i}, {p, row + 16 * i + 8}};
    float floats[32];
    as_floats<T>(p, sums[i], rows, left + b_line, floats);
    finish(floats, rows, shared.columns, b_line,
           [&](int run, const auto& values) { store_run(p, row + 16 * i, left + b_line + 32 * run, values); });
  }
#endif
}

}  // namespace

void multiply_by_warps(const Context& context, const DenseProduct& p) {
  const int64_t rows = ceil_div(p.a.count, kTile), columns = ceil_div(p.b.count, kTile);
  with_variant(p, [&]<class T, bool Promoted>(T, std::bool_constant<Promoted>) {
    const Grid grid{rows * columns, kThreads, sizeof(Shared)};
    launch(context, dense_by_warps<T, Promoted>, grid, p, rows, columns, ceil_div(p.a.bytes, kLineBytes));
  });
}

}  // namespace qc::tensor
