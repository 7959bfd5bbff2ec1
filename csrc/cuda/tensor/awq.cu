// The AWQ ops: sorting tokens by expert, the grouped GEMMs, and the reduction over split-K and top-k.
#include <algorithm>

#include "cuda/tensor/awq_gemm.cuh"

namespace qc::tensor {
namespace {

constexpr int kSortThreads = 1024, kMaxExperts = 8192, kReduceThreads = 128;

struct Choices {
  const int32_t *ids, *map;  // `map` is optional
  int64_t map_size;
  int experts;

  QC_DEVICE int expert_of(int slot) const {
    int id = ids[slot];
    if (map) id = id >= 0 && id < map_size ? map[id] : -1;
    return id >= 0 && id < experts ? id : -1;
  }
};

// The sum of `value` over the lanes before this one, on top of `total`, to which all lanes' values are then added.
QC_DEVICE int warp_exclusive_scan(int value, int& total) {
  int sum = value;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kFullMask, sum, distance);
    if (lane_id() >= distance) sum += earlier;
  }
  const int before = total + sum - value;
  total += __shfl_sync(kFullMask, sum, 31);
  return before;
}

// A counting sort by one CTA. The order among an expert's slots varies, and no result depends on it.
__global__ void __launch_bounds__(kSortThreads)
    sort_slots(Choices choices, Routing routing, ExpertTile* __restrict__ tiles, int* __restrict__ sorted,
               int* __restrict__ experts) {
  int* counts = &shared_as<int>();
  for (int i = threadIdx.x; i < choices.experts; i += kSortThreads) counts[i] = 0;
  for (int i = threadIdx.x; i < routing.tile_count; i += kSortThreads) tiles[i] = {};
  __syncthreads();
#pragma unroll 4
  for (int slot = threadIdx.x; slot < routing.slots; slot += kSortThreads) {
    const int expert = experts[slot] = choices.expert_of(slot);
    if (expert >= 0) atomicAdd(counts + expert, 1);
  }
  __syncthreads();
  if (warp_id() == 0) {
    const int size = routing.tile_size;
    for (int first = 0, slots_so_far = 0, tiles_so_far = 0; first < choices.experts; first += 32) {
      const int expert = first + lane_id(), count = expert < choices.experts ? counts[expert] : 0;
      const int start = warp_exclusive_scan(count, slots_so_far);
      int tile = warp_exclusive_scan((count + size - 1) / size, tiles_so_far);
      for (int done = 0; done < count; done += size) tiles[tile++] = {expert, start + done, min(size, count - done)};
      if (count) counts[expert] = start;
    }
  }
  __syncthreads();
#pragma unroll 4
  for (int slot = threadIdx.x; slot < routing.slots; slot += kSortThreads) {
    if (const int expert = experts[slot]; expert >= 0) sorted[atomicAdd(counts + expert, 1)] = slot;
  }
}

// Each row of `out` is the sum, over its `topk` slots and under their optional `weights`, of all split-K partials. A
// thread has four columns.
__global__ void reduce_kernel(const float4* __restrict__ partials, int split_k, Routing routing, const float* weights,
                              int topk, int quads, Output out) {
  const int64_t index = int64_t{blockIdx.x} * kReduceThreads + threadIdx.x, row = index / quads;
  if (row * topk >= routing.slots) return;
  float sum[4] = {};
  for (int64_t slot = row * topk; slot < (row + 1) * topk; ++slot) {
    if (routing.experts && routing.experts[slot] < 0) continue;
    float4 whole = {};
#pragma unroll 4
    for (int64_t split = 0; split < split_k; ++split) {
      const float4 partial = partials[(split * routing.slots + slot - row) * quads + index];
      whole.x += partial.x, whole.y += partial.y, whole.z += partial.z, whole.w += partial.w;
    }
    const float weight = weights ? weights[slot] : 1;
    sum[0] += weight * whole.x, sum[1] += weight * whole.y, sum[2] += weight * whole.z, sum[3] += weight * whole.w;
  }
  out.store<4>(index, {sum[0], sum[1], sum[2], sum[3]});
}

int as_int(int64_t size) {
  if (size >= 1 << 30) fail("an AWQ dimension, or the number of tokens times topk, is 2^30 or more");
  return size;
}

AwqLayer layer_of(const Tensor& weight, const Tensor& scales, const Tensor& zeros) {
  const int axis = weight.ndim - 2, k = as_int(weight.size(axis)), n = as_int(scales.size(axis + 1));
  const int groups = scales.size(axis), size = k / groups;
  const bool regular = groups == 1 || size % 32 == 0;
  return {scales.dtype, weight.as<uint32_t>(), zeros.as<uint32_t>(), scales.as<uint16_t>(), k, n, groups, size,
          regular};
}

int tile_size_for(int64_t tokens, bool regular) { return !regular || tokens <= 16 ? 16 : tokens <= 32 ? 32 : 64; }

Routing route(const Context& context, const Tensor& ids, const Tensor& map, int64_t experts, bool regular) {
  if (experts > kMaxExperts) fail("there are more than " + std::to_string(kMaxExperts) + " experts");
  const int slots = as_int(ids.numel());
  // Half as much again as an even share leaves few experts with a second tile.
  const int size = tile_size_for(int64_t{slots} * 3 / 2 / std::max(map ? map.numel() : 0, experts), regular);
  const int busy = std::min<int64_t>(experts, slots);
  Routing routing{slots, size, busy + (slots - busy) / size};
  int* sorted = context.scratch<int>(int64_t{2} * slots + int64_t{3} * routing.tile_count);
  int* slot_experts = sorted + slots;
  ExpertTile* tiles = reinterpret_cast<ExpertTile*>(slot_experts + slots);
  const Choices choices{ids.as<int32_t>(), map.as<int32_t>(), map.numel(), int(experts)};
  launch(context, sort_slots, {1, kSortThreads, int(experts * sizeof(int))}, choices, routing, tiles, sorted,
         slot_experts);
  routing.tiles = tiles, routing.sorted = sorted, routing.experts = slot_experts;
  return routing;
}

// As many splits as fill the SMs, each of at least four K tiles.
int choose_split_k(const Context& context, const AwqLayer& layer, const Routing& routing) {
  const int64_t blocks = ceil_div(layer.n, kAwqTileN) * routing.tile_count;
  const int64_t most = std::clamp(layer.k / (4 * kAwqTileK), 1, 16);
  return std::clamp<int64_t>(2 * sm_count(context) / blocks, 1, most);
}

// Multiplies, and adds each `topk` slots into a row of `out`.
void gemm_and_reduce(const Context& context, const Rows& x, int slots_per_row, const AwqLayer& layer,
                     const Routing& routing, const float* weights, int topk, const Tensor& out) {
  const int split_k = choose_split_k(context, layer, routing);
  if (split_k == 1 && !weights) {
    if (routing.experts) check(cudaMemsetAsync(out.data, 0, 2 * out.numel(), stream_of(context)));
    return awq_gemm(context, AwqGemmParams{layer, routing, x, slots_per_row, false, 1, out});
  }
  float4* partials = context.scratch<float4>(int64_t{split_k} * routing.slots * (layer.n / 4));
  awq_gemm(context, {layer, routing, x, slots_per_row, false, split_k, {partials, DType::F32}});
  const LaunchConfig grid{ceil_div(out.numel() / 4, kReduceThreads), kReduceThreads};
  launch(context, reduce_kernel, grid, partials, split_k, routing, weights, topk, layer.n / 4, out);
}

Rows rows_of(const Context& context, const Tensor& x) {
  return aligned_rows(context, x.data, x.size(0), 2 * x.size(1));
}

}  // namespace
}  // namespace qc::tensor

using namespace qc::tensor;

void qc::awq_matmul(const Context& context, Tensor x, Tensor weight, Tensor scales, Tensor zeros, Tensor out) {
  const AwqLayer layer = layer_of(weight, scales, zeros);
  const int tokens = as_int(x.size(0)), size = tile_size_for(tokens, layer.regular);
  gemm_and_reduce(context, rows_of(context, x), 1, layer, {tokens, size, int(ceil_div(tokens, size))}, nullptr, 1, out);
}

void qc::awq_expert_matmul(const Context& context, Tensor x, Tensor weight, Tensor scales, Tensor zeros,
                           Tensor topk_ids, Tensor out) {
  const AwqLayer layer = layer_of(weight, scales, zeros);
  const Routing routing = route(context, topk_ids, {}, weight.size(0), layer.regular);
  gemm_and_reduce(context, rows_of(context, x), topk_ids.size(1), layer, routing, nullptr, 1, out);
}

void qc::awq_moe(const Context& context, Tensor x, Tensor w13, Tensor w13_scales, Tensor w13_zeros, Tensor w2,
                 Tensor w2_scales, Tensor w2_zeros, Tensor topk_weights, Tensor topk_ids, Tensor expert_map,
                 Tensor out) {
  const AwqLayer first = layer_of(w13, w13_scales, w13_zeros), second = layer_of(w2, w2_scales, w2_zeros);
  const Routing routing = route(context, topk_ids, expert_map, w13.size(0), first.regular && second.regular);
  const int topk = topk_ids.size(1);
  const int64_t row_bytes = 2 * second.k;
  uint8_t* hidden = context.scratch<uint8_t>(routing.slots * row_bytes);
  awq_gemm(context, {first, routing, rows_of(context, x), topk, true, 1, {hidden, x.dtype}});
  gemm_and_reduce(context, {hidden, routing.slots, row_bytes, row_bytes}, 1, second, routing, topk_weights.as<float>(),
                  topk, out);
}
