// bfloat16 holds an MX element times its scale exactly, so both operands are widened to it.
#include "cuda/codes.cuh"
#include "cuda/tensor/widen.cuh"

namespace qc::tensor {
namespace {

template <class Element>
struct MxSource : SourceShape {
  const uint8_t *packed, *scales;

  template <int N>
  QC_DEVICE Floats<N> decode(int64_t row, unsigned column, float factor) const {
    static_assert(N == 8);
    const int64_t index = row * k + column;
    const uint64_t codes = cuda::load_packed<Element::bits>(packed, index / 8);
    return cuda::decode<Element, 8>(codes) * factor * e8m0_to_float(scales[index / 32]);
  }
};

ScaledRows widen_mx(const Context& context, const Tensor& packed, const Tensor& scales, MxFormat format) {
  ScaledRows rows;
  with_mx(format, [&]<class Element>(Element) {
    const MxSource<Element> source{{scales.size(0), 32 * scales.size(1)}, packed.as<uint8_t>(), scales.as<uint8_t>()};
    rows = widen(context, source, DType::BF16, Range::Scaled);
  });
  return rows;
}

}  // namespace
}  // namespace qc::tensor

void qc::mx_matmul(const Context& context, Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, MxFormat a_format,
                   MxFormat b_format, Tensor out) {
  using namespace tensor;
  const ScaledRows left = widen_mx(context, a, a_scale, a_format), right = widen_mx(context, b, b_scale, b_format);
  gemm(context, gemm_params(DType::BF16, left, right, out));
}
