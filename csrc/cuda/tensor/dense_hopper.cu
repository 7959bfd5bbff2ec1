// The dense product for Hopper. A cluster of two blocks works through tiles of 256 x 256: each block has 128 rows of
// `a`, and fetches half of `b` for both. One thread drives the copy engine, and two warpgroups multiply.
#include "cuda/tensor/dense.cuh"
#include "cuda/tensor/hopper.cuh"

namespace qc::tensor {
namespace {

constexpr int kTile = 256, kThreads = 3 * kGroupThreads, kStages = 4;

struct Shared {
  uint8_t a[kStages][kBoxBytes], b[kStages][2][kBoxBytes];
  ColumnTable<kTile> columns[2];  // for alternate tiles
  Handover stages[kStages];
};

struct Tiling {
  int rows, columns, steps;
};

#ifdef QC_HOPPER

// Calls `f(top, left)` for this block's half of each of its cluster's tiles.
template <class F>
QC_DEVICE void each_tile(const Tiling& tiling, F&& f) {
  for (int tile = blockIdx.x / 2; tile < tiling.rows * tiling.columns; tile += gridDim.x / 2) {
    const Place place = place_of<8>(tile, tiling.rows, tiling.columns);
    f(place.row * kTile + int(blockIdx.x % 2) * 128, place.column * kTile);
  }
}

QC_DEVICE void produce(Shared& shared, const CUtensorMap& a, const CUtensorMap& b, const Tiling& tiling) {
  const int half = blockIdx.x % 2;
  uint32_t count = 0;
  each_tile(tiling, [&](int top, int left) {
    for (int step = 0; step < tiling.steps; ++step, ++count) {
      const int stage = count % kStages;
      Handover& handover = shared.stages[stage];
      await_empty(handover, count / kStages);
      announce(handover, 3 * kBoxBytes);
      copy_box(shared.a[stage], handover, a, step * kLineBytes, 0, top);
      copy_box_to_pair(shared.b[stage][half], handover, b, step * kLineBytes, left + 128 * half);
    }
  });
}

template <class T, int N>
QC_DEVICE void multiply_line(Sum<T> (&sums)[N], Operand a, Operand b, bool keep) {
  pin(sums);
  begin_products();
#pragma unroll
  for (int offset = 0; offset < kLineBytes; offset += 32)
    multiply_group<T>(sums, a + offset, b + offset, keep || offset);
  commit_products();
}

// One warpgroup's way through the stages.
struct Consumer {
  Shared& shared;
  int group;  // 0 or 1
  uint32_t count = 0;

  QC_DEVICE Operand a() const { return Operand(shared.a[count % kStages] + group * 64 * kLineBytes); }
  QC_DEVICE Operand b() const { return Operand(shared.b[count % kStages]); }
  QC_DEVICE void await_stage() { await_full(shared.stages[count % kStages], count / kStages); }
  QC_DEVICE void release_stage(uint32_t which) { release_to_pair(shared.stages[which % kStages]); }

  template <class T>
  QC_DEVICE void accumulate(Sum<T> (&sums)[128], int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++count) {
      await_stage();
      multiply_line<T>(sums, a(), b(), true);
      await_products<1>();
      if (step) release_stage(count - 1);
    }
    await_products<0>();
    pin(sums);
    release_stage(count - 1);
  }

  // While one group adds its part into float32, the other has the tensor cores.
  template <class T>
  QC_DEVICE void promote(float (&sums)[128], int steps, const DenseProduct& p, int row, int left) {
    const BlockScales sources[4] = {BlockScales::of_a(p, row), BlockScales::of_a(p, row + 8),
                                    BlockScales::of_b(p, left), BlockScales::of_b(p, left + 128)};
    float scales[4] = {1, 1, 1, 1};  // fetched a step ahead
    const auto fetch_scales = [&](int step) {
      if (!p.blocks || step == steps) return;
      for (int i = 0; i < 4; ++i) scales[i] = sources[i].at<T>(step);
    };
    fetch_scales(0);
    Sum<T> part[64];
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++count) {
      await_stage();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_line<T>(part, a(), b() + half * kBoxBytes, false);
        const float factors[2] = {scales[0] * scales[2 + half], scales[1] * scales[2 + half]};
        if (half) fetch_scales(step + 1);
        await_products<0>();
        pin(part);
        if (half) release_stage(count);
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[64 * half + i] += part[i] * factors[i / 2 % 2];
      }
    }
  }
};

template <class T, bool Promoted>
QC_DEVICE void consume(Shared& shared, const DenseProduct& p, const Tiling& tiling, int group) {
  const int thread = threadIdx.x - kGroupThreads;
  Consumer consumer{shared, group};
  uint32_t tiles = 0;
  each_tile(tiling, [&](int top, int left) {
    const int row = top + thread / 32 * 16 + lane_id() / 4;
    const RowTerms rows[2] = {{p, row}, {p, row + 8}};
    const ColumnTerms column(p, left + thread);
    std::conditional_t<Promoted, float, Sum<T>> sums[128] = {};
    if constexpr (Promoted) {
      consumer.promote<T>(sums, tiling.steps, p, row, left);
    } else {
      consumer.accumulate<T>(sums, tiling.steps);
    }
    ColumnTable<kTile>& table = shared.columns[tiles++ % 2];
    table.set(thread, column);
    sync_groups(1);
    finish<T>(p, sums, row, rows, left, table, 0);
  });
}

#endif  // QC_HOPPER

template <class T, bool Promoted>
__global__ void QC_IN_PAIRS __launch_bounds__(kThreads, 1)
    dense_on_hopper(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
                    const __grid_constant__ DenseProduct p, Tiling tiling) {
#ifdef QC_HOPPER
  Shared& shared = shared_as<Shared>();
  if (threadIdx.x < kStages) initialize(shared.stages[threadIdx.x], 16);  // eight warps in each block
  sync_cluster();
  // Each branch ends by waiting for the other block, which writes to this one's barriers until it is done.
  if (const int group = warp_id() / 4; group == 0) {
    give_registers();
    if (threadIdx.x == 0) produce(shared, a, b, tiling);
    __syncwarp();
    sync_cluster();
  } else {
    take_registers();
    consume<T, Promoted>(shared, p, tiling, group - 1);
    sync_cluster();
  }
#endif
}

}  // namespace

void multiply_on_hopper(const Context& context, const DenseProduct& p) {
  const CUtensorMap a = box_map(p.a), b = box_map(p.b);
  const Tiling tiling{int(ceil_div(p.a.count, kTile)), int(ceil_div(p.b.count, kTile)),
                      int(ceil_div(p.a.bytes, kLineBytes))};
  const int clusters = std::min(tiling.rows * tiling.columns, multiprocessors(context) / 2);
  with_variant(p, [&]<class T, bool Promoted>(T, std::bool_constant<Promoted>) {
    launch(context, dense_on_hopper<T, Promoted>, {2 * clusters, kThreads, sizeof(Shared)}, a, b, p, tiling);
  });
}

}  // namespace qc::tensor
