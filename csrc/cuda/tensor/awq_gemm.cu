// A and B are swapped: the weights are the MMA's A operand, so that they can be dequantized in registers and a small M
// wastes little. They are read as checkpoints store them: a transposing ldmatrix of the packed words hands each lane
// pairs of rows of four columns. Each of eight warps has 32 columns, and lane 4g + t has columns 8 (g / 2) + g % 2 +
// {0, 2, 4, 6} of those.
#include "cuda/tensor/awq_gemm.cuh"
#include "cuda/tensor/wgmma.cuh"

namespace qc::tensor {
namespace {

constexpr int kThreads = 256, kLoaders = kThreads / 2, kRoundRows = kLoaders / 8;

// `Span` rows of the weights surely lie in one group. It is 0 for a layer that is not regular.
template <class Half, int Tokens, int Span>
struct Config {
  using T = Half;
  static constexpr int kTokens = Tokens, kTileK = awq_tile_k(Tokens), kSpan = Span, kSpans = Span ? kTileK / Span : 1;
  static constexpr bool kWgmma = kIsa == Isa::Hopper && Tokens > 16;
  // K tiles whose cp.async is in flight. With a stage to spare, the last K tile's WGMMAs may be in flight too.
  static constexpr int kPrefetchStages = kTileK == 64 ? 3 : 2, kSpareStages = kTileK == 64;
  static constexpr int kStages = kPrefetchStages + 1 + kSpareStages;
};

template <class C>
struct SharedStorage {
  struct alignas(1024) Stage {
    uint8_t x[C::kTileK / 64][C::kTokens * kSwizzleBytes], weight[C::kTileK * kSwizzleBytes];
    // For each span and each eight columns.
    uint4 scales[C::kSpans][kAwqTileN / 8];
    uint32_t zeros[C::kSpans][kAwqTileN / 8];
  };
  union {
    Stage stages[C::kStages];
    float acc[C::kTokens][kAwqTileN + 1];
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
  const int k_tiles = (p.layer.k + awq_tile_k(tokens) - 1) / awq_tile_k(tokens);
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

// The first four warps fetch the weights, K tile after K tile, and the others the tokens. WGMMA needs a proxy fence
// after the tokens, and that waits for all of a thread's copies: it must not be those from DRAM. No address outside a
// tensor is read.
QC_DEVICE int loader_row() { return threadIdx.x % kLoaders / 8; }

template <class C>
class WeightLoader {
 public:
  QC_DEVICE WeightLoader(const AwqGemmParams& p, const WorkTile& work) : layer_(p.layer) {
    const int first = work.first_k_tile * C::kTileK;
    const Words chunk = words_at(p, work.n_tile, threadIdx.x % 8 * 4), word = words_at(p, work.n_tile, lane_id());
    weight_ = layer_.weight + (int64_t{work.tile.expert} * layer_.k + first + loader_row()) * row_words() + chunk.first;
    words_ = chunk.inside;
    const int row = first + span() * C::kSpan;
    group_word_ = (int64_t{work.tile.expert} * layer_.groups + row / layer_.group_size) * row_words() + word.first;
    group_rows_left_ = layer_.group_size - row % layer_.group_size;
    group_inside_ = word.inside > 0;
  }

  QC_DEVICE void fetch(typename SharedStorage<C>::Stage& stage, uint32_t place, int rows_left) {
    const uint32_t to = shared_address(stage.weight) + place;
    const int rows = words_ > 0 ? rows_left - loader_row() : 0;
#pragma unroll(C::kSpan ? 8 : 1)
    for (int row = 0; row < C::kTileK; row += kRoundRows, weight_ += int64_t{kRoundRows} * row_words()) {
      if constexpr (C::kSpan) {
        cp_async_16_zfill(to + row * kSwizzleBytes, weight_, row < rows ? 16 : 0);
      } else {
        for (int i = 0; i < 4; ++i)
          cp_async_4_zfill(to + row * kSwizzleBytes + 4 * i, weight_ + i, row < rows && i < words_);
      }
    }
    if (!C::kSpan || span() >= C::kSpans) return;
    const bool inside = group_inside_ && span() * C::kSpan < rows_left;
    cp_async_16_zfill(shared_address(&stage.scales[span()][lane_id()]), layer_.scales + 8 * group_word_,
                      inside ? 16 : 0);
    cp_async_4_zfill(shared_address(&stage.zeros[span()][lane_id()]), layer_.zeros + group_word_, inside);
    group_rows_left_ -= C::kTileK;
    for (int i = 0; i < C::kSpans; ++i) {
      if (group_rows_left_ <= 0) group_rows_left_ += layer_.group_size, group_word_ += row_words();
    }
  }

 private:
  static QC_DEVICE int span() { return threadIdx.x / 32; }  // whose group this warp fetches
  QC_DEVICE int row_words() const { return unsigned(layer_.n) / 8; }

  const AwqLayer& layer_;
  const uint32_t* weight_;
  int words_, group_rows_left_;
  bool group_inside_;
  int64_t group_word_;
};

template <class C>
class TokenLoader {
 public:
  QC_DEVICE TokenLoader(const AwqGemmParams& p, const WorkTile& work) : tokens_left_(work.tile.count - loader_row()) {
    for (int i = 0; i < kRounds; ++i) {
      const int entry = work.tile.start + loader_row() + kRoundRows * i;
      const int row = kRoundRows * i < tokens_left_ ? slot_at(p.routing, entry) / p.slots_per_row : 0;
      x_[i] = p.x.data + row * p.x.pitch + 2 * work.first_k_tile * C::kTileK + threadIdx.x % 8 * 16;
    }
  }

  QC_DEVICE void fetch(typename SharedStorage<C>::Stage& stage, uint32_t place, int rows_left) {
#pragma unroll
    for (int part = 0; part < C::kTileK / 64; ++part) {
      const int left = rows_left - 64 * part - threadIdx.x % 8 * 8;
      const int bytes = C::kSpan ? (left > 0 ? 16 : 0) : 2 * max(min(left, 8), 0);
      for (int i = 0; i < kRounds; ++i) {
        cp_async_16_zfill(shared_address(stage.x[part]) + place + i * kRoundRows * kSwizzleBytes,
                          x_[i] + part * kSwizzleBytes, kRoundRows * i < tokens_left_ ? bytes : 0);
      }
    }
    for (const uint8_t*& row : x_) row += 2 * C::kTileK;
  }

 private:
  static constexpr int kRounds = C::kTokens / kRoundRows;

  int tokens_left_;
  const uint8_t* x_[kRounds];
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

// The MMAs over the `half`th 32 rows of a tile `x` of 64. `weights` is indexed by 16 rows, then by 16 columns.
template <class C, int N>
QC_DEVICE void mma_32_rows(float (&acc)[2][N], Fragment (&weights)[2][2], const uint8_t* x, int half, int tokens) {
  if constexpr (C::kWgmma) {
#ifdef QC_HOPPER
    for (int i = 0; i < 4; ++i) fence_registers(weights[i / 2][i % 2].word);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma_rs<typename C::T, false>(acc[i % 2], weights[i / 2][i % 2], SmemDescriptor(x) + 32 * (2 * half + i / 2));
    wgmma_commit();
    wgmma_wait<1>();
#endif
  } else {
#pragma unroll
    for (int j = 0; j < N / 4; ++j) {
      if (j && 8 * j >= tokens) break;
      const Fragment b = ldmatrix(swizzled_address(shared_address(x), 8 * j + lane_id() % 8, 4 * half + lane_id() / 8));
      for (int i = 0; i < 4; ++i)
        mma_m16n8<typename C::T>(acc[i % 2] + 4 * j, weights[i / 2][i % 2], b.word[i / 2 * 2], b.word[i / 2 * 2 + 1]);
    }
  }
}

// `own_slot` is that of token `threadIdx.x`.
template <class C, int Tokens = C::kTokens>
QC_DEVICE void epilogue(const AwqGemmParams& p, const WorkTile& work, const float (&acc)[2][C::kTokens / 2],
                        int own_slot) {
  SharedStorage<C>& shared = shared_as<SharedStorage<C>>();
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
      p.out.store_one(origin + int64_t{slots[token]} * n,
                      silu_and_mul(shared.acc[token][own], shared.acc[token][own + kAwqTileN / 2]));
    }
  } else {
#pragma unroll 4
    for (int token = 0; token < work.tile.count; ++token) {
      p.out.store_one(origin + int64_t{slots[token]} * n, shared.acc[token][own]);
    }
  }
}

// Each half of the CTA has a copy of this loop, which keeps only its own loader in registers.
template <class C, class Loader>
QC_DEVICE void mainloop(const AwqGemmParams& p, const WorkTile& work, int warp, float (&acc)[2][C::kTokens / 2]) {
  constexpr bool kLoadsTokens = std::is_same_v<Loader, TokenLoader<C>>;
  SharedStorage<C>& shared = shared_as<SharedStorage<C>>();
  const int word = 4 * warp + lane_id() / 8;
  const uint32_t place = swizzled_address(0, loader_row(), threadIdx.x % 8);
  Loader loader(p, work);
  if (kLoadsTokens) wait_for_previous_kernel();
#ifdef QC_HOPPER
  if (C::kWgmma) fence_registers(acc[0]), fence_registers(acc[1]);
#endif
  const auto fetch = [&](int k_tile, int stage) {
    if (k_tile < work.end_k_tile) loader.fetch(shared.stages[stage], place, p.layer.k - k_tile * C::kTileK);
    cp_async_commit();
  };
#pragma unroll 1
  for (int i = 0; i < C::kPrefetchStages; ++i) fetch(work.first_k_tile + i, i);
#pragma unroll 1
  for (int k_tile = work.first_k_tile, current = 0, ahead = C::kPrefetchStages; k_tile < work.end_k_tile; ++k_tile) {
    cp_async_wait<C::kPrefetchStages - 1>();
#ifdef QC_HOPPER
    if (C::kWgmma && kLoadsTokens) fence_proxy_async();
    if (C::kWgmma && !C::kSpareStages) wgmma_wait<0>();
#endif
    named_barrier_sync(1);
    fetch(k_tile + C::kPrefetchStages, ahead);
    const auto& stage = shared.stages[current];
    Group group;
#pragma unroll
    for (int top = 0; top < C::kTileK; top += 32) {
      const Fragment codes =
          ldmatrix<true>(swizzled_address(shared_address(stage.weight), lane_id(), warp) + top * kSwizzleBytes);
      if constexpr (C::kSpan) {
        if (top % C::kSpan == 0) {
          const uint32_t zeros = stage.zeros[top / C::kSpan][word];
          const uint4 scales = stage.scales[top / C::kSpan][word];
          group = group_of(zeros, scales, zeros, scales);
        }
      }
      Fragment weights[2][2];
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        if (!C::kSpan) group = irregular_group(p, work, word, k_tile * C::kTileK + top + 8 * eight + lane_id() % 4 * 2);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          weights[eight / 2][j / 2].word[eight % 2 * 2 + j % 2] =
              dequantize_pair<typename C::T>(codes.word[eight], group, j);
        }
      }
      mma_32_rows<C>(acc, weights, stage.x[top / 64], top / 32 % 2, work.tile.count);
    }
    ahead = ahead + 1 == C::kStages ? 0 : ahead + 1;
    current = current + 1 == C::kStages ? 0 : current + 1;
  }
#ifdef QC_HOPPER
  if (C::kWgmma) wgmma_wait<0>(), fence_registers(acc[0]), fence_registers(acc[1]);
#endif
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kSpan ? awq_ctas_per_sm(C::kTokens) : 2)
    awq_gemm_kernel(const __grid_constant__ AwqGemmParams p, int n_tiles) {
  if (p.after == After::Routing) wait_for_previous_kernel();
  const WorkTile work = work_of(p, n_tiles, C::kTokens);
  if (work.tile.count == 0) return;
  const int own_slot = threadIdx.x < work.tile.count ? slot_at(p.routing, work.tile.start + threadIdx.x) : 0;
  float acc[2][C::kTokens / 2] = {};
  const int warp = warp_id();
  warp < kLoaders / 32 ? mainloop<C, WeightLoader<C>>(p, work, warp, acc)
                       : mainloop<C, TokenLoader<C>>(p, work, warp, acc);
  allow_next_kernel();  // no sooner, or its CTAs would crowd onto the SMs that have room first
  epilogue<C>(p, work, acc, own_slot);
}

template <class C>
void launch_tiles(const Context& context, const AwqGemmParams& p) {
  static_assert(sizeof(SharedStorage<C>) >= sizeof(SharedStorage<C>::acc) + C::kTokens * sizeof(int));
  const int64_t n_tiles = ceil_div(p.layer.n, kAwqTileN);
  const LaunchConfig grid{.blocks = n_tiles * p.split_k * p.routing.tile_count,
                          .threads = kThreads,
                          .shared_bytes = int(sizeof(SharedStorage<C>)),
                          .dependent = p.after != After::Anything && isa_of(context) == Isa::Hopper};
  launch(context, awq_gemm_kernel<C>, grid, p, n_tiles);
}

template <class T, int Tokens>
void launch_regular(const Context& context, const AwqGemmParams& p) {
  constexpr int kTileK = awq_tile_k(Tokens);
  const bool whole = p.layer.groups == 1 || p.layer.group_size % kTileK == 0;
  whole ? launch_tiles<Config<T, Tokens, kTileK>>(context, p) : launch_tiles<Config<T, Tokens, 32>>(context, p);
}

}  // namespace

void awq_gemm(const Context& context, const AwqGemmParams& p) {
  with_half(p.layer.dtype, [&]<class T>(T) {
    if (!p.layer.regular) return launch_tiles<Config<T, 16, 0>>(context, p);
    if (p.routing.tile_size == 16) return launch_regular<T, 16>(context, p);
    if (p.routing.tile_size == 32) return launch_regular<T, 32>(context, p);
    launch_regular<T, 64>(context, p);
  });
}

}  // namespace qc::tensor
