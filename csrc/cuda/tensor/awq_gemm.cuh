// The grouped W4A16 GEMM of tokens and AWQ layers, a tile of one expert's tokens at a time.
#pragma once

#include "cuda/tensor/epilogue.cuh"

namespace qc::tensor {

// A layer `k -> n`, or one for each expert.
struct AwqLayer {
  DType dtype;
  const uint32_t *weight, *zeros;
  const uint16_t* scales;
  int k, n, groups, group_size;
  bool regular;  // each 32 rows of the weights lie in one group, and the rows are whole chunks of 16 bytes
};

// Entries `start` to `start + count - 1` of the sorted slots. A slot is one token's choice of one expert.
struct ExpertTile {
  int expert, start, count;
};

// Without `tiles` and `sorted`, the slots are in order and all go to expert 0.
struct Routing {
  int slots;
  int tile_size;                      // 16, 32 or 64; 16 unless the layers are regular
  int tile_count;                     // at most
  float likely_tiles;                 // if tokens choose at random
  const ExpertTile* tiles = nullptr;  // those at the end may be empty
  const int* sorted = nullptr;
  const int* experts = nullptr;  // of each slot, or -1
};

constexpr int kAwqTileN = 256;  // the columns of a CTA

// The rows that it takes at a time, and how many CTAs share an SM.
constexpr int awq_tile_k(int tile_size) { return tile_size < 64 ? 128 : 64; }
constexpr int awq_ctas_per_sm(int tile_size) { return tile_size == 16 ? 3 : 2; }

// What the previous kernel on the stream writes. On sm90 the GEMM starts before that has ended, and does what it can.
enum class After { Anything, Routing, Tokens };

struct AwqGemmParams {
  AwqLayer layer;
  Routing routing;
  Rows x;
  int slots_per_row;  // of x
  bool gated;         // the result is silu(first half of the columns) * second half
  int split_k;        // K is summed in this many splits, by different CTAs
  Output out;         // [split_k, slots, n, or half of it if gated]. The rows of slots with no expert are left alone.
  After after;
};

QC_DEVICE float silu_and_mul(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

void awq_gemm(const Context&, const AwqGemmParams&);

}  // namespace qc::tensor
