// The AWQ ops: sorting tokens by expert, the grouped GEMMs, and the reduction over split-K and top-k.
#include <algorithm>
#include <cmath>
#include <ranges>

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
  allow_next_kernel();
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

// float32 sums of [split_k, slots, 4 * quads].
struct Partials {
  const float4* data;
  int split_k, quads;
};

// Four columns, added over all splits of `count` slots from `slot` on, under their optional `weights`. No load waits
// for another.
QC_DEVICE Floats<4> sum_of(const Partials& partials, const Routing& routing, const float* weights, int64_t slot,
                           int count, int quad) {
  constexpr int kAtOnce = 8;
  Floats<4> sum{};
#pragma unroll 1
  for (int64_t split = 0, end = slot + count; slot < end;) {
    float4 parts[kAtOnce];
    float factors[kAtOnce];
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int64_t inside = min(slot, end - 1);
      parts[i] = partials.data[(split * routing.slots + inside) * partials.quads + quad];
      factors[i] = weights ? weights[inside] : 1;
      experts[i] = slot >= end ? -1 : routing.experts ? routing.experts[inside] : 0;
      if (++split == partials.split_k) split = 0, ++slot;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      for (int j = 0; j < 4; ++j) sum.at[j] += experts[i] < 0 ? 0 : factors[i] * bit_cast<Floats<4>>(parts[i]).at[j];
    }
  }
  return sum;
}

// Each row of `out` is the sum of `topk` slots, or if Gated, silu of one slot's first half times its second. A thread
// has four columns.
template <bool Gated>
__global__ void reduce_kernel(Partials partials, Routing routing, const float* weights, int topk, Output out) {
  const int quads = Gated ? partials.quads / 2 : partials.quads;
  const int64_t index = int64_t{blockIdx.x} * kReduceThreads + threadIdx.x, slot = index / quads * topk;
  allow_next_kernel();
  wait_for_previous_kernel();
  if (slot >= routing.slots) return;
  Floats<4> sum = sum_of(partials, routing, weights, slot, topk, index % quads);
  if (Gated) {
    const Floats<4> up = sum_of(partials, routing, weights, slot, topk, quads + index % quads);
    for (int i = 0; i < 4; ++i) sum.at[i] = silu_and_mul(sum.at[i], up.at[i]);
  }
  out.store_four(4 * index, 4, true, sum);
}

int as_int(int64_t size) {
  if (size >= 1 << 30) fail("an AWQ dimension, or the number of tokens times topk, is 2^30 or more");
  return size;
}

AwqLayer layer_of(const Tensor& weight, const Tensor& scales, const Tensor& zeros, bool gated = false) {
  const int axis = weight.ndim - 2, k = as_int(weight.size(axis)), n = as_int(scales.size(axis + 1));
  const int groups = scales.size(axis), size = k / groups;
  const bool regular = size % 32 == 0 && n % (gated ? 64 : 32) == 0;
  return {scales.dtype, weight.as<uint32_t>(), zeros.as<uint32_t>(), scales.as<uint16_t>(), k, n, groups, size,
          regular};
}

int tile_size_for(int64_t tokens, bool regular) { return !regular || tokens <= 16 ? 16 : tokens <= 32 ? 32 : 64; }

Routing route(const Context& context, const Tensor& ids, const Tensor& map, int64_t experts, bool regular) {
  if (experts > kMaxExperts) fail("there are more than " + std::to_string(kMaxExperts) + " experts");
  const int slots = as_int(ids.numel());
  // A quarter more than an even share leaves few experts with a second tile.
  const double all = std::max(map ? map.numel() : 0, experts), share = slots / all;
  const int size = tile_size_for(1.25 * share, regular), busy = std::min<int64_t>(experts, slots);
  const double likely_tiles =
      experts * std::max(1 - std::pow(1 - 1 / all, slots), share / size + 0.4 * (share > size / 2));
  Routing routing{slots, size, busy + (slots - busy) / size, float(likely_tiles)};
  int* sorted = context.scratch<int>(int64_t{2} * slots + int64_t{3} * routing.tile_count);
  int* slot_experts = sorted + slots;
  ExpertTile* tiles = reinterpret_cast<ExpertTile*>(slot_experts + slots);
  const Choices choices{ids.as<int32_t>(), map.as<int32_t>(), map.numel(), int(experts)};
  launch(context, sort_slots, {1, kSortThreads, int(experts * sizeof(int))}, choices, routing, tiles, sorted,
         slot_experts);
  routing.tiles = tiles, routing.sorted = sorted, routing.experts = slot_experts;
  return routing;
}

// The split that takes the least time on the busiest SM, counted in what a CTA takes for 128 rows. The constants were
// fitted on an H200.
int choose_split_k(const Context& context, const AwqGemmParams& p, bool is_reduced_anyway) {
  constexpr double kStart = 4, kReduction = 5, kPartialsAtOnce = 75e3;
  const double blocks = ceil_div(p.layer.n, kAwqTileN) * p.routing.likely_tiles;
  const auto time = [&](int split_k) {
    const double per_sm = blocks * split_k / sm_count(context) + 1;
    const double reduction = kReduction + double(split_k) * p.routing.slots * p.layer.n / kPartialsAtOnce;
    return per_sm * (ceil_div(p.layer.k, 128 * split_k) + kStart) + (split_k > 1 || is_reduced_anyway ? reduction : 0);
  };
  return std::ranges::min(std::views::iota(1, std::clamp(p.layer.k / 256, 1, 16) + 1), {}, time);
}

// Multiplies, and adds each `topk` slots into a row of `p.out`. `p.split_k` is chosen here.
void gemm_and_reduce(const Context& context, AwqGemmParams p, const float* weights = nullptr, int topk = 1) {
  p.split_k = choose_split_k(context, p, weights);
  if (p.split_k == 1 && !weights) return awq_gemm(context, p);
  const int quads = p.layer.n / 4;
  float4* partials = context.scratch<float4>(int64_t{p.split_k} * p.routing.slots * quads);
  awq_gemm(context, {p.layer, p.routing, p.x, p.slots_per_row, false, p.split_k, {partials, DType::F32}, p.after});
  const LaunchConfig grid{
      .blocks = ceil_div(int64_t{p.routing.slots} / topk * (p.gated ? quads / 2 : quads), kReduceThreads),
      .threads = kReduceThreads,
      .dependent = isa_of(context) == Isa::Hopper};
  launch(context, p.gated ? reduce_kernel<true> : reduce_kernel<false>, grid, Partials{partials, p.split_k, quads},
         p.routing, weights, topk, p.out);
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
  const int tiles = ceil_div(tokens, size);
  const Routing in_order{tokens, size, tiles, float(tiles)};
  gemm_and_reduce(context, {layer, in_order, rows_of(context, x), 1, false, 1, out, After::Anything});
}

void qc::awq_expert_matmul(const Context& context, Tensor x, Tensor weight, Tensor scales, Tensor zeros,
                           Tensor topk_ids, Tensor out) {
  const AwqLayer layer = layer_of(weight, scales, zeros);
  const Rows tokens = rows_of(context, x);
  check(cudaMemsetAsync(out.data, 0, 2 * out.numel(), stream_of(context)));  // for the slots with no expert
  const Routing routing = route(context, topk_ids, {}, weight.size(0), layer.regular);
  gemm_and_reduce(context, {layer, routing, tokens, int(topk_ids.size(1)), false, 1, out, After::Routing});
}

void qc::awq_moe(const Context& context, Tensor x, Tensor w13, Tensor w13_scales, Tensor w13_zeros, Tensor w2,
                 Tensor w2_scales, Tensor w2_zeros, Tensor topk_weights, Tensor topk_ids, Tensor expert_map,
                 Tensor out) {
  const AwqLayer first = layer_of(w13, w13_scales, w13_zeros, true), second = layer_of(w2, w2_scales, w2_zeros);
  const Rows tokens = rows_of(context, x);
  const Routing routing = route(context, topk_ids, expert_map, w13.size(0), first.regular && second.regular);
  const int topk = topk_ids.size(1);
  const int64_t row_bytes = 2 * second.k;
  uint8_t* hidden = context.scratch<uint8_t>(routing.slots * row_bytes);
  gemm_and_reduce(context, {first, routing, tokens, topk, true, 1, {hidden, x.dtype}, After::Routing});
  const Rows activated{hidden, routing.slots, row_bytes, row_bytes};
  gemm_and_reduce(context, {second, routing, activated, 1, false, 1, out, After::Tokens}, topk_weights.as<float>(),
                  topk);
}
