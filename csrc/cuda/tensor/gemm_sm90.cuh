// The persistent, warp-specialized GEMM for sm90. Each CTA works through tiles of 128 rows of `a` and up to 256 of `b`,
// and CTAs that are paired in a cluster each multicast half of `b`. In the producer warpgroup one thread issues the
// TMA loads, one warp loads the epilogue's vectors and one the block scales; two consumer warpgroups run the WGMMA
// mainloop and the epilogue.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda/tensor/scale_pipeline.cuh"
#include "cuda/tensor/wgmma.cuh"

namespace qc::tensor::persistent {

constexpr int kTileM = 128, kConsumerWarps = 8, kThreads = 3 * kWarpgroupThreads;

// TMA stores aligned rows of 16 bits that need no zero points, and all else is stored directly from registers. Each
// epilogue is a kernel of its own: jumping over the other's code costs 2 µs when the caches are cold.
inline bool stores_by_tma(const GemmParams& p) {
  return p.out.dtype != DType::F32 && p.b.count % 8 == 0 && !p.a_zero.data;
}

template <class Operand, Sum Kind, int Width, bool TmaStore>
struct Config {
  using T = Operand;
  static constexpr Sum kSum = Kind;
  static constexpr int kWidth = Width;
  static constexpr bool kTmaStore = TmaStore;
  // A warp's output is stored in boxes of 16 x 64, so many of them at a time. A plain sum has the registers to keep the
  // rest during its next tile, and scaled ones have short tiles; for the others a fourth stage is worth more.
  static constexpr int kBoxes = (Width + 63) / 64;
  static constexpr int kStagedBoxes =
      Kind == Sum::Scaled || (Kind == Sum::Promoted && kBoxes < 4) ? kBoxes : std::min(kBoxes, 2);
  static constexpr int kScaleRows = std::gcd(Width, kScaleBlock);  // the rows of `b` that surely share a scale

  using Staging = uint8_t[kStagedBoxes][16 * kSwizzleBytes];
  using Scales =
      std::conditional_t<Kind == Sum::Scaled, ScalePipeline<kTileM, Width / kScaleRows, kScaleRows, 2>, char>;
  static constexpr int kOtherBytes =
      kConsumerWarps * sizeof(Staging) + sizeof(EpilogueVectors<Width>) + sizeof(Scales) + 256;
  static constexpr int kStages = (kMaxSharedBytes - kOtherBytes) / ((kTileM + Width) * kSwizzleBytes);
};

template <class C>
struct SharedStorage {
  uint8_t a[C::kStages][kTileM * kSwizzleBytes], b[C::kStages][C::kWidth * kSwizzleBytes];
  typename C::Staging staging[kConsumerWarps];
  EpilogueVectors<C::kWidth> columns;
  StageBarriers stages[C::kStages], epilogue_barriers;
  typename C::Scales scales;
};

struct TmaDescriptors {
  CUtensorMap a, b, out;
};

struct Tiling {
  int rows, columns;  // of a cluster's tiles
  int k_tiles;
  // TMA takes longer to fill rows past the end with zeros than to load them. So a box has no more rows than `a`, and
  // the last tile moves back to end with it. Where tiles overlap, both store the same values.
  int a_rows, last_m0;

#ifdef QC_HOPPER
  // The static tile scheduler: calls `f(m0, n0)` for this CTA's part of each of its cluster's tiles.
  template <int Width, class F>
  QC_DEVICE void for_each_tile(F&& f) const {
    for (int tile = blockIdx.x; tile < rows * columns; tile += gridDim.x) {
      const TileCoord coord = rows == 1 ? TileCoord{0, tile} : swizzled_tile<8>(tile, rows, columns);
      f(min(int(coord.row * gridDim.y + blockIdx.y) * kTileM, last_m0), coord.column * Width);
    }
  }
#endif
};

#ifdef QC_HOPPER

template <class C>
QC_DEVICE void produce(SharedStorage<C>& shared, const TmaDescriptors& tma, const Tiling& tiling) {
  const int b_row = blockIdx.y * (C::kWidth / 2);
  RingPosition at;
  tiling.for_each_tile<C::kWidth>([&](int m0, int n0) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < tiling.k_tiles; ++k_tile, at.advance(C::kStages)) {
      StageBarriers& barriers = shared.stages[at.stage];
      producer_acquire(barriers, at.phase);
      producer_expect_tx(barriers, (tiling.a_rows + C::kWidth) * kSwizzleBytes);
      const int offset = k_tile * kSwizzleBytes;
      if (gridDim.y == 1) {
        tma_load(shared.b[at.stage], barriers, tma.b, offset, 0, n0);
      } else {
        tma_load_multicast(shared.b[at.stage] + b_row * kSwizzleBytes, barriers, tma.b, offset, n0 + b_row);
      }
      tma_load(shared.a[at.stage], barriers, tma.a, offset, 0, m0);
    }
  });
}

// One warp loads each tile's column scales and biases, as soon as the epilogue of the tile before is done with them.
template <class C>
QC_DEVICE void load_epilogue_vectors(SharedStorage<C>& shared, const GemmParams& p, const Tiling& tiling) {
  uint32_t phase = 0;
  tiling.for_each_tile<C::kWidth>([&](int, int n0) {
    ColumnEpilogue terms[C::kWidth / 32];
#pragma unroll
    for (int i = 0; i < C::kWidth / 32; ++i) terms[i] = {p, n0 + 32 * i + lane_id()};
    producer_acquire(shared.epilogue_barriers, phase++);
#pragma unroll
    for (int i = 0; i < C::kWidth / 32; ++i) shared.columns.set(32 * i + lane_id(), terms[i]);
    producer_commit(shared.epilogue_barriers);
  });
}

// A warp's 16 rows of outputs, rounded to 16 bits and held in registers until their TMA store. If the subtiles of 32
// columns are odd in number, the last box overlaps the one before.
template <class C>
struct TmaEpilogue {
  static constexpr int kSubtiles = C::kWidth / 32;

  typename C::Staging& staging;
  const CUtensorMap& map;
  Fragment subtiles[kSubtiles][2];
  int m0, n0;
  bool pending = false;

  // Stores as many boxes as can be staged, and keeps the rest for `flush`.
  template <class S>
  QC_DEVICE void fill(DType dtype, const S (&acc)[C::kWidth / 2], const RowEpilogue (&rows)[2],
                      const EpilogueVectors<C::kWidth>& columns) {
    epilogue<C::kSum != Sum::Scaled>(acc, rows, columns, 0, [&](int subtile, const auto& values) {
      for (int half = 0; half < 2; ++half) subtiles[subtile][half] = pack(dtype, values[half]);
      if (subtile == first_subtile(C::kStagedBoxes - 1) + 1) store_boxes<0, C::kStagedBoxes>();
    });
    pending = C::kStagedBoxes < C::kBoxes;
  }

  QC_DEVICE void flush() {
    if (pending) store_boxes<C::kStagedBoxes, C::kBoxes>();
    pending = false;
  }

  static QC_DEVICE constexpr int first_subtile(int box) { return std::min(2 * box, kSubtiles - 2); }

  template <int First, int End>
  QC_DEVICE void store_boxes() {
    if (lane_id() == 0) tma_store_wait();
    __syncwarp();
#pragma unroll
    for (int box = First; box < End; ++box) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t buffer = shared_address(staging[box - First]);
        stmatrix(swizzled_address(buffer, i % 2 * 8 + lane_id() % 8, i / 2 * 4 + lane_id() / 8),
                 subtiles[first_subtile(box) + i / 2][i % 2]);
      }
    }
    fence_proxy_async();
    __syncwarp();
    if (lane_id() == 0) {
#pragma unroll
      for (int box = First; box < End; ++box) {
        tma_store(map, 2 * (n0 + 32 * first_subtile(box)), m0, shared_address(staging[box - First]));
      }
    }
  }
};

// A consumer warpgroup's state in the pipelines.
template <class C>
struct Consumer {
  using T = typename C::T;
  static constexpr int kSums = C::kWidth / 2;

  SharedStorage<C>& shared;
  const Tiling& tiling;
  int warp;  // among the consumers
  RingPosition at;
  uint32_t scale_count = 0;
  // They move with the stage, so that nothing is left to work out between a promotion and the next WGMMA.
  SmemDescriptor a{shared.a[0] + warp / 4 * 64 * kSwizzleBytes}, b{shared.b[0]};

  QC_DEVICE void wait_stage() { consumer_wait(shared.stages[at.stage], at.phase); }
  QC_DEVICE void release_stage(int stage) { consumer_release_cluster(shared.stages[stage], gridDim.y); }

  // Moves on to the next stage, and gives the one that it leaves.
  QC_DEVICE int advance() {
    const int stage = at.stage;
    at.advance(C::kStages);
    a = a + (at.stage - stage) * int(sizeof(shared.a[0])), b = b + (at.stage - stage) * int(sizeof(shared.b[0]));
    return stage;
  }

  // The rest of the previous tile's epilogue overlaps this mainloop, when the staging buffers have long been free. Each
  // warp flushes at a K tile of its own, since all CTAs storing at once saturate the path to L2.
  QC_DEVICE void mainloop(Accumulator<T> (&acc)[kSums], TmaEpilogue<C>& tma_epilogue) {
    wait_stage();
    wgmma_k_tile<T>(acc, a, b, false);
    int previous = advance();
#pragma unroll 1
    for (int k_tile = 1; k_tile < tiling.k_tiles; ++k_tile) {
      wait_stage();
      wgmma_k_tile<T>(acc, a, b, true);
      wgmma_wait<1>();
      release_stage(previous);
      previous = advance();
      if (k_tile == threadIdx.x / 32 * 2) tma_epilogue.flush();
    }
    tma_epilogue.flush();
    wgmma_wait<0>();
    fence_registers(acc);
    release_stage(previous);
  }

  // While one warpgroup promotes its partial sums to float32, the other has the tensor cores.
  QC_DEVICE void mainloop_promoted(float (&acc)[kSums]) {
    for (float& sum : acc) sum = 0;
    wait_stage();
    if constexpr (C::kSum == Sum::Scaled) {
#pragma unroll 1
      for (int left = tiling.k_tiles; left > 0; shared.scales.release(scale_count++)) {
        const auto* scales = shared.scales.wait(scale_count);
        const int own_row = 16 * warp + lane_id() / 4;
#pragma unroll 1
        for (const int end = max(left - kScaleTiles, 0); left > end; ++scales) {
          const auto of_b = scales->b;
          const float of_a[2] = {scales->a[own_row], scales->a[own_row + 8]};
          promote_k_tile(acc, --left, [&](int group, int row) { return of_b.at[group] * of_a[row]; });
        }
      }
    } else {
#pragma unroll 1
      for (int left = tiling.k_tiles; left > 0;) promote_k_tile(acc, --left, [](int, int) { return 1.0f; });
    }
  }

  // The widest tiles have no registers for all partial sums at once, and go in two parts. All that the promotion and
  // the next K tile need is done while the WGMMAs run.
  template <class Factor>
  QC_DEVICE void promote_k_tile(float (&acc)[kSums], int tiles_after, Factor&& factor_of) {
    constexpr int kParts = C::kWidth > 192 ? 2 : 1, kPartSums = kSums / kParts, kGroups = C::kWidth / C::kScaleRows;
    Accumulator<T> partial[kPartSums];
    float factors[2 * kGroups];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      wgmma_k_tile<T>(partial, a, b + part * 2 * kPartSums * kSwizzleBytes, false);
      if (part == 0) {
        for (int i = 0; i < 2 * kGroups; ++i) factors[i] = factor_of(i / 2, i % 2);
      }
      const bool last = part == kParts - 1;
      const int stage = last ? advance() : 0;
      if (last && tiles_after) wait_stage();
      wgmma_wait<0>();
      fence_registers(partial);
      if (last) release_stage(stage);
#pragma unroll
      for (int i = 0; i < kPartSums; ++i) {
        const int j = part * kPartSums + i;
        acc[j] += partial[i] * factors[2 * j / C::kScaleRows * 2 + j / 2 % 2];
      }
    }
  }
};

template <class C>
QC_DEVICE void consume(SharedStorage<C>& shared, const CUtensorMap& out, const GemmParams& p, const Tiling& tiling,
                       int warp) {
  __builtin_assume(tiling.k_tiles > 0);
  Consumer<C> consumer{shared, tiling, warp};
  TmaEpilogue<C> tma_epilogue{shared.staging[warp], out};
  uint32_t phase = 0;
  tiling.for_each_tile<C::kWidth>([&](int m0, int n0) {
    const int row = m0 + 16 * warp + lane_id() / 4;
    const RowEpilogue rows[2] = {{p, row}, {p, row + 8}};
    std::conditional_t<C::kSum == Sum::Plain, Accumulator<typename C::T>, float> acc[C::kWidth / 2];
    if constexpr (C::kSum == Sum::Plain) {
      consumer.mainloop(acc, tma_epilogue);
    } else {
      consumer.mainloop_promoted(acc);
    }
    consumer_wait(shared.epilogue_barriers, phase++);
    if constexpr (C::kTmaStore) {
      tma_epilogue.m0 = m0 + 16 * warp, tma_epilogue.n0 = n0;
      tma_epilogue.fill(p.out.dtype, acc, rows, shared.columns);
      if (C::kSum != Sum::Plain) tma_epilogue.flush();  // the partial sums need these registers
    } else {
      float floats[C::kWidth / 2];
      as_floats<typename C::T>(p, acc, rows, n0, floats);
      epilogue(floats, rows, shared.columns, 0,
               [&](int subtile, const auto& values) { store_subtile(p, row, n0 + 32 * subtile, values); });
    }
    consumer_release(shared.epilogue_barriers);
  });
  tma_epilogue.flush();
  if (lane_id() == 0) tma_store_wait();
  __syncwarp();
}

#endif  // QC_HOPPER

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_sm90_kernel(const __grid_constant__ TmaDescriptors tma, const __grid_constant__ GemmParams p,
                     const __grid_constant__ Tiling tiling) {
#ifdef QC_HOPPER
  SharedStorage<C>& shared = shared_as<SharedStorage<C>>();
  const int warp = warp_id();
  if (warp == 0 && elect_one()) {
    tma_prefetch_descriptor(tma.b), tma_prefetch_descriptor(tma.a);
    for (StageBarriers& barriers : shared.stages) mbarrier_init(barriers, kConsumerWarps * gridDim.y);
  }
  if (warp == 1 && elect_one()) {
    if (C::kTmaStore) tma_prefetch_descriptor(tma.out);
    mbarrier_init(shared.epilogue_barriers, 32 * kConsumerWarps, 32);
    if constexpr (C::kSum == Sum::Scaled) shared.scales.init(32 * kConsumerWarps);
  }
  __syncthreads();
  const auto meet_peers = [&] {
    if (gridDim.y > 1) cluster_sync_relaxed();
  };
  meet_peers();
  // Each branch ends by waiting for the other CTAs, which arrive at this one's mbarriers until they are done.
  if (warp < 4) {
    warpgroup_reg_dealloc();
    if (warp == 0 && elect_one()) produce(shared, tma, tiling);
    if (warp == 1) load_epilogue_vectors(shared, p, tiling);
    if constexpr (C::kSum == Sum::Scaled) {
      if (uint32_t count = 0; warp == 2) {
        tiling.for_each_tile<C::kWidth>([&](int m0, int n0) {
          shared.scales.template produce<typename C::T>(p, m0, n0, 0, tiling.k_tiles, count);
        });
      }
    }
    __syncwarp();
    meet_peers();
  } else {
    warpgroup_reg_alloc();
    consume(shared, tma.out, p, tiling, warp - 4);
    meet_peers();
  }
#endif
}

template <class C>
void launch_tiles(const Context& context, const GemmParams& p, const WideTiles& tiles) {
  static_assert(sizeof(SharedStorage<C>) <= kMaxSharedBytes);
  const Rows out{static_cast<const uint8_t*>(p.out.data), p.a.count, 2 * p.b.count, 2 * p.b.count};
  const int size = tiles.paired ? 2 : 1, a_rows = std::min<int64_t>(p.a.count, kTileM);
  const TmaDescriptors tma{make_tma_descriptor(p.a, {a_rows}), make_tma_descriptor(p.b, {C::kWidth / size}),
                           C::kTmaStore ? make_tma_descriptor(out, {16}) : CUtensorMap{}};
  const Tiling tiling{int(ceil_div(p.a.count, kTileM * size)), int(ceil_div(p.b.count, C::kWidth)),
                      int(ceil_div(p.a.bytes, kSwizzleBytes)), a_rows, int(p.a.count - a_rows)};
  // No more clusters than finish in the least number of waves: the others would only draw power.
  const int64_t count = tiling.rows * tiling.columns,
                clusters = ceil_div(count, ceil_div(count, sm_count(context) / size));
  launch(context, gemm_sm90_kernel<C>, {clusters, kThreads, sizeof(SharedStorage<C>), size}, tma, p, tiling);
}

// The operands and sums that models are served with have a kernel for each of these widths. They are compiled in files
// of their own, to be built side by side.
constexpr int kWidths[] = {256, 224, 192, 160, 128, 96, 64};

template <class T, Sum Kind>
void launch_any_width(const Context& context, const GemmParams& p, const WideTiles& tiles) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    ((tiles.width == kWidths[I] ? launch_tiles<Config<T, Kind, kWidths[I], true>>(context, p, tiles) : void()), ...);
  }(std::make_index_sequence<std::size(kWidths)>{});
}

extern template void launch_any_width<E4M3FN, Sum::Promoted>(const Context&, const GemmParams&, const WideTiles&);
extern template void launch_any_width<E4M3FN, Sum::Scaled>(const Context&, const GemmParams&, const WideTiles&);
extern template void launch_any_width<int8_t, Sum::Plain>(const Context&, const GemmParams&, const WideTiles&);

}  // namespace qc::tensor::persistent
