// The persistent, warp-specialized GEMM for sm90. A cluster of two CTAs works through tiles of 256 x 256: each CTA has
// 128 rows of `a`, and multicasts half of `b` to both. In the producer warpgroup one thread issues the TMA loads and
// one warp loads the epilogue's vectors; two consumer warpgroups run the WGMMA mainloop and the epilogue.
#include "cuda/tensor/gemm.cuh"
#include "cuda/tensor/wgmma.cuh"

namespace qc::tensor {
namespace {

constexpr int kTile = 256, kThreads = 3 * kWarpgroupThreads, kStages = 4, kStoreStages = 2;

struct SharedStorage {
  uint8_t a[kStages][kTmaBoxBytes], b[kStages][2][kTmaBoxBytes];
  uint8_t staging[8][kStoreStages][16 * kSwizzleBytes];  // each warp's output for TMA, 64 columns a buffer
  EpilogueVectors<kTile> columns;
  StageBarriers stages[kStages], epilogue_barriers;
};

struct TmaDescriptors {
  CUtensorMap a, b, out;
};

struct Tiling {
  int rows, columns, k_tiles;
};

// TMA stores aligned rows of 16 bits that need no zero points, and all else is stored directly from registers. Each
// epilogue is a kernel of its own: jumping over the others' code costs 2 µs when the caches are cold.
enum class EpilogueKind { TmaFloat16, TmaBFloat16, Direct };

#ifdef QC_HOPPER

// The static tile scheduler: calls `f(m0, n0)` for this CTA's half of each of its cluster's tiles.
template <class F>
QC_DEVICE void for_each_tile(const Tiling& tiling, F&& f) {
  for (int tile = blockIdx.x / 2; tile < tiling.rows * tiling.columns; tile += gridDim.x / 2) {
    const TileCoord coord = swizzled_tile<8>(tile, tiling.rows, tiling.columns);
    f(coord.row * kTile + int(blockIdx.x % 2) * 128, coord.column * kTile);
  }
}

QC_DEVICE void produce(SharedStorage& shared, const TmaDescriptors& tma, const Tiling& tiling) {
  const int half = blockIdx.x % 2;
  uint32_t count = 0;
  for_each_tile(tiling, [&](int m0, int n0) {
    for (int k_tile = 0; k_tile < tiling.k_tiles; ++k_tile, ++count) {
      const int stage = count % kStages;
      StageBarriers& barriers = shared.stages[stage];
      producer_acquire(barriers, count / kStages);
      producer_expect_tx(barriers, 3 * kTmaBoxBytes);
      tma_load(shared.a[stage], barriers, tma.a, k_tile * kSwizzleBytes, 0, m0);
      tma_load_multicast(shared.b[stage][half], barriers, tma.b, k_tile * kSwizzleBytes, n0 + 128 * half);
    }
  });
}

// One warp loads each tile's column scales and biases, as soon as the epilogue of the tile before is done with them.
QC_DEVICE void load_epilogue_vectors(SharedStorage& shared, const GemmParams& p, const Tiling& tiling) {
  uint32_t phase = 0;
  for_each_tile(tiling, [&](int, int n0) {
    ColumnEpilogue terms[kTile / 32];
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) terms[i] = {p, n0 + 32 * i + lane_id()};
    producer_acquire(shared.epilogue_barriers, phase++);
#pragma unroll
    for (int i = 0; i < kTile / 32; ++i) shared.columns.set(32 * i + lane_id(), terms[i]);
    producer_commit(shared.epilogue_barriers);
  });
}

template <class T, int N>
QC_DEVICE void mma_k_tile(Accumulator<T> (&acc)[N], SmemDescriptor a, SmemDescriptor b, bool accumulate) {
  fence_registers(acc);
  wgmma_fence();
#pragma unroll
  for (int offset = 0; offset < kSwizzleBytes; offset += 32)
    wgmma_ss<T>(acc, a + offset, b + offset, accumulate || offset);
  wgmma_commit();
}

// Half of a warp's 16 x 256 outputs, rounded to 16 bits and held in registers until their TMA store.
struct TmaEpilogue {
  uint8_t (&staging)[kStoreStages][16 * kSwizzleBytes];
  const CUtensorMap& map;
  Fragment subtiles[2 * kStoreStages][2];
  int m0, n0;
  bool full = false;

  // Stores the left half of the outputs, and keeps the right.
  template <class S>
  QC_DEVICE void fill(DType dtype, const S (&acc)[128], const RowEpilogue (&rows)[2],
                      const EpilogueVectors<kTile>& columns) {
    epilogue(acc, rows, columns, 0, [&](int subtile, const auto& values) {
      if (subtile == 2 * kStoreStages) flush(), n0 += kTile / 2;
      for (int half = 0; half < 2; ++half) subtiles[subtile % (2 * kStoreStages)][half] = pack(dtype, values[half]);
      full = true;
    });
  }

  QC_DEVICE void flush() {
    if (!full) return;
    full = false;
    if (lane_id() == 0) tma_store_wait();
    __syncwarp();
#pragma unroll
    for (int subtile = 0; subtile < 2 * kStoreStages; ++subtile) {
      const uint32_t buffer = shared_address(staging[subtile / 2]);
      for (int half = 0; half < 2; ++half) {
        stmatrix(swizzled_address(buffer, 8 * half + lane_id() % 8, subtile % 2 * 4 + lane_id() / 8),
                 subtiles[subtile][half]);
      }
    }
    fence_proxy_async();
    __syncwarp();
    if (lane_id() == 0) {
      for (int i = 0; i < kStoreStages; ++i) tma_store(map, 2 * n0 + i * kSwizzleBytes, m0, shared_address(staging[i]));
    }
  }
};

// A consumer warpgroup's state in the pipeline.
struct Consumer {
  SharedStorage& shared;
  int warpgroup;  // 0 or 1
  uint32_t count = 0;

  QC_DEVICE SmemDescriptor a() const {
    return SmemDescriptor(shared.a[count % kStages] + warpgroup * 64 * kSwizzleBytes);
  }
  QC_DEVICE SmemDescriptor b() const { return SmemDescriptor(shared.b[count % kStages]); }
  QC_DEVICE void wait_stage() { consumer_wait(shared.stages[count % kStages], count / kStages); }
  QC_DEVICE void release_stage(uint32_t which) { consumer_release_cluster(shared.stages[which % kStages]); }

  // The rest of the previous tile's epilogue overlaps this mainloop, when the staging buffers have long been free. Each
  // warp flushes at a K tile of its own, since all CTAs storing at once saturate the path to L2.
  template <class T>
  QC_DEVICE void mainloop(Accumulator<T> (&acc)[128], int k_tiles, TmaEpilogue& tma_epilogue) {
    wait_stage();
    mma_k_tile<T>(acc, a(), b(), false);
    ++count;
#pragma unroll 1
    for (int k_tile = 1; k_tile < k_tiles; ++k_tile, ++count) {
      wait_stage();
      mma_k_tile<T>(acc, a(), b(), true);
      wgmma_wait<1>();
      release_stage(count - 1);
      if (k_tile == threadIdx.x / 32 * 2) tma_epilogue.flush();
    }
    tma_epilogue.flush();
    wgmma_wait<0>();
    fence_registers(acc);
    release_stage(count - 1);
  }

  // While one warpgroup promotes its partial sums to float32, the other has the tensor cores. Block scales cost a
  // twentieth of the time even if they are all 1, so there is a loop without them.
  template <class T, bool Scaled>
  QC_DEVICE void mainloop_promoted(float (&acc)[128], int k_tiles, const GemmParams& p, int row, int n0) {
    const BlockScales sources[4] = {BlockScales::of_a(p, row), BlockScales::of_a(p, row + 8), BlockScales::of_b(p, n0),
                                    BlockScales::of_b(p, n0 + 128)};
    float scales[4] = {1, 1, 1, 1};  // loaded one K tile ahead
    const auto fetch_scales = [&](int k_tile) {
      if (Scaled && k_tile < k_tiles) {
        for (int i = 0; i < 4; ++i) scales[i] = sources[i].at<T>(k_tile);
      }
    };
    fetch_scales(0);
    for (float& sum : acc) sum = 0;
    Accumulator<T> partial[64];
    wait_stage();
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma_k_tile<T>(partial, a(), b() + half * kTmaBoxBytes, false);
        const float factors[2] = {scales[0] * scales[2 + half], scales[1] * scales[2 + half]};
        if (half) {  // all that the next K tile needs is done while these WGMMAs run
          ++count;
          fetch_scales(k_tile + 1);
          if (k_tile + 1 < k_tiles) wait_stage();
        }
        wgmma_wait<0>();
        fence_registers(partial);
        if (half) release_stage(count - 1);
#pragma unroll
        for (int i = 0; i < 64; ++i) acc[64 * half + i] += partial[i] * factors[i / 2 % 2];
      }
    }
  }
};

template <class T, bool Promoted, EpilogueKind Kind>
QC_DEVICE void consume(SharedStorage& shared, const CUtensorMap& out, const GemmParams& p, const Tiling& tiling,
                       int warpgroup) {
  const int warp = (threadIdx.x - kWarpgroupThreads) / 32;
  __builtin_assume(tiling.k_tiles > 0);
  Consumer consumer{shared, warpgroup};
  TmaEpilogue tma_epilogue{shared.staging[warp], out};
  uint32_t phase = 0;
  for_each_tile(tiling, [&](int m0, int n0) {
    const int row = m0 + 16 * warp + lane_id() / 4;
    const RowEpilogue rows[2] = {{p, row}, {p, row + 8}};
    std::conditional_t<Promoted, float, Accumulator<T>> acc[128];
    if constexpr (Promoted) {
      p.blocks ? consumer.mainloop_promoted<T, true>(acc, tiling.k_tiles, p, row, n0)
               : consumer.mainloop_promoted<T, false>(acc, tiling.k_tiles, p, row, n0);
    } else {
      consumer.mainloop<T>(acc, tiling.k_tiles, tma_epilogue);
    }
    consumer_wait(shared.epilogue_barriers, phase++);
    if constexpr (Kind == EpilogueKind::Direct) {
      float floats[128];
      as_floats<T>(p, acc, rows, n0, floats);
      epilogue(floats, rows, shared.columns, 0,
               [&](int subtile, const auto& values) { store_subtile(p, row, n0 + 32 * subtile, values); });
    } else {
      tma_epilogue.m0 = m0 + 16 * warp, tma_epilogue.n0 = n0;
      tma_epilogue.fill(Kind == EpilogueKind::TmaFloat16 ? DType::F16 : DType::BF16, acc, rows, shared.columns);
      if (Promoted) tma_epilogue.flush();  // the partial sums need these registers
    }
    consumer_release(shared.epilogue_barriers);
  });
  tma_epilogue.flush();
  if (lane_id() == 0) tma_store_wait();
  __syncwarp();
}

#endif  // QC_HOPPER

template <class T, bool Promoted, EpilogueKind Kind>
__global__ void QC_CLUSTER_OF_TWO __launch_bounds__(kThreads, 1)
    gemm_sm90_kernel(const __grid_constant__ TmaDescriptors tma, const __grid_constant__ GemmParams p, Tiling tiling) {
#ifdef QC_HOPPER
  SharedStorage& shared = shared_as<SharedStorage>();
  if (threadIdx.x < kStages) mbarrier_init(shared.stages[threadIdx.x], 16);  // eight warps in each CTA
  if (threadIdx.x == kStages) mbarrier_init(shared.epilogue_barriers, 2 * kWarpgroupThreads, 32);
  if (threadIdx.x == 32) tma_prefetch_descriptor(tma.a), tma_prefetch_descriptor(tma.b);
  if (threadIdx.x == 64 && Kind != EpilogueKind::Direct) tma_prefetch_descriptor(tma.out);
  cluster_sync();
  // Each branch ends by waiting for the other CTA, which arrives at this one's mbarriers until it is done.
  if (const int warpgroup = warp_id() / 4; warpgroup == 0) {
    warpgroup_reg_dealloc();
    if (threadIdx.x == 0) produce(shared, tma, tiling);
    if (warp_id() == 1) load_epilogue_vectors(shared, p, tiling);
    __syncwarp();
    cluster_sync();
  } else {
    warpgroup_reg_alloc();
    consume<T, Promoted, Kind>(shared, tma.out, p, tiling, warpgroup - 1);
    cluster_sync();
  }
#endif
}

}  // namespace

void gemm_sm90(const Context& context, const GemmParams& p) {
  const bool use_tma_store = p.out.dtype != DType::F32 && p.b.count % 8 == 0 && !p.a_zero.data;
  const Rows out{static_cast<const uint8_t*>(p.out.data), p.a.count, 2 * p.b.count, 2 * p.b.count};
  const TmaDescriptors tma{make_tma_descriptor(p.a), make_tma_descriptor(p.b),
                           use_tma_store ? make_tma_descriptor(out, 1, 16) : CUtensorMap{}};
  const Tiling tiling{int(ceil_div(p.a.count, kTile)), int(ceil_div(p.b.count, kTile)),
                      int(ceil_div(p.a.bytes, kSwizzleBytes))};
  // No more clusters than finish in the least number of waves: the others would only draw power.
  const int64_t tiles = tiling.rows * tiling.columns;
  const int64_t clusters = ceil_div(tiles, ceil_div(tiles, sm_count(context) / 2));
  with_variant(p, [&]<class T, bool Promoted>(T, std::bool_constant<Promoted>) {
    const auto kernel = !use_tma_store              ? gemm_sm90_kernel<T, Promoted, EpilogueKind::Direct>
                        : p.out.dtype == DType::F16 ? gemm_sm90_kernel<T, Promoted, EpilogueKind::TmaFloat16>
                                                    : gemm_sm90_kernel<T, Promoted, EpilogueKind::TmaBFloat16>;
    launch(context, kernel, {2 * clusters, kThreads, sizeof(SharedStorage)}, tma, p, tiling);
  });
}

}  // namespace qc::tensor
