// Attention for Hopper. Each block stays, and claims one tile of one head after another. One warp fetches, and two
// warpgroups of 64 queries take turns on the tensor cores, so that one's softmax runs beside the other's products.
// Keys are visited from the last run to the first.
#include "cuda/tensor/attention.cuh"
#include "cuda/tensor/hopper.cuh"

namespace qc::tensor {
namespace {

constexpr int kThreads = 3 * kGroupThreads, kStages = 2;

// Of queries and keys of type T.
template <class T>
struct Shared {
  static constexpr int kBoxes = ceil_div(kKeySize * sizeof(T), kLineBytes);
  uint8_t q[kBoxes][kBoxBytes], k[kStages][kBoxes][kBoxBytes], v[kStages][2][kBoxBytes];
  Handover queries, keys[kStages], values[kStages];
  TileOfHead work;  // handed over with the queries; a head of -1 ends the block
};

struct Maps {
  CUtensorMap q, k, v;
};

#ifdef QC_HOPPER

constexpr int kRun = 128;

template <int Boxes>
QC_DEVICE void fetch(uint8_t (&boxes)[Boxes][kBoxBytes], Handover& handover, const CUtensorMap& map, int head,
                     int row) {
  if (lane_id() != 0) return;
  announce(handover, Boxes * kBoxBytes);
  for (int i = 0; i < Boxes; ++i) copy_box(boxes[i], handover, map, i * kLineBytes, head, row);
}

// A run that passes the end of its sequence is fetched by the warp itself, with zeros there: the copy engine would
// bring the next sequence's values, and a weight of zero does not hide a NaN.
QC_DEVICE void fetch_last_values(uint8_t (&boxes)[2][kBoxBytes], Handover& handover, const Rows& values, int first) {
#pragma unroll 1
  for (int i = 0; i < 2; ++i) copy_tile<kRun, 32>(shared_address(boxes[i]), values, first, i * kLineBytes);
  commit_copies();
  wait_for_copies<0>();
  publish_shared();
  __syncwarp();
  if (lane_id() == 0) announce(handover, 0);
}

template <class T>
QC_DEVICE void produce(Shared<T>& shared, const Maps& maps, const Attention& p) {
  const int tiles = p.plan->tiles;
  uint32_t round = 0, count = 0;
  for (int index = blockIdx.x; index < tiles * p.heads; ++round) {
    const TileOfHead work = work_at(p, tiles, index);
    const QueryTile& tile = work.tile;
    const auto fetch_keys = [&](uint32_t turn, int run) {
      await_empty(shared.keys[turn % kStages], turn / kStages);
      fetch(shared.k[turn % kStages], shared.keys[turn % kStages], maps.k, work.head, tile.first_key + run * kRun);
      __syncwarp();
    };
    int run = tile.runs(kRun) - 1;
    fetch_keys(count, run);
    await_empty(shared.queries, round);
    if (lane_id() == 0) shared.work = work;
    fetch(shared.q, shared.queries, maps.q, work.head, tile.first_query);
    __syncwarp();
    for (; run >= 0; --run, ++count) {
      if (run) fetch_keys(count + 1, run - 1);
      const int stage = count % kStages;
      await_empty(shared.values[stage], count / kStages);
      if ((run + 1) * kRun <= tile.keys) {
        fetch(shared.v[stage], shared.values[stage], maps.v, work.head, tile.first_key + run * kRun);
      } else {
        fetch_last_values(shared.v[stage], shared.values[stage], head_of_keys(p.v, work, 2 * kValueSize), run * kRun);
      }
      __syncwarp();
    }
    if (lane_id() == 0) index = gridDim.x + atomicAdd(&p.plan->taken, 1);
    index = __shfl_sync(kAllLanes, index, 0);
  }
  await_empty(shared.queries, round);
  if (lane_id() == 0) {
    shared.work.head = -1;
    announce(shared.queries, 0);
  }
}

template <class T>
QC_DEVICE void start_scores(float (&scores)[kRun / 2], Operand q, Operand k) {
  begin_products();
#pragma unroll
  for (int byte = 0; byte < kKeySize * sizeof(T); byte += 32) {
    const int offset = byte / kLineBytes * kBoxBytes + byte % kLineBytes;
    multiply_group<T>(scores, q + offset, k + offset, byte > 0);
  }
  commit_products();
}

template <class V>
QC_DEVICE void start_sums(float (&sums)[kValueSize / 2], const Fragment (&weights)[kRun / 16], Operand v) {
  pin(sums);
  begin_products();
#pragma unroll
  for (int i = 0; i < kRun / 16; ++i) multiply_group<V, true>(sums, weights[i], v + 16 * i * kLineBytes);
  commit_products();
}

// The lane that will release the buffer reads, for the whole warp, the fields that consumers use.
QC_DEVICE TileOfHead read_by_first_lane(const TileOfHead& shared) {
  TileOfHead work{};
  if (lane_id() == 0) work = shared;
  QueryTile& tile = work.tile;
  const auto share = [](auto&... fields) { ((fields = __shfl_sync(kAllLanes, fields, 0)), ...); };
  share(tile.first_query, tile.queries, tile.visible, work.head);
  return work;
}

// `group` is 0 or 1.
template <class T, class V>
QC_DEVICE void consume(Shared<T>& shared, const Attention& p, int group) {
  const int own_turn = 1 + group, other_turn = 2 - group;
  const int query = (threadIdx.x - kGroupThreads) / 32 * 16 + lane_id() / 4;
  const Operand q(shared.q[0] + group * 64 * kLineBytes);
  if (group == 1) signal_groups(other_turn);
  uint32_t count = 0;
  for (uint32_t round = 0;; ++round, ++count) {
    await_full(shared.queries, round);
    const TileOfHead work = read_by_first_lane(shared.work);
    if (work.head < 0) break;
    int run = work.tile.runs(kRun) - 1;
    RunningSoftmax softmax;
    float scores[kRun / 2], sums[kValueSize / 2] = {};
    Fragment weights[kRun / 16];

    const auto weigh = [&] {
      pin(scores);
      release(shared.keys[count % kStages]);
      if (run == 0) release(shared.queries);
      const int visible = work.tile.visible - run * kRun;
      softmax.weigh(p, scores, visible + 64 * group < kRun, visible + query);
      pin(scores);
      // Waiting here also keeps the assembler from putting the wait for the previous run's sums before the softmax.
      await_full(shared.values[count % kStages], count / kStages);
    };
    const auto hand_weights_over = [&] {
      pack_weights<V>(scores, weights);
      for (Fragment& fragment : weights) pin(fragment.word);
    };

    await_full(shared.keys[count % kStages], count / kStages);
    sync_groups(own_turn);
    start_scores<T>(scores, q, Operand(shared.k[count % kStages]));
    signal_groups(other_turn);
    await_products<0>();
    weigh();
    hand_weights_over();
#pragma unroll 1
    while (run > 0) {
      const uint32_t previous = count++;
      --run;
      await_full(shared.keys[count % kStages], count / kStages);
      sync_groups(own_turn);
      start_scores<T>(scores, q, Operand(shared.k[count % kStages]));
      softmax.rescale(sums);
      start_sums<V>(sums, weights, Operand(shared.v[previous % kStages]));
      signal_groups(other_turn);
      await_products<1>();
      weigh();
      await_products<0>();
      pin(sums);
      release(shared.values[previous % kStages]);
      hand_weights_over();
    }
    softmax.rescale(sums);
    start_sums<V>(sums, weights, Operand(shared.v[count % kStages]));
    await_products<0>();
    pin(sums);
    release(shared.values[count % kStages]);
    softmax.finish(p, work, query, sums);
  }
  if (group == 0) sync_groups(own_turn);  // takes the other group's last signal
}

#endif  // QC_HOPPER

template <class T, class V>
__global__ void __launch_bounds__(kThreads, 1)
    attention_on_hopper(const __grid_constant__ Maps maps, const __grid_constant__ Attention p) {
#ifdef QC_HOPPER
  Shared<T>& shared = shared_as<Shared<T>>();
  if (threadIdx.x == 0) {
    constexpr int kWarps = 8;
    initialize(shared.queries, kWarps);
    for (int i = 0; i < kStages; ++i) initialize(shared.keys[i], kWarps), initialize(shared.values[i], kWarps);
  }
  __syncthreads();
  if (const int warp = warp_id(); warp < 4) {
    give_registers();
    if (warp == 0) produce(shared, maps, p);
  } else {
    take_registers();
    consume<T, V>(shared, p, warp / 4 - 1);
  }
#endif
}

template <class T, class V>
void launch_attention(const Context& context, const Attention& p) {
  const Maps maps{box_map(p.q, p.heads), box_map(p.k, p.heads), box_map(p.v, p.heads)};
  const int blocks = std::min(p.most_tiles * p.heads, multiprocessors(context));
  launch(context, attention_on_hopper<T, V>, {blocks, kThreads, sizeof(Shared<T>)}, maps, p);
}

}  // namespace

void attend_on_hopper(const Context& context, const Attention& p) {
  if (p.dtype == DType::E4M3FN) return launch_attention<E4M3FN, f16>(context, p);
  with_half(p.dtype, [&]<class T>(T) { launch_attention<T, T>(context, p); });
}

}  // namespace qc::tensor
