// Chooses a GEMM's kernel and tiles. On sm90 it takes those that a model of their time favours. Its unit is the SM's
// cycle, and its constants were fitted on an H200, to 13 shapes of layers at 1 to 4096 tokens.
#include "cuda/tensor/gemm.cuh"

#include <algorithm>
#include <bit>
#include <cmath>

namespace qc::tensor {
namespace {

constexpr int kMostSwappedTokens = 512;

class TimeModel {
 public:
  TimeModel(const Context& context, const GemmParams& p)
      : p_(p), sms_(sm_count(context)), k_tiles_(ceil_div(p.a.bytes, kSwizzleBytes)) {}

  double operator()(const WideTiles& tiles) const {
    const double waves = ceil_div(ceil_div(p_.a.count, 128) * ceil_div(p_.b.count, tiles.width), sms_);
    const double k_tile = 4 * tiles.width + (p_.blocks ? 210 : 130);
    return with_dram(waves * k_tiles_ * k_tile) + kStart + waves * 11 * tiles.width;
  }

  double operator()(const SwappedTiles& tiles) const {
    const int64_t clusters = ceil_div(p_.a.count, tiles.tokens) * ceil_div(p_.b.count, tiles.rows);
    const int64_t per_sm = ceil_div(clusters, resident_clusters(sms_, tiles.split_k));
    const double k_tile = std::max(2.1 * tiles.rows, 78 + (p_.blocks ? 3.3 : 3) * tiles.tokens);
    const double waves = ceil_div(per_sm, swapped_ctas_per_sm(tiles.tokens));
    const double reduction = (tiles.split_k > 1) * 2100 + 530 * tiles.split_k;
    return with_dram(per_sm * ceil_div(k_tiles_, tiles.split_k) * k_tile) + reduction +
           waves * (kStart + 20 * tiles.tokens / tiles.split_k);
  }

 private:
  static constexpr double kStart = 3700, kDramBytes = 2300;

  // Reading `b` overlaps the rest, but least well when they take equally long.
  double with_dram(double cycles) const { return std::hypot(cycles, double(p_.b.count) * p_.b.bytes / kDramBytes); }

  const GemmParams& p_;
  int sms_;
  int64_t k_tiles_;
};

// Pairs save L2 a third of its reads, which is worth a cluster's start only in large products.
WideTiles choose_wide(const GemmParams& p, const TimeModel& time) {
  const int64_t m_tiles = ceil_div(p.a.count, 128);
  const int width = std::ranges::min(tile_widths(p), {}, [&](int width) { return time(WideTiles{width}); });
  return {width, m_tiles >= 8 && m_tiles % 2 == 0};
}

// Fewer rows than 64 spread `b` evenly over the SMs.
SwappedTiles choose_swapped(const GemmParams& p, const TimeModel& time, int sms) {
  const int most = std::clamp<int>(std::bit_ceil(uint64_t(p.a.count)), 16, 64);
  SwappedTiles best{most, 64, 1};
  for (int tokens = most; tokens >= std::max(most / 2, 16); tokens /= 2) {
    for (const int split_k : {1, 2, 3, 4, 6, 8}) {
      for (const int per_sm : {1, 2, 4}) {
        const int64_t n_tiles = std::max<int64_t>(per_sm * sms / (split_k * ceil_div(p.a.count, tokens)), 1);
        const int rows = std::clamp<int64_t>(8 * ceil_div(p.b.count, 8 * n_tiles), 16, 64);
        const SwappedTiles tiles{tokens, rows, split_k};
        if (time(tiles) < time(best)) best = tiles;
      }
    }
  }
  return best;
}

}  // namespace

void gemm(const Context& context, const GemmParams& p) {
  if (isa_of(context) != Isa::Hopper) return gemm_sm80(context, p);
  const TimeModel time(context, p);
  const WideTiles wide = choose_wide(p, time);
  if (p.a.count <= kMostSwappedTokens) {
    const SwappedTiles swapped = choose_swapped(p, time, sm_count(context));
    if (time(swapped) < time(wide)) return gemm_swapped_sm90(context, p, swapped);
  }
  gemm_sm90(context, p, wide);
}

}  // namespace qc::tensor
