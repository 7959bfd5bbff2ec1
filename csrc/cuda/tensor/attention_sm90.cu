// Persistent, warp-specialized attention for sm90. Each CTA claims one work tile after another. A producer warp issues
// the TMA loads, and two consumer warpgroups of 64 queries ping-pong on the tensor cores, so that one's softmax
// overlaps the other's WGMMAs. KV blocks are visited from the last to the first.
#include "cuda/tensor/attention.cuh"
#include "cuda/tensor/wgmma.cuh"

namespace qc::tensor {
namespace {

constexpr int kThreads = 3 * kWarpgroupThreads, kStages = 2;

// Of queries and keys of type T.
template <class T>
struct SharedStorage {
  static constexpr int kBoxes = ceil_div(kHeadDimQk * sizeof(T), kSwizzleBytes);
  uint8_t q[kBoxes][kTmaBoxBytes], k[kStages][kBoxes][kTmaBoxBytes], v[kStages][2][kTmaBoxBytes];
  StageBarriers queries, keys[kStages], values[kStages];
  WorkTile work;  // passed in the queries' stage; a head of -1 ends the CTA
};

struct TmaDescriptors {
  CUtensorMap q, k, v;
};

#ifdef QC_HOPPER

constexpr int kBlockN = 128;

template <int Boxes>
QC_DEVICE void fetch(uint8_t (&boxes)[Boxes][kTmaBoxBytes], StageBarriers& barriers, const CUtensorMap& map, int head,
                     int row) {
  if (lane_id() != 0) return;
  producer_expect_tx(barriers, Boxes * kTmaBoxBytes);
  for (int i = 0; i < Boxes; ++i) tma_load(boxes[i], barriers, map, i * kSwizzleBytes, head, row);
}

// A KV block that passes the end of its sequence is loaded by cp.async, with zeros there: TMA would bring the next
// sequence's values, and a probability of zero does not hide a NaN.
QC_DEVICE void load_last_v(uint8_t (&boxes)[2][kTmaBoxBytes], StageBarriers& barriers, const Rows& values, int first) {
#pragma unroll 1
  for (int i = 0; i < 2; ++i) cp_async_tile<kBlockN, 32>(shared_address(boxes[i]), values, first, i * kSwizzleBytes);
  cp_async_commit();
  cp_async_wait<0>();
  fence_proxy_async();
  __syncwarp();
  if (lane_id() == 0) producer_expect_tx(barriers, 0);
}

template <class T>
QC_DEVICE void produce(SharedStorage<T>& shared, const TmaDescriptors& tma, const AttentionParams& p) {
  const int tiles = p.scheduler->tiles;
  uint32_t phase = 0, count = 0;
  for (int index = blockIdx.x; index < tiles * p.heads; ++phase) {
    const WorkTile work = work_at(p, tiles, index);
    const QueryTile& tile = work.tile;
    const auto fetch_keys = [&](uint32_t use, int kv_block) {
      producer_acquire(shared.keys[use % kStages], use / kStages);
      fetch(shared.k[use % kStages], shared.keys[use % kStages], tma.k, work.head, tile.first_key + kv_block * kBlockN);
      __syncwarp();
    };
    int kv_block = tile.kv_blocks(kBlockN) - 1;
    fetch_keys(count, kv_block);
    producer_acquire(shared.queries, phase);
    if (lane_id() == 0) shared.work = work;
    fetch(shared.q, shared.queries, tma.q, work.head, tile.first_query);
    __syncwarp();
    for (; kv_block >= 0; --kv_block, ++count) {
      if (kv_block) fetch_keys(count + 1, kv_block - 1);
      const int stage = count % kStages;
      producer_acquire(shared.values[stage], count / kStages);
      if ((kv_block + 1) * kBlockN <= tile.keys) {
        fetch(shared.v[stage], shared.values[stage], tma.v, work.head, tile.first_key + kv_block * kBlockN);
      } else {
        load_last_v(shared.v[stage], shared.values[stage], head_of_keys(p.v, work, 2 * kHeadDimV), kv_block * kBlockN);
      }
      __syncwarp();
    }
    if (lane_id() == 0) index = gridDim.x + atomicAdd(&p.scheduler->claimed, 1);
    index = __shfl_sync(kFullMask, index, 0);
  }
  producer_acquire(shared.queries, phase);
  if (lane_id() == 0) {
    shared.work.head = -1;
    producer_expect_tx(shared.queries, 0);
  }
}

template <class T>
QC_DEVICE void issue_qk(float (&scores)[kBlockN / 2], SmemDescriptor q, SmemDescriptor k) {
  wgmma_fence();
#pragma unroll
  for (int byte = 0; byte < kHeadDimQk * sizeof(T); byte += 32) {
    const int offset = byte / kSwizzleBytes * kTmaBoxBytes + byte % kSwizzleBytes;
    wgmma_ss<T>(scores, q + offset, k + offset, byte > 0);
  }
  wgmma_commit();
}

template <class V>
QC_DEVICE void issue_pv(float (&acc)[kHeadDimV / 2], const Fragment (&probs)[kBlockN / 16], SmemDescriptor v) {
  fence_registers(acc);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kBlockN / 16; ++i) wgmma_rs<V, true>(acc, probs[i], v + 16 * i * kSwizzleBytes);
  wgmma_commit();
}

// The lane that will release the stage reads, for the whole warp, the fields that consumers use.
QC_DEVICE WorkTile read_by_first_lane(const WorkTile& shared) {
  WorkTile work{};
  if (lane_id() == 0) work = shared;
  QueryTile& tile = work.tile;
  const auto share = [](auto&... fields) { ((fields = __shfl_sync(kFullMask, fields, 0)), ...); };
  share(tile.first_query, tile.queries, tile.visible, work.head);
  return work;
}

// `warpgroup` is 0 or 1.
template <class T, class V>
QC_DEVICE void consume(SharedStorage<T>& shared, const AttentionParams& p, int warpgroup) {
  const int own_barrier = 1 + warpgroup, other_barrier = 2 - warpgroup;
  const int query = (threadIdx.x - kWarpgroupThreads) / 32 * 16 + lane_id() / 4;
  const SmemDescriptor q(shared.q[0] + warpgroup * 64 * kSwizzleBytes);
  if (warpgroup == 1) named_barrier_arrive(other_barrier);
  uint32_t count = 0;
  for (uint32_t phase = 0;; ++phase, ++count) {
    consumer_wait(shared.queries, phase);
    const WorkTile work = read_by_first_lane(shared.work);
    if (work.head < 0) break;
    int kv_block = work.tile.kv_blocks(kBlockN) - 1;
    OnlineSoftmax softmax;
    float scores[kBlockN / 2], acc[kHeadDimV / 2] = {};
    Fragment probs[kBlockN / 16];

    const auto softmax_step = [&] {
      fence_registers(scores);
      consumer_release_warp(shared.keys[count % kStages]);
      if (kv_block == 0) consumer_release_warp(shared.queries);
      const int visible = work.tile.visible - kv_block * kBlockN;
      softmax.update(p, scores, visible + 64 * warpgroup < kBlockN, visible + query);
      fence_registers(scores);
      // Waiting here also keeps ptxas from putting the wait for the previous KV block's PV before the softmax.
      consumer_wait(shared.values[count % kStages], count / kStages);
    };
    const auto convert_probs = [&] {
      pack_probs<V>(scores, probs);
      for (Fragment& fragment : probs) fence_registers(fragment.word);
    };

    consumer_wait(shared.keys[count % kStages], count / kStages);
    named_barrier_sync(own_barrier);
    issue_qk<T>(scores, q, SmemDescriptor(shared.k[count % kStages]));
    named_barrier_arrive(other_barrier);
    wgmma_wait<0>();
    softmax_step();
    convert_probs();
#pragma unroll 1
    while (kv_block > 0) {
      const uint32_t previous = count++;
      --kv_block;
      consumer_wait(shared.keys[count % kStages], count / kStages);
      named_barrier_sync(own_barrier);
      issue_qk<T>(scores, q, SmemDescriptor(shared.k[count % kStages]));
      softmax.rescale(acc);
      issue_pv<V>(acc, probs, SmemDescriptor(shared.v[previous % kStages]));
      named_barrier_arrive(other_barrier);
      wgmma_wait<1>();
      softmax_step();
      wgmma_wait<0>();
      fence_registers(acc);
      consumer_release_warp(shared.values[previous % kStages]);
      convert_probs();
    }
    softmax.rescale(acc);
    issue_pv<V>(acc, probs, SmemDescriptor(shared.v[count % kStages]));
    wgmma_wait<0>();
    fence_registers(acc);
    consumer_release_warp(shared.values[count % kStages]);
    softmax.epilogue(p, work, query, acc);
  }
  if (warpgroup == 0) named_barrier_sync(own_barrier);  // takes the other warpgroup's last arrival
}

#endif  // QC_HOPPER

template <class T, class V>
__global__ void __launch_bounds__(kThreads, 1)
    attention_sm90_kernel(const __grid_constant__ TmaDescriptors tma, const __grid_constant__ AttentionParams p) {
#ifdef QC_HOPPER
  SharedStorage<T>& shared = shared_as<SharedStorage<T>>();
  if (warp_id() == 0 && elect_one()) {
    constexpr int kWarps = 8;
    mbarrier_init(shared.queries, kWarps);
    for (int i = 0; i < kStages; ++i) mbarrier_init(shared.keys[i], kWarps), mbarrier_init(shared.values[i], kWarps);
  }
  if (threadIdx.x == 32) tma_prefetch_descriptor(tma.k), tma_prefetch_descriptor(tma.q), tma_prefetch_descriptor(tma.v);
  __syncthreads();
  wait_for_previous_kernel();
  if (const int warp = warp_id(); warp < 4) {
    warpgroup_reg_dealloc();
    if (warp == 0) produce(shared, tma, p);
  } else {
    warpgroup_reg_alloc();
    consume<T, V>(shared, p, warp / 4 - 1);
  }
#endif
}

template <class T, class V>
void launch_attention(const Context& context, const AttentionParams& p) {
  const TmaDescriptors tma{make_tma_descriptor(p.q, {}, p.heads), make_tma_descriptor(p.k, {}, p.heads),
                           make_tma_descriptor(p.v, {}, p.heads)};
  const int blocks = std::min(p.max_tiles * p.heads, sm_count(context));
  launch(context, attention_sm90_kernel<T, V>,
         {.blocks = blocks, .threads = kThreads, .shared_bytes = sizeof(SharedStorage<T>), .dependent = true}, tma, p);
}

}  // namespace

void attention_sm90(const Context& context, const AttentionParams& p) {
  if (p.dtype == DType::E4M3FN) return launch_attention<E4M3FN, f16>(context, p);
  with_half(p.dtype, [&]<class T>(T) { launch_attention<T, T>(context, p); });
}

}  // namespace qc::tensor
