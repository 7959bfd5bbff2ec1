// The weights are the left operand, so that they can be decoded in registers and few tokens waste little. They are
// read as checkpoints store them: a transposing load of the packed words hands each lane pairs of rows of four columns.
// Each of eight warps has 32 columns, and lane 4g + t has columns 8 (g / 2) + g % 2 + {0, 2, 4, 6} of those.
#include "cuda/tensor/awq_product.cuh"
#include "cuda/tensor/hopper.cuh"

namespace qc::tensor {
namespace {

constexpr int kThreads = 256;
constexpr int kAhead = 3;            // steps that are being fetched
constexpr int kStages = kAhead + 2;  // on Hopper, the previous step's products may still be under way

template <int Tokens>
struct Shared {
  struct alignas(1024) Stage {
    uint8_t x[Tokens * kLineBytes], weight[kAwqStep * kLineBytes];
    // For each half of the step and each eight columns.
    uint4 scales[2][kAwqWidth / 8];
    uint32_t zeros[2][kAwqWidth / 8];
  };
  union {
    Stage stages[kStages];
    float sums[Tokens][kAwqWidth + 1];
  };
};

// The share of one block.
struct Work {
  ExpertTile tile;
  int strip;  // of columns
  int split, first_step, end_step;
};

QC_DEVICE Work work_of(const AwqProduct& p, int strips, int tokens) {
  const int tile = blockIdx.x / strips / p.splits, split = blockIdx.x / strips % p.splits;
  const int steps = (p.layer.k + kAwqStep - 1) / kAwqStep;
  const ExpertTile in_order{0, tile * tokens, min(tokens, p.routing.slots - tile * tokens)};
  return {p.routing.tiles ? p.routing.tiles[tile] : in_order, int(blockIdx.x % strips), split, steps * split / p.splits,
          steps * (split + 1) / p.splits};
}

QC_DEVICE int slot_at(const Routing& routing, int entry) { return routing.sorted ? routing.sorted[entry] : entry; }

// Where in a row of the weights the block's `word`th eight columns lie, and how many words from there are inside.
// A gated block has 128 columns of the gate, and the same of the other half.
struct Words {
  int first, inside;
};

QC_DEVICE Words words_at(const AwqProduct& p, int strip, int word) {
  const int width = p.layer.n / (p.gated ? 16 : 8), within = p.gated ? strip * 16 + word % 16 : strip * 32 + word;
  return {(p.gated && word >= 16 ? width : 0) + within, width - within};
}

// One thread's part in filling the stages, step after step. No address that lies outside a tensor is read.
template <int Tokens>
class Fetcher {
  using Stage = typename Shared<Tokens>::Stage;

 public:
  QC_DEVICE Fetcher(const AwqProduct& p, const Work& work)
      : p_(p), place_(chunk_address(0, line(), threadIdx.x % 8)), rows_left_(p.layer.k - work.first_step * kAwqStep) {
    const AwqLayer& layer = p.layer;
    const int first = work.first_step * kAwqStep;
    const Words chunk = words_at(p, work.strip, threadIdx.x % 8 * 4), word = words_at(p, work.strip, lane_id());
    weight_ = layer.weight + (int64_t{work.tile.expert} * layer.k + first + line()) * row_words() + chunk.first;
    weight_words_ = chunk.inside;
    for (int i = 0; i < kTokenRounds; ++i) {
      const int token = line() + 32 * i;
      const int row = token < work.tile.count ? slot_at(p.routing, work.tile.start + token) / p.slots_per_row : 0;
      x_[i] = p.x.data + row * p.x.pitch + 2 * first + threadIdx.x % 8 * 16;
    }
    tokens_left_ = work.tile.count - line();
    const int row = first + 32 * half();
    group_word_ = (int64_t{work.tile.expert} * layer.groups + row / layer.group_size) * row_words() + word.first;
    group_rows_left_ = layer.group_size - row % layer.group_size;
    group_inside_ = word.inside > 0;
  }

  QC_DEVICE void fetch(Stage& stage) {
    const uint32_t weight = shared_address(stage.weight) + place_, x = shared_address(stage.x) + place_;
    if (rows_left_ >= kAwqStep && (p_.layer.n & (p_.gated ? 63 : 31)) == 0) {
      for (int i = 0; i < 2; ++i) copy_chunk_async(weight + i * kRound, weight_of(i), weight_words_ > 0 ? 16 : 0);
      fetch_tokens(x, 16);
    } else {
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        const bool inside = line() + i / 4 * 32 < rows_left_ && i % 4 < weight_words_;
        copy_word_async(weight + i / 4 * kRound + i % 4 * 4, weight_of(i / 4) + i % 4, inside);
      }
      fetch_tokens(x, 2 * max(min(rows_left_ - int(threadIdx.x % 8 * 8), 8), 0));
    }
    if (p_.layer.regular && threadIdx.x >= kThreads - 64) fetch_groups(stage);
    weight_ = weight_of(2);
    for (const uint8_t*& row : x_) row += kLineBytes;
    rows_left_ -= kAwqStep;
  }

 private:
  static constexpr int kTokenRounds = (Tokens + 31) / 32;
  static constexpr int kRound = 32 * kLineBytes;  // what all threads fetch with one copy each

  static QC_DEVICE int line() { return threadIdx.x / 8; }
  static QC_DEVICE int half() { return threadIdx.x / 32 % 2; }
  QC_DEVICE int row_words() const { return unsigned(p_.layer.n) / 8; }
  QC_DEVICE const uint32_t* weight_of(int round) const { return weight_ + int64_t{32 * round} * row_words(); }

  QC_DEVICE void fetch_tokens(uint32_t to, int bytes) const {
    if (Tokens < 32 && line() >= Tokens) return;
    for (int i = 0; i < kTokenRounds; ++i) copy_chunk_async(to + i * kRound, x_[i], 32 * i < tokens_left_ ? bytes : 0);
  }

  // A warp for each half of the step.
  QC_DEVICE void fetch_groups(Stage& stage) {
    const AwqLayer& layer = p_.layer;
    const bool inside = group_inside_ && 32 * half() < rows_left_;
    copy_chunk_async(shared_address(&stage.scales[half()][lane_id()]), layer.scales + 8 * group_word_, inside ? 16 : 0);
    copy_word_async(shared_address(&stage.zeros[half()][lane_id()]), layer.zeros + group_word_, inside);
    group_rows_left_ -= kAwqStep;
    for (int i = 0; i < 2; ++i) {
      if (group_rows_left_ <= 0) group_rows_left_ += layer.group_size, group_word_ += row_words();
    }
  }

  const AwqProduct& p_;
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
QC_DEVICE Group irregular_group(const AwqProduct& p, const Work& work, int word, int row) {
  const AwqLayer& layer = p.layer;
  const Words words = words_at(p, work.strip, word);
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
QC_DEVICE uint32_t decode_pair(uint32_t codes, const Group& group, int j) {
  using Pair = cuda::Pair<T>;
  const Pair code = bit_cast<Pair>(biased_nibbles<T>(codes, j)),
             zero = bit_cast<Pair>(biased_nibbles<T>(group.zeros, j));
  return bit_cast<uint32_t>(__hmul2(__hsub2(code, zero), bit_cast<Pair>(group.scales[j])));
}

// Adds the products over the `half`th 32 rows of a step. `weights` is indexed by 16 rows, then by 16 columns.
template <class T, int N>
QC_DEVICE void multiply_half(float (&sums)[2][N], Fragment (&weights)[2][2], const uint8_t* x, int half) {
#ifdef QC_HOPPER
  for (int i = 0; i < 4; ++i) pin(weights[i / 2][i % 2].word);
  begin_products();
#pragma unroll
  for (int i = 0; i < 4; ++i)
    multiply_group<T, false>(sums[i % 2], weights[i / 2][i % 2], Operand(x) + 32 * (2 * half + i / 2));
  commit_products();
  await_products<1>();
#else
#pragma unroll
  for (int slice = 0; slice < 2; ++slice) {
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      const Fragment tokens = load_right(shared_address(x), 16 * j, 2 * half + slice);
      for (int i = 0; i < 2; ++i) multiply_16<T>(sums[i] + 8 * j, weights[slice][i], tokens);
    }
  }
#endif
}

// `own_slot` is that of token `threadIdx.x`.
template <int Tokens>
QC_DEVICE void finish(const AwqProduct& p, const Work& work, const float (&sums)[2][Tokens / 2], int own_slot) {
  Shared<Tokens>& shared = shared_as<Shared<Tokens>>();
  int* slots = reinterpret_cast<int*>(shared.sums + Tokens);
  const int g = lane_id() / 4, t = lane_id() % 4, column = threadIdx.x / 32 * 32 + g / 2 * 8 + g % 2;
  __syncthreads();
  if (threadIdx.x < Tokens) slots[threadIdx.x] = own_slot;
#pragma unroll
  for (int i = 0; i < Tokens; ++i) {
    const int j = i / 2;
    shared.sums[j / 4 * 8 + 2 * t + j % 2][column + i % 2 * 4 + j / 2 % 2 * 2] = sums[i % 2][j];
  }
  __syncthreads();
  const int width = p.gated ? kAwqWidth / 2 : kAwqWidth, n = p.gated ? p.layer.n / 2 : p.layer.n;
  const int own = threadIdx.x & (width - 1);
  if (work.strip * width + own >= n) return;
  const int64_t origin = int64_t{work.split} * p.routing.slots * n + work.strip * width + own;
  if (p.gated) {
#pragma unroll 4
    for (int token = threadIdx.x / width; token < work.tile.count; token += 2) {
      const float gate = shared.sums[token][own], up = shared.sums[token][own + kAwqWidth / 2];
      p.out.store_one(origin + int64_t{slots[token]} * n, __fdividef(gate, 1 + __expf(-gate)) * up);
    }
  } else {
#pragma unroll 4
    for (int token = 0; token < work.tile.count; ++token) {
      p.out.store_one(origin + int64_t{slots[token]} * n, shared.sums[token][own]);
    }
  }
}

template <class T, int Tokens, bool Regular>
__global__ void __launch_bounds__(kThreads, 2) awq_tiles(const __grid_constant__ AwqProduct p, int strips) {
  const Work work = work_of(p, strips, Tokens);
  if (work.tile.count == 0) return;
  Shared<Tokens>& shared = shared_as<Shared<Tokens>>();
  const int steps = work.end_step - work.first_step, warp = warp_id(), word = 4 * warp + lane_id() / 8;
  const int own_slot = threadIdx.x < work.tile.count ? slot_at(p.routing, work.tile.start + threadIdx.x) : 0;
  Fetcher<Tokens> fetcher(p, work);
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) {
    if (step < steps) fetcher.fetch(shared.stages[step]);
    commit_copies();
  }

  float sums[2][Tokens / 2] = {};
#ifdef QC_HOPPER
  pin(sums[0]), pin(sums[1]);
#endif
#pragma unroll 1
  for (int step = 0, current = 0, ahead = kAhead; step < steps; ++step) {
    wait_for_copies<kAhead - 1>();
#ifdef QC_HOPPER
    publish_shared();
#endif
    __syncthreads();
    if (step + kAhead < steps) fetcher.fetch(shared.stages[ahead]);
    commit_copies();
    const auto& stage = shared.stages[current];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Fragment codes =
          load_matrices<true>(chunk_address(shared_address(stage.weight), 32 * half + lane_id(), warp));
      const uint32_t zeros = stage.zeros[half][word];
      const uint4 scales = stage.scales[half][word];
      Fragment weights[2][2];
#pragma unroll
      for (int eight = 0; eight < 4; ++eight) {
        const int row = (work.first_step + step) * kAwqStep + 32 * half + 8 * eight + lane_id() % 4 * 2;
        const Group group = Regular ? group_of(zeros, scales, zeros, scales) : irregular_group(p, work, word, row);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          weights[eight / 2][j / 2].word[eight % 2 * 2 + j % 2] = decode_pair<T>(codes.word[eight], group, j);
        }
      }
      multiply_half<T>(sums, weights, stage.x, half);
    }
    current = current + 1 == kStages ? 0 : current + 1;
    ahead = ahead + 1 == kStages ? 0 : ahead + 1;
  }
#ifdef QC_HOPPER
  await_products<0>();
  pin(sums[0]), pin(sums[1]);
#endif
  finish<Tokens>(p, work, sums, own_slot);
}

template <class T, int Tokens, bool Regular>
void launch_tiles(const Context& context, const AwqProduct& p) {
  static_assert(sizeof(Shared<Tokens>) >= sizeof(Shared<Tokens>::sums) + Tokens * sizeof(int));
  const int64_t strips = ceil_div(p.layer.n, kAwqWidth);
  const Grid grid{strips * p.splits * p.routing.tile_count, kThreads, sizeof(Shared<Tokens>)};
  launch(context, awq_tiles<T, Tokens, Regular>, grid, p, strips);
}

}  // namespace

void multiply(const Context& context, const AwqProduct& p) {
  with_half(p.layer.dtype, [&]<class T>(T) {
    if (!p.layer.regular) return launch_tiles<T, 16, false>(context, p);
    if (p.routing.tile_size == 16) return launch_tiles<T, 16, true>(context, p);
    if (p.routing.tile_size == 32) return launch_tiles<T, 32, true>(context, p);
    launch_tiles<T, 64, true>(context, p);
  });
}

}  // namespace qc::tensor
