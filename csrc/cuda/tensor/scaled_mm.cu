#include "cuda/tensor/widen.cuh"

namespace qc::tensor {
namespace {

constexpr int kSumWarps = 8;

// The sum of each row of int8 codes, by one warp.
__global__ void sum_rows(Rows rows, int32_t* sums) {
  const int64_t row = int64_t{blockIdx.x} * kSumWarps + warp_id();
  if (row >= rows.count) return;
  const uint8_t* codes = rows.data + row * rows.pitch;
  int sum = lane_id() < rows.bytes % 4 ? int8_t(codes[rows.bytes - 1 - lane_id()]) : 0;
  for (int64_t i = lane_id(); i < rows.bytes / 4; i += 32) {
    sum = __dp4a(reinterpret_cast<const int*>(codes)[i], 0x01010101, sum);
  }
  sum = __reduce_add_sync(kFullMask, sum);
  if (lane_id() == 0) sums[row] = sum;
}

}  // namespace
}  // namespace qc::tensor

void qc::scaled_mm(const Context& context, Tensor a, Tensor b, Tensor a_scale, Tensor b_scale, Granularity granularity,
                   Tensor bias, Tensor a_zero, bool native_fp8, Tensor out) {
  using namespace tensor;
  const int64_t k = a.size(1);
  const bool native = a.dtype == DType::I8 || (native_fp8 && isa_of(context) != Isa::Ampere);
  const auto rows_of = [&](const Tensor& codes) {
    return native ? aligned_rows(context, codes.data, codes.size(0), k) : widen_fp8(context, codes, k);
  };
  GemmParams p{.dtype = native ? a.dtype : DType::F16, .a = rows_of(a), .b = rows_of(b), .out = out, .bias = bias};
  const int step = granularity != Granularity::Tensor;
  if (granularity == Granularity::Block) {
    p.a_blocks = a_scale.as<float>();
    p.b_blocks = b_scale.as<float>();
    p.blocks = ceil_div(k, kScaleBlock);
  } else {
    p.a_scale = {a_scale.as<float>(), step};
    p.b_scale = {b_scale.as<float>(), step};
  }
  if (a_zero) {
    int32_t* sums = context.scratch<int32_t>(p.b.count);
    launch(context, sum_rows, {ceil_div(p.b.count, kSumWarps), 32 * kSumWarps}, p.b, sums);
    p.a_zero = {a_zero.as<int32_t>(), step};
    p.b_sums = {sums};
  }
  gemm(context, p);
}
