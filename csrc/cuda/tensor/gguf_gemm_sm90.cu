// gguf_matmul for up to 32 tokens on sm90. A and B are swapped: each of 16 consumer warps dequantizes 16 rows of the
// weights in registers, as the MMA's A operand. They form slices, which take alternate K tiles from a TMA pipeline
// each, and the CTAs of a cluster split K further.
//
// A lane has 64 consecutive weights of a row, so that it works out each scale once. That is not where the MMA expects
// them along K, but it reads its tokens in the same order.
#include <algorithm>

#include "cuda/tensor/gguf_fragments.cuh"
#include "cuda/tensor/split_k.cuh"
#include "cuda/tensor/tma.cuh"
#include "cuda/tensor/weight_only.cuh"

namespace qc::tensor {
namespace {

constexpr int kWarps = 16, kThreads = 32 * (kWarps + 1), kTileK = 256, kMaxSlices = 8, kMaxStages = 3;
constexpr int kTokenBytes = 2 * kTileK, kBarrierBytes = 1024;

// Rows of the weights are an odd number of chunks apart, so that they start in different banks.
template <class Type>
constexpr int kRowBytes = 16 * (cuda::chunks_of<Type>(kTileK) | 1);

using Partials = PartialSums<float, kSmallM, kWarps>;

// Shared memory holds the barriers and then the stages. A stage has a buffer for each slice: tokens, then weights.
struct Tiling {
  int slices, slice_warps;  // powers of two
  int split_k, rounds;      // a slice takes a K tile in each round; those past the end are zeros
  int stages, token_bytes, buffer_bytes;
};

struct Params {
  int64_t n;
  int tokens;
  Output out;
  Tiling tiling;
  CUtensorMap x, blocks;
};

#ifdef QC_HOPPER

QC_DEVICE StageBarriers& barriers_of(int buffer) { return (&shared_as<StageBarriers>())[buffer]; }
QC_DEVICE uint8_t* buffer_at(const Tiling& tiling, int buffer) {
  return &shared_as<uint8_t>() + kBarrierBytes + buffer * tiling.buffer_bytes;
}

// A K tile's blocks are loaded from the 16-byte boundary before them.
template <class Type>
QC_DEVICE void produce(const Params& p, RingPosition& at) {
  const Tiling& tiling = p.tiling;
  const int rows = 16 * tiling.slice_warps, k_tiles = tiling.rounds * tiling.slices;
#pragma unroll 1
  for (int k_tile = blockIdx.y * k_tiles; k_tile < (blockIdx.y + 1) * k_tiles;
       ++k_tile, at.advance(tiling.stages * tiling.slices)) {
    StageBarriers& barriers = barriers_of(at.stage);
    uint8_t* buffer = buffer_at(tiling, at.stage);
    if (at.phase) producer_acquire(barriers, at.phase);
    producer_expect_tx(barriers, rows * kRowBytes<Type> + p.tokens * kTokenBytes);
    const int offset = (k_tile * cuda::bytes_of<Type>(kTileK) & ~15) / std::min(Type::kAlign, 2);
    tma_load(buffer + tiling.token_bytes, barriers, p.blocks, offset, 0, blockIdx.x * rows);
    tma_load(buffer, barriers, p.x, 0, k_tile * (kTokenBytes / kSwizzleBytes), 0);
  }
}

// Adds the products of the `half`th 32 columns of a lane's two rows with `Count` times eight tokens, from eight number
// `First` on. Row 4g + t of the tile `x` has token g's columns for lane t of a quad.
template <class T, int First, int Count>
QC_DEVICE void mma_32_columns(float (&acc)[kSmallM / 2], const uint32_t (&pairs)[2][16], const uint8_t* x, int half) {
#pragma unroll
  for (int j = 0; j < 16; j += 4) {
    const uint8_t* chunk = x + swizzled_address(0, lane_id(), 4 * half + j / 4);
#pragma unroll
    for (int i = First; i < First + Count; ++i) {
      const uint4 b = *reinterpret_cast<const uint4*>(chunk + 8 * i * kTokenBytes);
      mma_m16n8<T>(acc + 4 * i, {pairs[0][j], pairs[1][j], pairs[0][j + 1], pairs[1][j + 1]}, b.x, b.y);
      mma_m16n8<T>(acc + 4 * i, {pairs[0][j + 2], pairs[1][j + 2], pairs[0][j + 3], pairs[1][j + 3]}, b.z, b.w);
    }
  }
}

// Tokens past the last are stale bytes, whose sums are dropped.
template <class Type, class T>
QC_DEVICE void consume(const Params& p, int warp, RingPosition& at, Float16Range (&ranges)[2],
                       float (&acc)[kSmallM / 2]) {
  const Tiling& tiling = p.tiling;
  const int slice = warp >> __ffs(tiling.slice_warps) - 1, rank = warp & tiling.slice_warps - 1;
  const unsigned column = threadIdx.x % 4 * 64;
  const int own =
      tiling.token_bytes + (16 * rank + lane_id() / 4) * kRowBytes<Type> + column / Type::kWeights * Type::kBytes;
  unsigned k_tile = blockIdx.y * tiling.rounds * tiling.slices + slice;
  for (float& sum : acc) sum = 0;
#pragma unroll 1
  for (int left = tiling.rounds; left > 0; --left, k_tile += tiling.slices, at.advance(tiling.stages)) {
    StageBarriers& barriers = barriers_of(at.stage * tiling.slices + slice);
    const uint8_t* buffer = buffer_at(tiling, at.stage * tiling.slices + slice);
    const uint8_t* blocks = buffer + own + k_tile * cuda::bytes_of<Type>(kTileK) % 16;
    consumer_wait(barriers, at.phase);
    const WeightRun<Type, T> runs[2] = {{blocks, column, ranges[0]}, {blocks + 8 * kRowBytes<Type>, column, ranges[1]}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[2][16];
      for (int i = 0; i < 4; ++i) runs[i % 2].dequantize(2 * half + i / 2, pairs[i % 2] + i / 2 * 8);
      mma_32_columns<T, 0, 1>(acc, pairs, buffer, half);
      if (p.tokens > 16) {
        mma_32_columns<T, 1, 3>(acc, pairs, buffer, half);
      } else if (p.tokens > 8) {
        mma_32_columns<T, 1, 1>(acc, pairs, buffer, half);
      }
    }
    consumer_release(barriers);
  }
}

#endif  // QC_HOPPER

template <class Type, class T>
__global__ void __launch_bounds__(kThreads, 1) gguf_gemm_kernel(const __grid_constant__ Params p) {
#ifdef QC_HOPPER
  const Tiling& tiling = p.tiling;
  const int warp = warp_id();
  if (warp == kWarps && elect_one()) tma_prefetch_descriptor(p.blocks), tma_prefetch_descriptor(p.x);
  if (warp < tiling.slices && elect_one()) {
#pragma unroll 1
    for (int i = 0; i < tiling.stages; ++i)
      mbarrier_init(barriers_of(i * tiling.slices + warp), 32 * tiling.slice_warps);
  }
  __syncthreads();
  RingPosition at;
  Float16Range ranges[2];
  float acc[kSmallM / 2] = {};
  if (cuda::kHasGrid<Type> && warp < kWarps) {
    cuda::stage_grid<Type>(32 * kWarps);
    cp_async_wait<0>();
    named_barrier_sync<32 * kWarps>(1);
  }
  const bool is_producer = warp == kWarps;
#pragma unroll 1
  for (bool last = !std::is_same_v<T, f16>;; last = true) {
    if (!is_producer) {
      consume<Type, T>(p, warp, at, ranges, acc);
    } else if (elect_one()) {
      produce<Type>(p, at);
    }
    __syncwarp();
    if (!__syncthreads_or(!last && ranges[0].adjust() | ranges[1].adjust())) break;
  }
  if (std::is_same_v<T, f16>) {
    const float inverses[2] = {__fdividef(1, ranges[0].factor), __fdividef(1, ranges[1].factor)};
    for (int i = 0; i < kSmallM / 2; ++i) acc[i] *= inverses[i / 2 % 2];
  }
  Partials& partials = *reinterpret_cast<Partials*>(buffer_at(tiling, 0));
  if (!is_producer) partials.put(warp, acc);
  const int rows = 16 * tiling.slice_warps;
  partials.reduce<32 * kWarps>(rows, is_producer ? 0 : p.tokens, [&](int token, int row, const float (&sums)[4]) {
    const int64_t column = int64_t{blockIdx.x} * rows + row;
    if (column < p.n)
      p.out.store_four(token * p.n + column, min(p.n - column, int64_t{4}), p.n % 4 == 0,
                       {sums[0], sums[1], sums[2], sums[3]});
  });
#endif
}

// The tiling that takes the least time, counted in rounds. More slices make more CTAs, each of which reads all tokens.
Tiling choose_tiling(int sms, int64_t n, int k_tiles, int tokens, int row_bytes, int room) {
  constexpr float kStart = 2, kCluster = 0.4f, kToken = 0.001f;
  const int token_bytes = (tokens > 16 ? 32 : tokens > 8 ? 16 : 8) * kTokenBytes;
  Tiling best{};
  float least = INFINITY;
  for (int slices = 1; slices <= kMaxSlices; slices *= 2) {
    const int warps = kWarps / slices, buffer_bytes = ceil_div(token_bytes + 16 * warps * row_bytes, 1024) * 1024;
    const int stages = std::min(room / (slices * buffer_bytes), kMaxStages);
    for (int split_k = 1; split_k <= std::min(k_tiles, 8) && stages >= 2; ++split_k) {
      const int rounds = ceil_div(k_tiles, split_k * slices);
      const int64_t waves = ceil_div(ceil_div(n, 16 * warps), resident_clusters(sms, split_k));
      const float time = waves * (kStart + (split_k > 1) * kCluster + rounds * (1 + kToken * tokens * slices));
      if (time < least) least = time, best = {slices, warps, split_k, rounds, stages, token_bytes, buffer_bytes};
    }
  }
  return best;
}

}  // namespace

void gguf_gemm_sm90(const Context& context, const Tensor& x, const Tensor& blocks, std::string_view qtype, Output out) {
  const int64_t tokens = x.size(0), n = blocks.size(0), k = x.size(1), row_bytes = blocks.size(1);
  const bool known = gguf::visit(qtype, [&]<class Type>(Type) {
    constexpr int kRoom = kMaxSharedBytes - kBarrierBytes - cuda::grid_bytes<Type>();
    const Tiling tiling = choose_tiling(sm_count(context), n, ceil_div(k, kTileK), tokens, kRowBytes<Type>, kRoom);
    const TmaBox of_x{.rows = int(tokens), .parts = kTokenBytes / kSwizzleBytes};
    const TmaBox of_blocks{
        .rows = 16 * tiling.slice_warps, .bytes = kRowBytes<Type>, .element_bytes = std::min(Type::kAlign, 2)};
    const Params p{n,
                   int(tokens),
                   out,
                   tiling,
                   make_tma_descriptor({x.as<uint8_t>(), tokens, 2 * k, 2 * k}, of_x, 2 * k / kSwizzleBytes),
                   make_tma_descriptor({blocks.as<uint8_t>(), n, row_bytes, row_bytes}, of_blocks)};
    const int ring_bytes = std::max<int>(tiling.stages * tiling.slices * tiling.buffer_bytes, sizeof(Partials));
    launch(context, x.dtype == DType::F16 ? gguf_gemm_kernel<Type, f16> : gguf_gemm_kernel<Type, bf16>,
           {ceil_div(n, of_blocks.rows), kThreads, kBarrierBytes + ring_bytes, tiling.split_k}, p);
  });
  if (!known) fail("no GGUF type is named " + std::string(qtype));
}

}  // namespace qc::tensor
