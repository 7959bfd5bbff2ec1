// awq_dequant. A thread decodes one word: eight columns of one row.
#include "cuda/elementwise.cuh"
#include "cuda/vectors.cuh"

namespace qc {
namespace cuda {
namespace {

template <class T>
struct AwqDequant {
  const uint32_t* weight;
  const T* scales;
  const uint32_t* zeros;
  int64_t words_per_row, group_size;
  T* out;

  struct Loaded {
    uint32_t codes, zeros;
    Vec8<T> scales;
  };
  __device__ Loaded load(int64_t index) const {
    const int64_t row = index / words_per_row, group = index - (row - row / group_size) * words_per_row;
    return {weight[index], zeros[group], Vec8<T>::load(scales, group)};
  }
  __device__ void store(int64_t index, const Loaded& in) const {
    Floats<8> x = in.scales.floats();
    for (int column = 0; column < 8; ++column) {
      const int shift = column % 2 * 16 + column / 2 * 4;
      x.at[column] *= float(int(in.codes >> shift & 15) - int(in.zeros >> shift & 15));
    }
    Vec8<T>::store(out, index, x);
  }
};

}  // namespace
}  // namespace cuda

void awq_dequant(const Context& context, Tensor weight, Tensor scales, Tensor zeros, Tensor out) {
  with_half(out.dtype, [&](auto tag) {
    using T = decltype(tag);
    cuda::elementwise(context, weight.numel(),
                      cuda::AwqDequant<T>{weight.as<uint32_t>(), scales.as<T>(), zeros.as<uint32_t>(), weight.size(1),
                                          weight.size(0) / scales.size(0), out.as<T>()});
  });
}

}  // namespace qc
