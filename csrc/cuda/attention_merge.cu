// attention_merge.
#include "cuda/elementwise.cuh"
#include "cuda/vectors.cuh"

namespace qc {
namespace cuda {
namespace {

template <int N>
struct Merge {
  FloatArray out_a, out_b, out;
  const float *lse_a, *lse_b;
  float* lse;
  int64_t vecs_per_head;

  struct Loaded {
    Floats<N> a, b;
    float lse_a, lse_b;
    int64_t head;
  };
  __device__ Loaded load(int64_t index) const {
    const int64_t head = index / vecs_per_head;
    return {out_a.load<N>(index), out_b.load<N>(index), lse_a[head], lse_b[head], head};
  }
  __device__ void store(int64_t index, const Loaded& in) const {
    const bool has_a = in.lse_a != -INFINITY, has_b = in.lse_b != -INFINITY, a_leads = in.lse_a >= in.lse_b;
    const float ratio = has_a || has_b ? expf(-fabsf(in.lse_a - in.lse_b)) : 0;
    const float leading = 1 / (1 + ratio), trailing = ratio * leading;
    const float weight_a = a_leads ? leading : trailing, weight_b = a_leads ? trailing : leading;
    Floats<N> merged;
    for (int i = 0; i < N; ++i)
      merged.at[i] = weight_a * (has_a ? in.a.at[i] : 0) + weight_b * (has_b ? in.b.at[i] : 0);
    out.store(index, merged);
    if (lse && index == in.head * vecs_per_head) lse[in.head] = fmaxf(in.lse_a, in.lse_b) + log1pf(ratio);
  }
};

}  // namespace
}  // namespace cuda

void attention_merge(const Context& context, Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor out,
                     Tensor lse) {
  cuda::with_vector_width(out.size(2) % 8 == 0, [&](auto length) {
    constexpr int n = decltype(length)::value;
    cuda::elementwise(
        context, out.numel() / n,
        cuda::Merge<n>{out_a, out_b, out, lse_a.as<float>(), lse_b.as<float>(), lse.as<float>(), out.size(2) / n});
  });
}

}  // namespace qc
