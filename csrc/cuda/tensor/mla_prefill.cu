// FP8 values are widened to float16, so that the softmax probabilities keep 11 bits. Queries and keys are widened too,
// unless they are e4m3fn on Hopper.
#include <algorithm>

#include "cuda/tensor/attention.cuh"
#include "cuda/tensor/widen.cuh"

namespace qc::tensor {
namespace {

constexpr int kSchedulerThreads = 256;

// Sequence `i` of `offsets`, cut to `total` rows: its start and its length.
QC_DEVICE int2 sequence_at(const int32_t* offsets, int64_t i, int total) {
  const int start = min(max(offsets[i], 0), total);
  return {start, min(max(offsets[i + 1], start), total) - start};
}

// One CTA cuts every sequence into tiles, its last first. Only offsets that overlap can give more than `max_tiles`.
__global__ void schedule_tiles(AttentionParams p, const int32_t* query_offsets, const int32_t* key_offsets,
                               int64_t sequences, QueryTile* tiles) {
  __shared__ unsigned long long scheduled;
  allow_next_kernel();
  if (threadIdx.x == 0) scheduled = 0;
  __syncthreads();
  for (int64_t i = threadIdx.x; i < sequences; i += kSchedulerThreads) {
    const auto [first_query, queries] = sequence_at(query_offsets, i, p.q.count);
    const auto [first_key, keys] = sequence_at(key_offsets, i, p.k.count);
    int left = (queries + kBlockM - 1) / kBlockM;
    for (int64_t at = atomicAdd(&scheduled, left); left-- > 0 && at < p.max_tiles; ++at) {
      const int done = left * kBlockM;
      tiles[at] = {first_query + done, min(queries - done, kBlockM), first_key, keys, keys - queries + done + 1};
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) *p.scheduler = {int(min(int64_t(scheduled), int64_t{p.max_tiles})), 0};
}

}  // namespace
}  // namespace qc::tensor

void qc::mla_prefill(const Context& context, Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, Tensor cu_seqlens_k,
                     double logit_scale, double v_scale, Tensor out, Tensor lse) {
  using namespace tensor;
  const int64_t heads = q.size(1), sequences = cu_seqlens.size(0) - 1;
  const int64_t max_tiles = ceil_div(q.size(0), kBlockM) + sequences;
  if (std::max({q.size(0), k.size(0), max_tiles * heads}) >= 1 << 30) fail("there are 2^30 tokens or tiles, or more");

  const bool hopper = isa_of(context) == Isa::Hopper, fp8 = q.dtype != DType::F16 && q.dtype != DType::BF16;
  const bool widened = fp8 && !(hopper && q.dtype == DType::E4M3FN);
  const auto rows_of = [&](const Tensor& tensor, bool widen) {
    const int64_t width = heads * tensor.size(2);
    if (widen) return widen_fp8(context, tensor, width);
    return aligned_rows(context, tensor.data, tensor.size(0), fp8 ? width : 2 * width);
  };
  TileScheduler* scheduler =
      reinterpret_cast<TileScheduler*>(context.scratch<uint8_t>(sizeof(TileScheduler) + max_tiles * sizeof(QueryTile)));
  QueryTile* tiles = reinterpret_cast<QueryTile*>(scheduler + 1);
  const float scale = logit_scale * M_LOG2E;
  // With fewer than about four tiles for each SM, the last group's longest ones would end long after the rest.
  const int64_t groups = ceil_div(heads, ceil_div(4 * sm_count(context), ceil_div(q.size(0), kBlockM)));
  const AttentionParams p{.dtype = widened ? DType::F16 : q.dtype,
                          .q = rows_of(q, widened),
                          .k = rows_of(k, widened),
                          .v = rows_of(v, fp8),
                          .heads = int(heads),
                          .heads_per_group = int(ceil_div(heads, groups)),
                          .scheduler = scheduler,
                          .tiles = tiles,
                          .max_tiles = int(max_tiles),
                          .sign = float((scale > 0) - (scale < 0)),
                          .scale = scale == 0 ? 1 : fabsf(scale),
                          .v_scale = float(v_scale),
                          .out = out,
                          .lse = lse.as<float>()};
  launch(context, schedule_tiles, {1, kSchedulerThreads}, p, cu_seqlens.as<int32_t>(), cu_seqlens_k.as<int32_t>(),
         sequences, tiles);
  (hopper ? attention_sm90 : attention_sm80)(context, p);
}
