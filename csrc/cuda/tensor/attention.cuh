// Causal flash attention with head dimensions of 192 and 128: the tile scheduler and online softmax of both kernels.
#pragma once

#include "cuda/tensor/epilogue.cuh"

namespace qc::tensor {

constexpr int kHeadDimQk = 192, kHeadDimV = 128, kBlockM = 128;

// Up to 128 queries of one sequence. Query i of the tile sees the sequence's first `visible + i` keys.
struct QueryTile {
  int first_query, queries, first_key, keys, visible;

  // How many KV blocks of `size` keys its last query sees: at least one.
  QC_DEVICE int kv_blocks(int size) const { return max((visible + queries - 1 + size - 1) / size, 1); }
};

struct TileScheduler {
  int tiles;
  int claimed;  // work tiles that CTAs have claimed
};

struct AttentionParams {
  DType dtype;   // of q and k: float16, bfloat16, or on Hopper e4m3fn, whose v is float16
  Rows q, k, v;  // a row has all heads of a token
  int heads, heads_per_group;
  TileScheduler* scheduler;
  const QueryTile* tiles;
  int max_tiles;
  // The logits in base 2 are `sign * scale * q @ k.T`, with a `scale` above zero.
  float sign, scale, v_scale;
  Output out;
  float* lse;  // optional
};

void attention_sm80(const Context&, const AttentionParams&);
void attention_sm90(const Context&, const AttentionParams&);

struct WorkTile {
  QueryTile tile;
  int head;
};

// The `index`th work tile. Heads go in groups, so that L2 holds their keys and values, and in each the longest tiles
// come first.
QC_DEVICE WorkTile work_at(const AttentionParams& p, int tiles, int index) {
  const int first = index / tiles / p.heads_per_group * p.heads_per_group,
            width = min(p.heads_per_group, p.heads - first), rest = index - first * tiles;
  return {p.tiles[rest / width], first + rest % width};
}

QC_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The softmax of a lane's two rows, over the keys seen so far.
class OnlineSoftmax {
 public:
  // Turns scores into probabilities relative to the row's maximum so far. The lane's first row sees the first `visible`
  // of these 2N keys, and `masked` says whether any row of the warp sees fewer than all.
  template <int N>
  QC_DEVICE void update(const AttentionParams& p, float (&scores)[N], bool masked, int visible) {
    if (p.sign != 1) {
#pragma unroll
      for (float& score : scores) score *= p.sign;
    }
    if (masked) {
      visible -= lane_id() % 4 * 2;
#pragma unroll
      for (int i = 0; i < N; ++i) scores[i] = i / 4 * 8 + i % 2 - i / 2 % 2 * 8 < visible ? scores[i] : -INFINITY;
    }
    float block_max[2] = {-INFINITY, -INFINITY}, origins[2];
#pragma unroll
    for (int i = 0; i < N; ++i) block_max[i / 2 % 2] = fmaxf(block_max[i / 2 % 2], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      for (int bit = 1; bit <= 2; bit *= 2)
        block_max[row] = fmaxf(block_max[row], __shfl_xor_sync(kFullMask, block_max[row], bit));
      const float new_max = fmaxf(row_max_[row], __fmul_rn(block_max[row], p.scale));
      origins[row] = new_max == -INFINITY ? 0 : new_max;
      correction_[row] = fast_exp2(row_max_[row] - origins[row]);
      row_max_[row] = new_max;
      row_sum_[row] *= correction_[row];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], p.scale, -origins[i / 2 % 2]));
      row_sum_[i / 2 % 2] += scores[i];
    }
  }

  // Rescales the output accumulators from earlier keys to the latest maximum. Late in a row, that seldom moves.
  QC_DEVICE void rescale(float (&acc)[kHeadDimV / 2]) const {
    if (__all_sync(kFullMask, correction_[0] == 1 && correction_[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kHeadDimV / 2; ++i) acc[i] *= correction_[i / 2 % 2];
  }

  // `query` is the place of the lane's first row in the tile.
  QC_DEVICE void epilogue(const AttentionParams& p, const WorkTile& work, int query,
                          const float (&acc)[kHeadDimV / 2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row, query += 8) {
      float total = row_sum_[row];
      for (int bit = 1; bit <= 2; bit *= 2) total += __shfl_xor_sync(kFullMask, total, bit);
      const bool inside = query < work.tile.queries;
      const int64_t index = (int64_t{work.tile.first_query} + query) * p.heads + work.head;
      if (p.lse && inside && lane_id() % 4 == 0) p.lse[index] = (row_max_[row] + log2f(total)) * float(M_LN2);
      const float factor = total == 0 ? 0 : p.v_scale * __fdividef(1, total);
#pragma unroll
      for (int subtile = 0; subtile < kHeadDimV / 32; ++subtile) {
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = acc[16 * subtile + i / 2 * 4 + 2 * row + i % 2] * factor;
        p.out.store_row(index * kHeadDimV + 32 * subtile, inside ? 32 : 0, true, values);
      }
    }
  }

 private:
  float row_max_[2] = {-INFINITY, -INFINITY}, row_sum_[2] = {}, correction_[2];
};

// The probabilities as A operands, one for each 16 keys.
template <class T, int N>
QC_DEVICE void pack_probs(const float (&probs)[8 * N], Fragment (&packed)[N]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) packed[i / 4].word[i % 4] = narrow<T>(probs[2 * i], probs[2 * i + 1]);
}

// The part of `rows` that is one head of the tile's sequence of keys or values.
QC_DEVICE Rows head_of_keys(const Rows& rows, const WorkTile& work, int head_bytes) {
  const int64_t start = work.tile.keys ? work.tile.first_key * rows.pitch + work.head * head_bytes : 0;
  return {rows.data + start, work.tile.keys, head_bytes, rows.pitch};
}

}  // namespace qc::tensor
