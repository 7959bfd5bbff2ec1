// Which variants of the persistent GEMM there are.
#include "cuda/tensor/gemm_sm90.cuh"

namespace qc::tensor {
namespace {

using namespace persistent;

constexpr int kHalfWidths[] = {256, 128}, kOneWidth[] = {128};

template <class T, Sum Kind>
constexpr bool kHasAllWidths = std::is_same_v<T, E4M3FN> || (std::is_same_v<T, int8_t> && Kind == Sum::Plain);

template <class T, Sum Kind>
constexpr bool kHasTwoWidths = Kind == Sum::Plain;

}  // namespace

std::span<const int> tile_widths(const GemmParams& p) {
  std::span<const int> widths = kOneWidth;
  with_variant(p, [&]<class T, Sum Kind>() {
    if (kHasTwoWidths<T, Kind> && stores_by_tma(p)) widths = kHalfWidths;
    if (kHasAllWidths<T, Kind> && stores_by_tma(p)) widths = kWidths;
  });
  return widths;
}

void gemm_sm90(const Context& context, const GemmParams& p, const WideTiles& tiles) {
  with_variant(p, [&]<class T, Sum Kind>() {
    if (!stores_by_tma(p)) return launch_tiles<Config<T, Kind, 128, false>>(context, p, tiles);
    if constexpr (kHasAllWidths<T, Kind>) {
      launch_any_width<T, Kind>(context, p, tiles);
    } else {
      if constexpr (kHasTwoWidths<T, Kind>) {
        if (tiles.width == 256) return launch_tiles<Config<T, Kind, 256, true>>(context, p, tiles);
      }
      launch_tiles<Config<T, Kind, 128, true>>(context, p, tiles);
    }
  });
}

}  // namespace qc::tensor
