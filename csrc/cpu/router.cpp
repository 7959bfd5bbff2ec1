// The choice of experts.
#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace qc {

void moe_topk(const Context& context, Tensor x, bool renormalize, Tensor topk_weights, Tensor topk_ids) {
  const int64_t experts = x.size(1), topk = topk_ids.size(1);
  float* rows = context.scratch<float>(context.threads * experts);
  parallel_for(context, x.size(0), grain_for(16 * experts), [&](int64_t begin, int64_t end) {
    float* logits = rows + thread_index() * experts;
    for (int64_t token = begin; token < end; ++token) {
      float* weights = topk_weights.as<float>() + token * topk;
      int32_t* ids = topk_ids.as<int32_t>() + token * topk;
      read_floats(x, token * experts, experts, logits);
      // An insertion sort that keeps `topk`, and of equal logits the first. The ids are distinct even among NaNs.
      for (int64_t expert = 0; expert < experts; ++expert) {
        int64_t place = std::min(expert, topk);
        for (; place > 0 && logits[expert] > logits[ids[place - 1]]; --place) {
          if (place < topk) ids[place] = ids[place - 1];
        }
        if (place < topk) ids[place] = int32_t(expert);
      }
      const float top = logits[ids[0]];
      double total = 0;
      for (int64_t i = 0; i < (renormalize ? topk : experts); ++i)
        total += expf(logits[renormalize ? ids[i] : i] - top);
      for (int64_t i = 0; i < topk; ++i) weights[i] = float(expf(logits[ids[i]] - top) / total);
    }
  });
}

}  // namespace qc
