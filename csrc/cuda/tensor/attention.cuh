// Causal attention with heads of 192 and 128, and what its two kernels share: the tiles and the running softmax.
#pragma once

#include "cuda/tensor/output.cuh"

namespace qc::tensor {

constexpr int kKeySize = 192, kValueSize = 128, kTileQueries = 128;

// Up to 128 queries of one sequence. Query i of the tile sees the sequence's first `visible + i` keys.
struct QueryTile {
  int first_query, queries, first_key, keys, visible;

  // How many runs of `size` keys its last query sees: at least one.
  QC_DEVICE int runs(int size) const { return max((visible + queries - 1 + size - 1) / size, 1); }
};

struct Plan {
  int tiles;
  int taken;  // pairs of a tile and a head that blocks have claimed
};

struct Attention {
  DType dtype;   // of q and k: float16, bfloat16, or on Hopper e4m3fn, whose v is float16
  Rows q, k, v;  // a row has all heads of a token
  int heads;
  Plan* plan;
  const QueryTile* tiles;
  int most_tiles;
  // The logits in base 2 are `sign * scale * q @ k.T`, with a `scale` above zero.
  float sign, scale, v_scale;
  Output out;
  float* lse;  // optional
};

void attend_by_warps(const Context&, const Attention&);
void attend_on_hopper(const Context&, const Attention&);

struct TileOfHead {
  QueryTile tile;
  int head;
};

// The `index`th piece of work. Heads go in bands whose keys and values fit L2, and in each the long tiles come first.
QC_DEVICE TileOfHead work_at(const Attention& p, int tiles, int index) {
  constexpr int kBand = 8;
  const int first = index / tiles / kBand * kBand, width = min(kBand, p.heads - first), rest = index - first * tiles;
  return {p.tiles[rest / width], first + rest % width};
}

QC_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The softmax of a lane's two rows, over the keys seen so far.
class RunningSoftmax {
 public:
  // Turns products into weights relative to the greatest logit so far. The lane's first row sees the first `visible`
  // of these 2N keys, and `masked` says whether any row of the warp sees fewer than all.
  template <int N>
  QC_DEVICE void weigh(const Attention& p, float (&scores)[N], bool masked, int visible) {
    if (p.sign != 1) {
#pragma unroll
      for (float& score : scores) score *= p.sign;
    }
    if (masked) {
      visible -= lane_id() % 4 * 2;
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = i / 4 * 8 + i % 2 - i / 2 % 2 * 8 < visible ? scores[i] : -INFINITY;
    }
    float peaks[2] = {-INFINITY, -INFINITY}, origins[2];
#pragma unroll
    for (int i = 0; i < N; ++i) peaks[i / 2 % 2] = fmaxf(peaks[i / 2 % 2], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      for (int bit = 1; bit <= 2; bit *= 2) peaks[row] = fmaxf(peaks[row], __shfl_xor_sync(kAllLanes, peaks[row], bit));
      const float peak = fmaxf(peak_[row], __fmul_rn(peaks[row], p.scale));
      origins[row] = peak == -INFINITY ? 0 : peak;
      decay_[row] = fast_exp2(peak_[row] - origins[row]);
      peak_[row] = peak;
      total_[row] *= decay_[row];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], p.scale, -origins[i / 2 % 2]));
      total_[i / 2 % 2] += scores[i];
    }
  }

  // Brings the sums over earlier keys to the scale of the latest weights.
  QC_DEVICE void rescale(float (&sums)[kValueSize / 2]) const {
#pragma unroll
    for (int i = 0; i < kValueSize / 2; ++i) sums[i] *= decay_[i / 2 % 2];
  }

  // `query` is the place of the lane's first row in the tile.
  QC_DEVICE void finish(const Attention& p, const TileOfHead& work, int query,
                        const float (&sums)[kValueSize / 2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row, query += 8) {
      float total = total_[row];
      for (int bit = 1; bit <= 2; bit *= 2) total += __shfl_xor_sync(kAllLanes, total, bit);
      const bool inside = query < work.tile.queries;
      const int64_t index = (int64_t{work.tile.first_query} + query) * p.heads + work.head;
      if (p.lse && inside && lane_id() % 4 == 0) p.lse[index] = (peak_[row] + log2f(total)) * float(M_LN2);
      const float factor = total == 0 ? 0 : p.v_scale * __fdividef(1, total);
#pragma unroll
      for (int run = 0; run < kValueSize / 32; ++run) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = sums[16 * run + i / 2 * 4 + 2 * row + i % 2] * factor;
        p.out.store_row(index * kValueSize + 32 * run, inside ? 32 : 0, true, values);
      }
    }
  }

 private:
  float peak_[2] = {-INFINITY, -INFINITY}, total_[2] = {}, decay_[2];
};

// The weights as left operands, one for each 16 keys.
template <class T, int N>
QC_DEVICE void pack_weights(const float (&weights)[8 * N], Fragment (&packed)[N]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) packed[i / 4].word[i % 4] = narrow<T>(weights[2 * i], weights[2 * i + 1]);
}

// The part of `rows` that is one head of the tile's sequence of keys or values.
QC_DEVICE Rows head_of_keys(const Rows& rows, const TileOfHead& work, int head_bytes) {
  const int64_t start = work.tile.keys ? work.tile.first_key * rows.pitch + work.head * head_bytes : 0;
  return {rows.data + start, work.tile.keys, head_bytes, rows.pitch};
}

}  // namespace qc::tensor
