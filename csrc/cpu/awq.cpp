// The AWQ ops. Experts are taken in turn, each on all the threads, so that the sums have one order.
#include <vector>

#include "cpu/awq_layer.h"
#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace qc {
namespace {

// How many rows meet a layer at once.
constexpr int64_t kBatch = 192;

// The flat indices into `topk_ids` of the choices that fall to each expert.
class Routes {
 public:
  Routes(Tensor topk_ids, Tensor expert_map, int64_t experts) : choices_(experts) {
    for (int64_t choice = 0; choice < topk_ids.numel(); ++choice) {
      int64_t id = topk_ids.as<int32_t>()[choice];
      if (expert_map) id = id >= 0 && id < expert_map.size(0) ? expert_map.as<int32_t>()[id] : -1;
      if (id >= 0 && id < experts) choices_[id].push_back(choice);
    }
  }

  int64_t largest_batch() const {
    size_t most = 0;
    for (const auto& choices : choices_) most = std::max(most, choices.size());
    return std::min<int64_t>(most, kBatch);
  }

  // Calls `f(expert, choices, count)` for each batch.
  template <class F>
  void for_each_batch(const F& f) const {
    for (size_t expert = 0; expert < choices_.size(); ++expert) {
      const int64_t count = choices_[expert].size();
      for (int64_t first = 0; first < count; first += kBatch) {
        f(expert, choices_[expert].data() + first, std::min(kBatch, count - first));
      }
    }
  }

 private:
  std::vector<std::vector<int64_t>> choices_;
};

void gather(Tensor x, const int64_t* choices, int64_t count, int64_t topk, float* rows) {
  const int64_t k = x.size(1);
  for (int64_t i = 0; i < count; ++i) read_floats(x, choices[i] / topk * k, k, rows + i * k);
}

// silu(gate) * up, for a `count` that is a multiple of 8.
void activate(const float* gate, const float* up, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats g = load(gate + i), decay = exp2_negative(lesser(g, -g) * float(kLog2E));
    store(out + i, g * (g < 0 ? decay : splat(1)) / (1 + decay) * load(up + i));
  }
}

}  // namespace

void awq_dequant(const Context& context, Tensor weight, Tensor scales, Tensor zeros, Tensor out) {
  constexpr int kRows = 32, kTileN = AwqLayer::kTileN;
  const AwqLayer layer(weight, scales, zeros);
  const int64_t n = layer.outputs();
  parallel_for(context, layer.inputs(), kRows, [&](int64_t begin, int64_t end) {
    alignas(64) float values[kRows * kTileN];
    for (int64_t column = 0; column < n; column += kTileN) {
      layer.decode(begin, end - begin, column / kTileN, values, kTileN, 32);
      for (int64_t row = begin; row < end; ++row) {
        write_floats(values + (row - begin) * kTileN, std::min<int64_t>(kTileN, n - column), out, row * n + column);
      }
    }
  });
}

void awq_matmul(const Context& context, Tensor x, Tensor weight, Tensor scales, Tensor zeros, Tensor out) {
  const AwqLayer layer(weight, scales, zeros);
  const int64_t m = x.size(0), k = layer.inputs(), n = layer.outputs(), stride = layer.padded_outputs();
  float *rows = context.scratch<float>(std::min(m, kBatch) * k),
        *y = context.scratch<float>(std::min(m, kBatch) * stride);
  for (int64_t top = 0; top < m; top += kBatch) {
    const int64_t count = std::min(kBatch, m - top);
    read_floats(x, top * k, count * k, rows);
    layer.multiply(context, rows, count, y);
    for (int64_t i = 0; i < count; ++i) write_floats(y + i * stride, n, out, (top + i) * n);
  }
}

void awq_expert_matmul(const Context& context, Tensor x, Tensor weight, Tensor scales, Tensor zeros, Tensor topk_ids,
                       Tensor out) {
  const Routes routes(topk_ids, {}, weight.size(0));
  const int64_t batch = routes.largest_batch(), n = out.size(2),
                stride = AwqLayer(weight, scales, zeros).padded_outputs();
  float *rows = context.scratch<float>(batch * x.size(1)), *y = context.scratch<float>(batch * stride);
  memset(out.data, 0, out.numel() * sizeof(f16));
  routes.for_each_batch([&](int64_t expert, const int64_t* choices, int64_t count) {
    gather(x, choices, count, topk_ids.size(1), rows);
    AwqLayer(weight, scales, zeros, expert).multiply(context, rows, count, y);
    for (int64_t i = 0; i < count; ++i) write_floats(y + i * stride, n, out, choices[i] * n);
  });
}

void awq_moe(const Context& context, Tensor x, Tensor w13, Tensor w13_scales, Tensor w13_zeros, Tensor w2,
             Tensor w2_scales, Tensor w2_zeros, Tensor topk_weights, Tensor topk_ids, Tensor expert_map, Tensor out) {
  const Routes routes(topk_ids, expert_map, w13.size(0));
  const int64_t batch = routes.largest_batch(), k = x.size(1), n = w2.size(1), topk = topk_ids.size(1);
  const int64_t wide = AwqLayer(w13, w13_scales, w13_zeros).padded_outputs();
  const int64_t narrow = AwqLayer(w2, w2_scales, w2_zeros).padded_outputs();
  float* inputs = context.scratch<float>(batch * std::max(k, n));
  float* outputs = context.scratch<float>(batch * std::max(wide, narrow));
  float* sums = context.scratch<float>(out.numel());
  std::fill_n(sums, out.numel(), 0.0f);
  routes.for_each_batch([&](int64_t expert, const int64_t* choices, int64_t count) {
    gather(x, choices, count, topk, inputs);
    AwqLayer(w13, w13_scales, w13_zeros, expert).multiply(context, inputs, count, outputs);
    parallel_for(context, count, grain_for(4 * n), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) activate(outputs + i * wide, outputs + i * wide + n, n, inputs + i * n);
    });
    AwqLayer(w2, w2_scales, w2_zeros, expert).multiply(context, inputs, count, outputs);
    for (int64_t i = 0; i < count; ++i) {
      const float weight = topk_weights.as<float>()[choices[i]], *y = outputs + i * narrow;
      float* sum = sums + choices[i] / topk * k;
      for (int64_t j = 0; j < k; j += kLanes) store(sum + j, load(sum + j) + weight * load(y + j));
    }
  });
  write_floats(sums, out.numel(), out, 0);
}

}  // namespace qc
