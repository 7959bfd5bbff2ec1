// Causal attention with an online softmax. Queries lie along the lanes, so that the softmax needs no reduction across
// them, and keys and values are used as the rows that they are stored in.
#include <vector>

#include "cpu/codes.h"
#include "cpu/microkernel.h"
#include "cpu/runtime.h"

namespace qc {
namespace {

constexpr int kQk = 192, kV = 128;
// A task is up to kPanels panels of queries of one head. It takes kKeys keys at a time.
constexpr int kPanels = 8, kQueries = kPanels * kPanel, kKeys = 96;
constexpr int kVStride = kV + 16;  // so that the rows fall in different cache sets
constexpr int kVectors = kPanel / kLanes;

struct Task {
  int64_t query, queries;  // the first row of q, and how many
  int64_t key, visible;    // the sequence's first row of k, and how many keys the first query sees
};

// One thread's memory. The logits are in base 2.
struct alignas(64) Workspace {
  struct Panel {
    float q[kQk][kPanel], out[kV][kPanel];
    Floats row_max[kVectors], row_sum[kVectors];
  } panels[kPanels];
  float k[kKeys][kQk], v[kKeys][kVStride], scores[kKeys][kPanel];
};

// A head's rows lie too far apart for the hardware to fetch them early, so this asks for a later one.
void read_row(const Tensor& from, int64_t row, int width, float* to) {
  const int64_t bytes = from.dtype == DType::F16 || from.dtype == DType::BF16 ? 2 * width : width;
  for (int line = 0; line < bytes; line += 64) prefetch(from.data, (row + 4 * from.size(1)) * bytes + line);
  if (from.dtype == DType::E4M3FN) return decode_fp8<E4M3FN>(from.as<uint8_t>() + row * width, to, width, 1);
  if (from.dtype == DType::E4M3FNUZ) return decode_fp8<E4M3FNUZ>(from.as<uint8_t>() + row * width, to, width, 1);
  read_floats(from, row * width, width, to);
}

// Turns `keys` rows of scores into probabilities, of which lane j sees `visible + j`, and rescales what came before.
void softmax_step(float (*scores)[kPanel], int keys, int visible, float scale, Workspace::Panel& panel) {
  for (int i = 0; i < kVectors; ++i) {
    Ints seen;
    for (int lane = 0; lane < kLanes; ++lane) seen[lane] = visible + i * kLanes + lane;
    Floats row_max = panel.row_max[i], row_sum = {};
    for (int key = 0; key < keys; ++key) {
      const Floats logit = key < seen ? load(scores[key] + i * kLanes) * scale : splat(-INFINITY);
      store(scores[key] + i * kLanes, logit);
      row_max = greater(logit, row_max);
    }
    for (int key = 0; key < keys; ++key) {
      const Floats weight = exp2_negative(load(scores[key] + i * kLanes) - row_max);
      store(scores[key] + i * kLanes, weight);
      row_sum += weight;
    }
    const Floats correction = exp2_negative(panel.row_max[i] - row_max);
    panel.row_max[i] = row_max;
    panel.row_sum[i] = panel.row_sum[i] * correction + row_sum;
    for (float* row : panel.out) store(row + i * kLanes, load(row + i * kLanes) * correction);
  }
}

struct Attention {
  Tensor q, k, v, out, lse;
  float logit_scale, v_scale;

  int64_t row(int64_t token, int64_t head) const { return token * q.size(1) + head; }

  void start(const Task& task, int64_t head, Workspace& work) const {
    for (int p = 0; p * kPanel < task.queries; ++p) {
      Workspace::Panel& panel = work.panels[p];
      memset(panel.out, 0, sizeof panel.out);
      for (int i = 0; i < kVectors; ++i) panel.row_max[i] = splat(-FLT_MAX), panel.row_sum[i] = Floats{};
      for (int lane = 0; lane < kPanel; ++lane) {
        float values[kQk] = {};
        if (p * kPanel + lane < task.queries) read_row(q, row(task.query + p * kPanel + lane, head), kQk, values);
        for (int d = 0; d < kQk; ++d) panel.q[d][lane] = values[d];
      }
    }
  }

  void attend(const Task& task, int64_t head, Workspace& work) const {
    const int64_t all_keys = task.visible + task.queries - 1;
    for (int64_t first = 0; first < all_keys; first += kKeys) {
      const int count = std::min<int64_t>(kKeys, all_keys - first);
      for (int key = 0; key < count; ++key) {
        read_row(k, row(task.key + first + key, head), kQk, work.k[key]);
        read_row(v, row(task.key + first + key, head), kV, work.v[key]);
      }
      for (int p = 0; p * kPanel < task.queries; ++p) {
        Workspace::Panel& panel = work.panels[p];
        const int visible = std::clamp<int64_t>(task.visible + p * kPanel - first, -kPanel, kKeys);
        const int keys = std::min(count, visible + kPanel - 1);
        if (keys <= 0) continue;
        microkernel({work.k[0], kQk, 1, panel.q[0], work.scores[0], kPanel, keys, kQk, false});
        softmax_step(work.scores, keys, visible, logit_scale, panel);
        microkernel({work.v[0], 1, kVStride, work.scores[0], panel.out[0], kPanel, kV, keys, true});
      }
    }
  }

  void epilogue(const Task& task, int64_t head, const Workspace& work) const {
    for (int query = 0; query < task.queries; ++query) {
      const Workspace::Panel& panel = work.panels[query / kPanel];
      const int lane = query % kPanel;
      const float row_sum = panel.row_sum[lane / kLanes][lane % kLanes],
                  row_max = panel.row_max[lane / kLanes][lane % kLanes];
      const double factor = double(v_scale) / row_sum;
      float values[kV];
      for (int d = 0; d < kV; ++d) values[d] = float(panel.out[d][lane] * factor);
      write_floats(values, kV, out, row(task.query + query, head) * kV);
      if (lse) lse.as<float>()[row(task.query + query, head)] = float(row_max / kLog2E + log(double(row_sum)));
    }
  }
};

}  // namespace

void mla_prefill(const Context& context, Tensor q, Tensor k, Tensor v, Tensor cu_seqlens, Tensor cu_seqlens_k,
                 double logit_scale, double v_scale, Tensor out, Tensor lse) {
  const auto offset = [](Tensor offsets, int64_t i, Tensor rows) {
    return std::clamp<int64_t>(offsets.as<int32_t>()[i], 0, rows.size(0));
  };
  std::vector<Task> tasks;
  for (int64_t i = 0; i + 1 < cu_seqlens.size(0); ++i) {
    const int64_t query = offset(cu_seqlens, i, q), queries = offset(cu_seqlens, i + 1, q) - query;
    const int64_t key = offset(cu_seqlens_k, i, k), keys = offset(cu_seqlens_k, i + 1, k) - key;
    for (int64_t first = 0; first < queries; first += kQueries) {
      tasks.push_back({query + first, std::min<int64_t>(kQueries, queries - first), key, keys - queries + first + 1});
    }
  }
  const Attention attention{q, k, v, out, lse, float(logit_scale * kLog2E), float(v_scale)};
  const int64_t count = tasks.size();
  Workspace* workspaces = context.scratch<Workspace>(context.threads);
  // Each head's last queries come first, as they take the longest.
  parallel_for(context, q.size(1) * count, 1, [&](int64_t index, int64_t) {
    const Task& task = tasks[count - 1 - index % count];
    Workspace& work = workspaces[thread_index()];
    attention.start(task, index / count, work);
    attention.attend(task, index / count, work);
    attention.epilogue(task, index / count, work);
  });
}

void attention_merge(const Context& context, Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor out,
                     Tensor lse) {
  const int64_t width = out.size(2);
  with_float(out.dtype, [&]<class T>(T) {
    parallel_for(context, lse_a.numel(), grain_for(width), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const double a = lse_a.as<float>()[row], b = lse_b.as<float>()[row], top = std::max(a, b);
        const T *x = out_a.as<T>() + row * width, *y = out_b.as<T>() + row * width;
        T* to = out.as<T>() + row * width;
        if (a == -INFINITY || b == -INFINITY) {
          a == b ? memset(to, 0, width * sizeof(T)) : memcpy(to, a == -INFINITY ? y : x, width * sizeof(T));
          if (lse) lse.as<float>()[row] = float(a == -INFINITY ? b : a);
          continue;
        }
        const double less = exp(-fabs(a - b)), row_sum = 1 + less;
        const float of_x = float((a < b ? less : 1) / row_sum), of_y = float((a < b ? 1 : less) / row_sum);
        int64_t i = 0;
        for (; i + kLanes <= width; i += kLanes) store(to + i, load(x + i) * of_x + load(y + i) * of_y);
        for (; i < width; ++i) to[i] = from_float<T>(to_float(x[i]) * of_x + to_float(y[i]) * of_y);
        if (lse) lse.as<float>()[row] = float(top + log1p(less));
      }
    });
  });
}

}  // namespace qc
