// A and B are swapped: the weights are the MMA's A operand, so that they can be dequantized in registers and a small M
// wastes little. They are read as checkpoints store them: a transposing ldmatrix of the packed words hands each lane
// pairs of rows of four columns. Each of eight warps has 32 columns, and lane 4g + t has columns 8 (g / 2) + g % 2 +
// {0, 2, 4, 6} of those.
#include "cuda/tensor/awq_gemm.cuh"
#include "cuda/tensor/wgmma.cuh"

namespace qc::tensor {
namespace {

constexpr int kThreads = 256;
constexpr int kPrefetchStages = 3;            // K tiles whose cp.async is in flight
constexpr int kStages = kPrefetchStages + 2;  // on sm90, the last K tile's WGMMAs may still be in flight

template <int Tokens>
struct SharedStorage {
  struct alignas(1024) Stage {
    uint8_t x[Tokens * kSwizzleBytes], weight[kAwqTileK * kSwizzleBytes];
    // For each half of the K tile and each eight columns.
    uint4 scales[2][kAwqTileN / 8];
    uint32_t zeros[2][kAwqTileN / 8];
  };
  union {
    Stage stages[kStages];
    float acc[Tokens][kAwqTileN + 1];
  };
};

// The work of one CTA.
struct WorkTile {
  ExpertTile tile;
  int n_tile;
  int split, first_k_tile, end_k_tile;
};

QC_DEVICE WorkTile work_of(const AwqGemmParams& p, int n_tiles, int tokens) {
  const int tile = blockIdx.x / n_tiles / p.split_k, split = blockIdx.x / n_tiles % p.split_k;
  const int k_tiles = (p.layer.k + kAwqTileK - 1) / kAwqTileK;
  const ExpertTile in_order{0, tile * tokens, min(tokens, p.routing.slots - tile * tokens)};
  return {p.routing.tiles ? p.routing.tiles[tile] : in_order, int(blockIdx.x % n_tiles), split,
          k_tiles * split / p.split_k, k_tiles * (split + 1) / p.split_k};
}

QC_DEVICE int slot_at(const Routing& routing, int entry) { return routing.sorted ? routing.sorted[entry] : entry; }

// Where in a row of the weights the CTA's `word`th eight columns lie, and how many words from there are inside. A gated
// CTA has 128 columns of the gate projection, and the same of the up projection.
struct Words {
  int first, inside;
};

QC_DEVICE Words words_at(const AwqGemmParams& p, int n_tile, int word) {
  const int width = p.layer.n / (p.gated ? 16 : 8), within = p.gated ? n_tile * 16 + word % 16 : n_tile * 32 + word;
  return {(p.gated && word >= 16 ? width : 0) + within, width - within};
}

// One thread's part in filling the pipeline stages, K tile after K tile. No address outside a tensor is read.
template <int Tokens>
class StageLoader {
  using Stage = typename SharedStorage<Tokens>::Stage;

 public:
  QC_DEVICE StageLoader(const AwqGemmParams& p, const WorkTile& work)
      : p_(p),
        place_(swizzled_address(0, smem_row(), threadIdx.x % 8)),
        rows_left_(p.layer.k - work.first_k_tile * kAwqTileK) {
    const AwqLayer& layer = p.layer;
    const int first = work.first_k_tile * kAwqTileK;
    const Words chunk = words_at(p, work.n_tile, threadIdx.x % 8 * 4), word = words_at(p, work.n_tile, lane_id());
    weight_ = layer.weight + (int64_t{work.tile.expert} * layer.k + first + smem_row()) * row_words() + chunk.first;
    weight_words_ = chunk.inside;
    for (int i = 0; i < kTokenRounds; ++i) {
      const int token = smem_row() + 32 * i;
      const int row = token < work.tile.count ? slot_at(p.routing, work.tile.start + token) / p.slots_per_row : 0;
      x_[i] = p.x.data + row * p.x.pitch + 2 * first + threadIdx.x % 8 * 16;
    }
    tokens_left_ = work.tile.count - smem_row();
    const int row = first + 32 * half();
    group_word_ = (int64_t{work.tile.expert} * layer.groups + row / layer.group_size) * row_words() + word.first;
    group_rows_left_ = layer.group_size - row % layer.group_size;
    group_inside_ = word.inside > 0;
  }

  QC_DEVICE void fetch(Stage& stage) {
    const uint32_t weight = shared_address(stage.weight) + place_, x = shared_address(stage.x) + place_;
    if (rows_left_ >= kAwqTileK && (p_.layer.n & (p_.gated ? 63 : 31)) == 0) {
      for (int i = 0; i < 2; ++i) cp_async_16_zfill(weight + i * kRound, weight_of(i), weight_words_ > 0 ? 16 : 0);
      fetch_tokens(x, 16);
    } else {
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        const bool inside = smem_row() + i / 4 * 32 < rows_left_ && i % 4 < weight_words_;
        cp_async_4_zfill(weight + i / 4 * kRound + i % 4 * 4, weight_of(i / 4) + i % 4, inside);
      }
      fetch_tokens(x, 2 * max(min(rows_left_ - int(threadIdx.x % 8 * 8), 8), 0));
    }
    if (p_.layer.regular && threadIdx.x >= kThreads - 64) fetch_groups(stage);
    weight_ = weight_of(2);
    for (const uint8_t*& row : x_) row += kSwizzleBytes;
    rows_left_ -= kAwqTileK;
  }

 private:
  static constexpr int kTokenRounds = (Tokens + 31) / 32;
  static constexpr int kRound = 32 * kSwizzleBytes;  // what all threads fetch with one copy each

  static QC_DEVICE int smem_row() { return threadIdx.x / 8; }
  static QC_DEVICE int half() { return threadIdx.x / 32 % 2; }
  QC_DEVICE int row_words() const { return unsigned(p_.layer.n) / 8; }
  QC_DEVICE const uint32_t* weight_of(int round) const { return weight_ + int64_t{32 * round} * row_words(); }

  QC_DEVICE void fetch_tokens(uint32_t to, int bytes) const {
    if (Tokens < 32 && smem_row() >= Tokens) return;
    for (int i = 0; i < kTokenRounds; ++i) cp_async_16_zfill(to + i * kRound, x_[i], 32 * i < tokens_left_ ? bytes : 0);
  }

  // A warp for each half of the K tile.
  QC_DEVICE void fetch_groups(Stage& stage) {
    const AwqLayer& layer = p_.layer;
    const bool inside = group_inside_ && 32 * half() < rows_left_;
    cp_async_16_zfill(shared_address(&stage.scales[half()][lane_id()]), layer.scales + 8 * group_word_,
                      inside ? 16 : 0);
    cp_async_4_zfill(shared_address(&stage.zeros[half()][lane_id()]), layer.zeros + group_word_, inside);
    group_rows_left_ -= kAwqTileK;
    for (int i = 0; i < 2; ++i) {
      if (group_rows_left_ <= 0) group_rows_left_ += layer.group_size, group_word_ += row_words();
    }
  }

  const AwqGemmParams& p_;
  const uint32_t place_;  // in a tile
  int rows_left_, weight_words_, tokens_left_, group_rows_left_;
  bool group_inside_;
  const uint32_t* weight_;
  const uint8_t* x_[kTokenRounds];
  int64_t group_word_;
};

// Nibble j of each half of `word`, added to a power of two whose last place it fills.
template <class T>
QC_DEVICE uint32_t biased_nibbles(uint32_t word, int j) {
  const auto masked = [](uint32_t bits, uint32_t mask, uint32_t power) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(power));  // bits & mask | power
    return bits;
  };
  if constexpr (std::is_same_v<T, bf16>) return masked(word >> 4 * j, 0x000f000f, 0x43004300);
  word >>= j / 2 * 8;
  return j % 2 ? masked(word, 0x00f000f0, 0x54005400) : masked(word, 0x000f000f, 0x64006400);
}

// The zero points and scales of a lane's four columns, in two rows.
struct Group {
  uint32_t zeros, scales[4];
};

// From the words of eight columns in a lane's first row and in its second.
QC_DEVICE Group group_of(uint32_t zeros_0, uint4 scales_0, uint32_t zeros_1, uint4 scales_1) {
  const uint32_t halves = lane_id() / 4 % 2 ? 0x7632 : 0x5410;
  return {__byte_perm(zeros_0, zeros_1, halves),
          {__byte_perm(scales_0.x, scales_1.x, halves), __byte_perm(scales_0.y, scales_1.y, halves),
           __byte_perm(scales_0.z, scales_1.z, halves), __byte_perm(scales_0.w, scales_1.w, halves)}};
}

// For groups of any size: straight from the layer, for rows `row` and `row + 1`.
QC_DEVICE Group irregular_group(const AwqGemmParams& p, const WorkTile& work, int word, int row) {
  const AwqLayer& layer = p.layer;
  const Words words = words_at(p, work.n_tile, word);
  uint32_t zeros[2] = {};
  uint4 scales[2] = {};
  for (int i = 0; i < 2; ++i) {
    if (words.inside <= 0 || row + i >= layer.k) continue;
    const int64_t group = int64_t{work.tile.expert} * layer.groups + (row + i) / layer.group_size;
    zeros[i] = layer.zeros[group * (layer.n / 8) + words.first];
    scales[i] = reinterpret_cast<const uint4*>(layer.scales)[group * (layer.n / 8) + words.first];
  }
  return group_of(zeros[0], scales[0], zeros[1], scales[1]);
}

// (code - zero) * scale for the lane's column j. The difference is exact, so each weight is rounded once.
template <class T>
QC_DEVICE uint32_t dequantize_pair(uint32_t codes, const Group& group, int j) {
  using Pair = cuda::Pair<T>;
  const Pair code = bit_cast<Pair>(biased_nibbles<T>(codes, j)),
             zero = bit_cast<Pair>(biased_nibbles<T>(group.zeros, j));
  return bit_cast<uint32_t>(__hmul2(__hsub2(code, zero), bit_cast<Pair>(group.scales[j])));
}

// The MMAs over the `half`th 32 rows of a K tile. `weights` is indexed by 16 rows, then by 16 columns.
template <class T, int N>
QC_DEVICE void mma_half_k_tile(float (&acc)[2][N], Fragment (&weights)[2][2], const uint8_t* x, int half) {
#ifdef QC_HOPPER
  for (int i = 0; i < 4; ++i) fence_registers(weights[i / 2][i % 2].word);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    wgmma_rs<T, false>(acc[i % 2], weights[i / 2][i % 2], SmemDescriptor(x) + 32 * (2 * half + i / 2));
  wgmma_commit();
  wgmma_wait<1>();
#else
#pragma unroll
  for (int k_block = 0; k_block < 2; ++k_block) {
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      const Fragment tokens = load_b_fragment(shared_address(x), 16 * j, 2 * half + k_block);
      for (int i = 0; i < 2; ++i) mma_m16n16<T>(acc[i] + 8 * j, weights[k_block][i], tokens);
    }
  }
#endif
}

// `own_slot` is that of token `threadIdx.x`.
template <int Tokens>
QC_DEVICE void epilogue(const AwqGemmParams& p, const WorkTile& work, const float (&acc)[2][Tokens / 2], int own_slot) {
  SharedStorage<Tokens>& shared = shared_as<SharedStorage<Tokens>>();
  int* slots = reinterpret_cast<int*>(shared.acc + Tokens);
  const int g = lane_id() / 4, t = lane_id() % 4, column = threadIdx.x / 32 * 32 + g / 2 * 8 + g % 2;
  __syncthreads();
  if (threadIdx.x < Tokens) slots[threadIdx.x] = own_slot;
#pragma unroll
  for (int i = 0; i < Tokens; ++i) {
    const int j = i / 2;
    shared.acc[j / 4 * 8 + 2 * t + j % 2][column + i % 2 * 4 + j / 2 % 2 * 2] = acc[i % 2][j];
  }
  __syncthreads();
  const int width = p.gated ? kAwqTileN / 2 : kAwqTileN, n = p.gated ? p.layer.n / 2 : p.layer.n;
  const int own = threadIdx.x & (width - 1);
  if (work.n_tile * width + own >= n) return;
  const int64_t origin = int64_t{work.split} * p.routing.slots * n + work.n_tile * width + own;
  if (p.gated) {
#pragma unroll 4
    for (int token = threadIdx.x / width; token < work.tile.count; token += 2) {
      const float gate = shared.acc[token][own], up = shared.acc[token][own + kAwqTileN / 2];
      p.out.store_one(origin + int64_t{slots[token]} * n, __fdividef(gate, 1 + __expf(-gate)) * up);
    }
  } else {
#pragma unroll 4
    for (int token = 0; token < work.tile.count; ++token) {
      p.out.store_one(origin + int64_t{slots[token]} * n, shared.acc[token][own]);
    }
  }
}

template <class T, int Tokens, bool Regular>
__global__ void __launch_bounds__(kThreads, 2) awq_gemm_kernel(const __grid_constant__ AwqGemmParams p, int n_tiles) {
  const WorkTile work = work_of(p, n_tiles, Tokens);
  if (work.tile.count == 0) return;
  SharedStorage<Tokens>& shared = shared_as<SharedStorage<Tokens>>();
  const int k_tiles = work.end_k_tile - work.first_k_tile, warp = warp_id(), word = 4 * warp + lane_id() / 8;
  const int own_slot = threadIdx.x < work.tile.count ? slot_at(p.routing, work.tile.start + threadIdx.x) : 0;
  StageLoader<Tokens> loader(p, work);
#pragma unroll 1
  for (int k_tile = 0; k_tile < kPrefetchStages; ++k_tile) {
    if (k_tile < k_tiles) loader.fetch(shared.stages[k_tile]);
    cp_async_commit();
  }

  float acc[2][Tokens / 2] = {};
#ifdef QC_HOPPER
  fence_registers(acc[0]), fence_registers(acc[1]);
#endif
#pragma unroll 1
  for (int k_tile = 0, current = 0, ahead = kPrefetchStages; k_tile < k_tiles; ++k_tile) {
    cp_async_wait<kPrefetchStages - 1>();
#ifdef QC_HOPPER
    fence_proxy_async();
#endif
    __syncthreads();
    if (k_tile + kPrefetchStages < k_tiles) loader.fetch(shared.stages[ahead]);
    cp_async_commit();
    const auto& stage = shared.stages[current];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Fragment codes =
          ldmatrix<true>(swizzled_address(shared_address(stage.weight), 32 * half + lane_id(), warp));
      const uint32_t zeros = stage.zeros[half][word];
      const uint4 scales = stage.scales[half][word];
      Fragment weights[2][2];
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        const int row = (work.first_k_tile + k_tile) * kAwqTileK + 32 * half + 8 * eight + lane_id() % 4 * 2;
        const Group group = Regular ? group_of(zeros, scales, zeros, scales) : irregular_group(p, work, word, row);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          weights[eight / 2][j / 2].word[eight % 2 * 2 + j % 2] = dequantize_pair<T>(codes.word[eight], group, j);
        }
      }
      mma_half_k_tile<T>(acc, weights, stage.x, half);
    }
    current = current + 1 == kStages ? 0 : current + 1;
    ahead = ahead + 1 == kStages ? 0 : ahead + 1;
  }
#ifdef QC_HOPPER
  wgmma_wait<0>();
  fence_registers(acc[0]), fence_registers(acc[1]);
#endif
  epilogue<Tokens>(p, work, acc, own_slot);
}

template <class T, int Tokens, bool Regular>
void launch_tiles(const Context& context, const AwqGemmParams& p) {
  static_assert(sizeof(SharedStorage<Tokens>) >= sizeof(SharedStorage<Tokens>::acc) + Tokens * sizeof(int));
  const int64_t n_tiles = ceil_div(p.layer.n, kAwqTileN);
  const LaunchConfig grid{n_tiles * p.split_k * p.routing.tile_count, kThreads, sizeof(SharedStorage<Tokens>)};
  launch(context, awq_gemm_kernel<T, Tokens, Regular>, grid, p, n_tiles);
}

}  // namespace

void awq_gemm(const Context& context, const AwqGemmParams& p) {
  with_half(p.layer.dtype, [&]<class T>(T) {
    if (!p.layer.regular) return launch_tiles<T, 16, false>(context, p);
    if (p.routing.tile_size == 16) return launch_tiles<T, 16, true>(context, p);
    if (p.routing.tile_size == 32) return launch_tiles<T, 32, true>(context, p);
    launch_tiles<T, 64, true>(context, p);
  });
}

}  // namespace qc::tensor
