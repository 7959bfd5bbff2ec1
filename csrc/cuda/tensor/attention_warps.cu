// Attention for sm80 and sm89. A block has one tile of one head, and each warp 16 queries. Values are fetched while
// the logits are formed, and the next keys while the values are weighed.
#include "cuda/tensor/attention.cuh"

namespace qc::tensor {
namespace {

constexpr int kThreads = 256, kRun = 64;

struct Shared {
  uint8_t q[kKeySize / 64][kTileQueries * kLineBytes];
  uint8_t k[kKeySize / 64][kRun * kLineBytes], v[kValueSize / 64][kRun * kLineBytes];
};

template <int Tiles, int Bytes>
QC_DEVICE void fetch(uint8_t (&tiles)[Tiles][Bytes], const Rows& rows, int first) {
  for (int i = 0; i < Tiles; ++i) {
    copy_tile<Bytes / kLineBytes, kThreads>(shared_address(tiles[i]), rows, first, i * kLineBytes);
  }
  commit_copies();
}

template <class T>
__global__ void __launch_bounds__(kThreads) attention_by_warps(Attention p) {
#ifndef QC_HOPPER
  const int tiles = p.plan->tiles;
  if (blockIdx.x >= tiles * p.heads) return;
  Shared& shared = shared_as<Shared>();
  const TileOfHead work = work_at(p, tiles, blockIdx.x);
  const uint8_t* queries = p.q.data + work.tile.first_query * p.q.pitch + work.head * 2 * kKeySize;
  const Rows keys = head_of_keys(p.k, work, 2 * kKeySize), values = head_of_keys(p.v, work, 2 * kValueSize);
  const int line = 16 * warp_id(), g = lane_id() / 4, runs = work.tile.runs(kRun);
  fetch(shared.q, {queries, work.tile.queries, 2 * kKeySize, p.q.pitch}, 0);
  fetch(shared.k, keys, 0);

  RunningSoftmax softmax;
  float sums[kValueSize / 2] = {};
#pragma unroll 1
  for (int run = 0; run < runs; ++run) {
    wait_for_copies<0>();
    __syncthreads();
    fetch(shared.v, values, run * kRun);
    float scores[kRun / 2] = {};
#pragma unroll
    for (int slice = 0; slice < kKeySize / 16; ++slice) {
      const Fragment q = load_left(shared_address(shared.q[slice / 4]), line, slice % 4);
#pragma unroll
      for (int j = 0; j < kRun / 16; ++j) {
        multiply_16<T>(scores + 8 * j, q, load_right(shared_address(shared.k[slice / 4]), 16 * j, slice % 4));
      }
    }
    wait_for_copies<0>();
    __syncthreads();
    if (run + 1 < runs) fetch(shared.k, keys, (run + 1) * kRun);

    const int visible = work.tile.visible + line - run * kRun;
    softmax.weigh(p, scores, visible < kRun, visible + g);
    softmax.rescale(sums);
    Fragment weights[kRun / 16];
    pack_weights<T>(scores, weights);
#pragma unroll
    for (int i = 0; i < kRun / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kValueSize / 16; ++j) {
        multiply_16<T>(sums + 8 * j, weights[i], load_right_transposed(shared_address(shared.v[j / 4]), 16 * i, j % 4));
      }
    }
  }
  softmax.finish(p, work, line + g, sums);
#endif
}

}  // namespace

void attend_by_warps(const Context& context, const Attention& p) {
  with_half(p.dtype, [&]<class T>(T) {
    launch(context, attention_by_warps<T>, {int64_t{p.most_tiles} * p.heads, kThreads, sizeof(Shared)}, p);
  });
}

}  // namespace qc::tensor
