// How a matrix is cut into the tiles that share a scale.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"

namespace qc::cuda {

struct Tiling {
  int64_t rows, columns;  // of the matrix
  int64_t height, width;  // of a tile; those at the edges may be smaller
  int64_t across;         // tiles side by side

  // Where rows can be joined without changing the tiles, they are, which leaves fewer ragged ends.
  static Tiling of(int64_t m, int64_t k, Granularity granularity, int64_t group_size) {
    if (granularity == Granularity::Tensor) return {1, m * k, 1, m * k, 1};
    const int64_t height = granularity == Granularity::Block ? std::min(group_size, m) : 1;
    const int64_t width = granularity == Granularity::Token ? k : std::min(group_size, k);
    if (height == 1 && k % width == 0) return {1, m * k, 1, width, m * k / width};
    return {m, k, height, width, ceil_div(k, width)};
  }

  int64_t tiles() const { return ceil_div(rows, height) * across; }
  // Whether vectors of eight elements from the start of the matrix each lie in one tile.
  bool vectorizable() const { return columns % 8 == 0 && width % 8 == 0; }

  __device__ __forceinline__ int64_t tile_of(int64_t element) const {
    if (rows == 1) return across == 1 ? 0 : element / width;
    const int64_t row = element / columns;
    return row / height * across + (element - row * columns) / width;
  }

  struct Tile {
    int64_t start, height, width;  // `start` is the index of its first element
  };

  __device__ __forceinline__ Tile tile(int64_t index) const {
    const int64_t down = rows == 1 ? 0 : index / across, row = down * height, column = (index - down * across) * width;
    return {row * columns + column, min(height, rows - row), min(width, columns - column)};
  }
};

}  // namespace qc::cuda
