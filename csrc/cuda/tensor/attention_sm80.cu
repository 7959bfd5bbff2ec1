// Attention for sm80 and sm89, on cp.async and mma.sync. A CTA has one work tile, and each warp 16 queries. V is loaded
// during the QK GEMM, and the next K during the PV GEMM.
#include "cuda/tensor/attention.cuh"

namespace qc::tensor {
namespace {

constexpr int kThreads = 256, kBlockN = 64;

struct SharedStorage {
  uint8_t q[kHeadDimQk / 64][kBlockM * kSwizzleBytes];
  uint8_t k[kHeadDimQk / 64][kBlockN * kSwizzleBytes], v[kHeadDimV / 64][kBlockN * kSwizzleBytes];
};

template <int Tiles, int Bytes>
QC_DEVICE void fetch(uint8_t (&tiles)[Tiles][Bytes], const Rows& rows, int first) {
  for (int i = 0; i < Tiles; ++i) {
    cp_async_tile<Bytes / kSwizzleBytes, kThreads>(shared_address(tiles[i]), rows, first, i * kSwizzleBytes);
  }
  cp_async_commit();
}

template <class T>
__global__ void __launch_bounds__(kThreads) attention_sm80_kernel(AttentionParams p) {
#ifndef QC_HOPPER
  const int tiles = p.scheduler->tiles;
  if (blockIdx.x >= tiles * p.heads) return;
  SharedStorage& shared = shared_as<SharedStorage>();
  const WorkTile work = work_at(p, tiles, blockIdx.x);
  const uint8_t* queries = p.q.data + work.tile.first_query * p.q.pitch + work.head * 2 * kHeadDimQk;
  const Rows keys = head_of_keys(p.k, work, 2 * kHeadDimQk), values = head_of_keys(p.v, work, 2 * kHeadDimV);
  const int smem_row = 16 * warp_id(), g = lane_id() / 4, kv_blocks = work.tile.kv_blocks(kBlockN);
  fetch(shared.q, {queries, work.tile.queries, 2 * kHeadDimQk, p.q.pitch}, 0);
  fetch(shared.k, keys, 0);

  OnlineSoftmax softmax;
  float acc[kHeadDimV / 2] = {};
#pragma unroll 1
  for (int kv_block = 0; kv_block < kv_blocks; ++kv_block) {
    cp_async_wait<0>();
    __syncthreads();
    fetch(shared.v, values, kv_block * kBlockN);
    float scores[kBlockN / 2] = {};
#pragma unroll
    for (int k_block = 0; k_block < kHeadDimQk / 16; ++k_block) {
      const Fragment q = load_a_fragment(shared_address(shared.q[k_block / 4]), smem_row, k_block % 4);
#pragma unroll
      for (int j = 0; j < kBlockN / 16; ++j) {
        mma_m16n16<T>(scores + 8 * j, q, load_b_fragment(shared_address(shared.k[k_block / 4]), 16 * j, k_block % 4));
      }
    }
    cp_async_wait<0>();
    __syncthreads();
    if (kv_block + 1 < kv_blocks) fetch(shared.k, keys, (kv_block + 1) * kBlockN);

    const int visible = work.tile.visible + smem_row - kv_block * kBlockN;
    softmax.update(p, scores, visible < kBlockN, visible + g);
    softmax.rescale(acc);
    Fragment probs[kBlockN / 16];
    pack_probs<T>(scores, probs);
#pragma unroll
    for (int i = 0; i < kBlockN / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kHeadDimV / 16; ++j) {
        mma_m16n16<T>(acc + 8 * j, probs[i],
                      load_b_fragment_transposed(shared_address(shared.v[j / 4]), 16 * i, j % 4));
      }
    }
  }
  softmax.epilogue(p, work, smem_row + g, acc);
#endif
}

}  // namespace

void attention_sm80(const Context& context, const AttentionParams& p) {
  with_half(p.dtype, [&]<class T>(T) {
    launch(context, attention_sm80_kernel<T>, {int64_t{p.max_tiles} * p.heads, kThreads, sizeof(SharedStorage)}, p);
  });
}

}  // namespace qc::tensor
