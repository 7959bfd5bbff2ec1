#include "common/gguf.h"
#include "cuda/tensor/weight_only.cuh"

namespace qc::tensor {
namespace {

template <class Type>
struct GgufSource : SourceShape {
  const uint8_t* blocks;
  int64_t row_bytes;

  template <int N>
  QC_DEVICE Floats<N> decode(int64_t row, unsigned column, float factor) const {
    Floats<N> values;
    const uint8_t* block = blocks + row * row_bytes + column / Type::kWeights * Type::kBytes;
    gguf::decode<Type, N>(block, column % Type::kWeights, values.at);
    return values * factor;
  }
};

}  // namespace
}  // namespace qc::tensor

void qc::gguf_matmul(const Context& context, Tensor x, Tensor blocks, std::string_view qtype, Tensor out) {
  const bool known = gguf::visit(qtype, [&]<class Type>(Type) {
    const tensor::GgufSource<Type> weights{{blocks.size(0), x.size(1)}, blocks.as<uint8_t>(), blocks.size(1)};
    tensor::weight_only_gemm(context, x, weights, {}, out);
  });
  if (!known) fail("no GGUF type is named " + std::string(qtype));
}
