// The GEMM for few tokens on sm90, whose time is that of reading `b`. A and B are swapped: up to 64 rows of `b` are
// the WGMMA's A operand, so that a small M wastes little. Two consumer warpgroups take alternate K tiles, each from a
// TMA pipeline of its own, and the CTAs of a cluster split K further.
#include <algorithm>
#include <bit>

#include "cuda/tensor/scale_pipeline.cuh"
#include "cuda/tensor/split_k.cuh"
#include "cuda/tensor/wgmma.cuh"

namespace qc::tensor {
namespace {

constexpr int kRows = 64, kSlices = 2, kMaxStages = 6;
// After the consumers come a producer warp for each, and one warp for the block scales.
constexpr int kConsumerWarps = 4 * kSlices, kThreads = 32 * (kConsumerWarps + kSlices + 1);

template <int Tokens>
struct SharedStorage {
  struct alignas(1024) Stage {
    uint8_t b[kRows * kSwizzleBytes], a[Tokens * kSwizzleBytes];
  };
  StageBarriers barriers[kSlices][kMaxStages];
  ScalePipeline<Tokens, kRows / 8, 8, 3> scales;
  EpilogueVectors<kRows> columns;
  int32_t b_sums[kRows];
  RowEpilogue tokens[Tokens];
  // The launch leaves out those that it has no room for. At the end, the first ones hold the partial sums.
  Stage stages[kMaxStages][kSlices];
};

struct TmaDescriptors {
  CUtensorMap a, b;
};

struct Tiling {
  int rows, tokens;  // of a TMA box
  int last_m0;       // the last tile moves back to end with `a`, as in gemm_sm90.cuh
  int m_bits;        // the low bits of blockIdx.x that go along M: CTAs that share rows of `b` should be neighbours
  int k_tiles, split_k_tiles, stages;
};

#ifdef QC_HOPPER

// The K tiles of this CTA, when each of a cluster's has up to `each`.
struct KRange {
  int first, end;

  QC_DEVICE KRange(int k_tiles, int each) : first(blockIdx.y * each), end(min(first + each, k_tiles)) {}
};

template <int Tokens>
QC_DEVICE void produce(SharedStorage<Tokens>& shared, const TmaDescriptors& tma, const Tiling& tiling, int m0, int n0,
                       KRange k, int slice) {
  RingPosition at;
#pragma unroll 1
  for (int k_tile = k.first + slice; k_tile < k.end; k_tile += kSlices, at.advance(tiling.stages)) {
    StageBarriers& barriers = shared.barriers[slice][at.stage];
    if (at.phase) producer_acquire(barriers, at.phase);
    producer_expect_tx(barriers, (tiling.rows + tiling.tokens) * kSwizzleBytes);
    tma_load(shared.stages[at.stage][slice].b, barriers, tma.b, k_tile * kSwizzleBytes, 0, n0);
    tma_load(shared.stages[at.stage][slice].a, barriers, tma.a, k_tile * kSwizzleBytes, 0, m0);
  }
}

// Rows and tokens past a TMA box are stale bytes, whose sums are never stored.
template <class T, bool Scaled, int Tokens, class S>
QC_DEVICE void consume(SharedStorage<Tokens>& shared, const Tiling& tiling, int k_tiles, int warp,
                       S (&acc)[Tokens / 2]) {
  const int slice = warp / 4;
  const SmemDescriptor first(shared.stages[0][slice].b);
  RingPosition at;
  const auto add_k_tile = [&](auto&& factor_of) {
    const SmemDescriptor b = first + at.stage * int(sizeof(shared.stages[0]));
    StageBarriers& barriers = shared.barriers[slice][at.stage];
    Accumulator<T> partial[Tokens / 2];
    consumer_wait(barriers, at.phase);
    wgmma_k_tile<T>(partial, b, b + kRows * kSwizzleBytes, false);
    at.advance(tiling.stages);
    wgmma_wait<0>();
    fence_registers(partial);
    consumer_release_warp(barriers);
#pragma unroll
    for (int i = 0; i < Tokens / 2; ++i) acc[i] += partial[i] * factor_of(i);
  };
  if constexpr (Scaled) {
    uint32_t count = 0;
#pragma unroll 1
    for (int left = k_tiles - slice; left > 0; shared.scales.release(count++)) {
      const auto* scales = shared.scales.wait(count) + slice;
#pragma unroll 1
      for (const int end = max(left - kScaleTiles, 0); left > end; left -= kSlices, scales += kSlices) {
        const float of_rows[2] = {scales->b.at[warp % 4 * 2], scales->b.at[warp % 4 * 2 + 1]};
        float of_tokens[Tokens / 4];
        for (int i = 0; i < Tokens / 4; ++i) of_tokens[i] = scales->a[lane_id() % 4 * 2 + i / 2 * 8 + i % 2];
        add_k_tile([&](int i) { return of_tokens[i / 4 * 2 + i % 2] * of_rows[i / 2 % 2]; });
      }
    }
  } else {
#pragma unroll 1
    for (int i = slice; i < k_tiles; i += kSlices) add_k_tile([](int) { return 1; });
  }
}

#endif  // QC_HOPPER

template <class T, Sum Kind, int Tokens>
__global__ void __launch_bounds__(kThreads, swapped_ctas_per_sm(Tokens))
    gemm_swapped_kernel(const __grid_constant__ Tiling tiling, const __grid_constant__ TmaDescriptors tma,
                        const __grid_constant__ GemmParams p) {
#ifdef QC_HOPPER
  using S = std::conditional_t<Kind == Sum::Plain, Accumulator<T>, float>;
  auto& shared = shared_as<SharedStorage<Tokens>>();
  const int warp = warp_id(), helper = warp - kConsumerWarps;
  const int top = (blockIdx.x & (1 << tiling.m_bits) - 1) * Tokens, n0 = (blockIdx.x >> tiling.m_bits) * tiling.rows;
  if (top >= tiling.last_m0 + tiling.tokens) return;
  const int m0 = min(top, tiling.last_m0);
  const KRange k(tiling.k_tiles, tiling.split_k_tiles);
  if (helper >= 0 && elect_one()) {
    if (helper < kSlices) {
      tma_prefetch_descriptor(helper ? tma.a : tma.b);
      for (StageBarriers& barriers : shared.barriers[helper]) mbarrier_init(barriers, 4);
    } else if (Kind == Sum::Scaled) {
      shared.scales.init(32 * kConsumerWarps);
    }
  }
  __syncthreads();
  if (helper >= 0 && helper < kSlices && elect_one()) produce(shared, tma, tiling, m0, n0, k, helper);
  if (uint32_t count = 0; Kind == Sum::Scaled && helper == kSlices)
    shared.scales.template produce<T>(p, m0, n0, k.first, k.end, count);

  S acc[Tokens / 2] = {};
  if (helper < 0) {
    // Nothing waits for these loads until the sums are done.
    const int column = threadIdx.x < kRows ? n0 + threadIdx.x : INT_MAX, token = threadIdx.x - kWarpgroupThreads;
    const ColumnEpilogue column_terms(p, column);
    const RowEpilogue token_terms(p, token >= 0 && token < Tokens ? m0 + token : INT_MAX);
    const int32_t b_sum = std::is_same_v<T, int8_t> && column < p.b.count ? p.b_sums.at(column, 0) : 0;
    consume<T, Kind == Sum::Scaled>(shared, tiling, k.end - k.first, warp, acc);
    if (threadIdx.x < kRows) shared.columns.set(threadIdx.x, column_terms), shared.b_sums[threadIdx.x] = b_sum;
    if (token >= 0 && token < Tokens) shared.tokens[token] = token_terms;
    named_barrier_sync(1);
  }

  auto& partial_sums = *reinterpret_cast<PartialSums<S, Tokens, kConsumerWarps>*>(shared.stages);
  if (helper < 0) partial_sums.put(warp, acc);
  __syncwarp();
  const int rows = min(int(p.b.count) - n0, tiling.rows);
  // Only the consumers read. racecheck reports the other warps' reads, though the same barrier orders them.
  const int tokens = helper < 0 ? tiling.tokens : 0;
  partial_sums.template reduce<32 * kConsumerWarps, Tokens / 16>(
      kRows, tokens, [&](int token, int row, const S(&sums)[4]) {
        const RowEpilogue terms = shared.tokens[token];
        Floats<4> values;
        for (int i = 0; i < 4; ++i) {
          float sum = sums[i];
          if (std::is_same_v<T, int8_t> && p.a_zero.data)
            sum = int64_t(sums[i]) - int64_t{terms.zero} * shared.b_sums[row + i];
          values.at[i] = fmaf(sum * terms.scale, shared.columns.scale[row + i], shared.columns.bias[row + i]);
        }
        if (row < rows) p.out.store_four((m0 + token) * p.b.count + n0 + row, rows - row, p.b.count % 4 == 0, values);
      });
#endif
}

template <class T, Sum Kind, int Tokens>
void launch_tiles(const Context& context, const GemmParams& p, const SwappedTiles& tiles) {
  using Storage = SharedStorage<Tokens>;
  constexpr int kHeadBytes = offsetof(Storage, stages), kStageBytes = sizeof(Storage::stages[0]);
  static_assert(2 * kStageBytes >= sizeof(PartialSums<float, Tokens, kConsumerWarps>));
  const int64_t m_tiles = ceil_div(p.a.count, Tokens), n_tiles = ceil_div(p.b.count, tiles.rows);
  const int m_bits = std::bit_width(uint64_t(m_tiles - 1));
  LaunchConfig grid{.blocks = n_tiles << m_bits, .threads = kThreads, .cluster = tiles.split_k};
  // CTAs share an SM rather than wait for one.
  const int per_sm =
      std::min<int64_t>(ceil_div(m_tiles * n_tiles * tiles.split_k, sm_count(context)), swapped_ctas_per_sm(Tokens));
  const int room = ((kMaxSharedBytes + 1024) / per_sm - 2048 - kHeadBytes) / kStageBytes;
  const int stages = std::min(room, kMaxStages), k_tiles = ceil_div(p.a.bytes, kSwizzleBytes);
  grid.shared_bytes = kHeadBytes + stages * kStageBytes;
  const int tokens = std::min<int64_t>(p.a.count, Tokens);
  const Tiling tiling{
      tiles.rows, tokens, int(p.a.count - tokens), m_bits, k_tiles, int(ceil_div(k_tiles, tiles.split_k)), stages};
  const TmaDescriptors tma{make_tma_descriptor(p.a, {tiling.tokens}), make_tma_descriptor(p.b, {tiling.rows})};
  launch(context, gemm_swapped_kernel<T, Kind, Tokens>, grid, tiling, tma, p);
}

}  // namespace

void gemm_swapped_sm90(const Context& context, const GemmParams& p, const SwappedTiles& tiles) {
  with_variant(p, [&]<class T, Sum Kind>() {
    if (tiles.tokens == 16) return launch_tiles<T, Kind, 16>(context, p, tiles);
    if (tiles.tokens == 32) return launch_tiles<T, Kind, 32>(context, p, tiles);
    launch_tiles<T, Kind, 64>(context, p, tiles);
  });
}

}  // namespace qc::tensor
