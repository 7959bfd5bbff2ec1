#include "common/gguf.h"
#include "cuda/tensor/weight_only.cuh"

namespace qc::tensor {

// For up to kSmallM tokens of 16 bits, K a multiple of 64, and rows of blocks that are multiples of 16 bytes.
void gguf_gemm_sm90(const Context&, const Tensor& x, const Tensor& blocks, std::string_view qtype, Output out);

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
  const bool suits_tma = x.dtype != DType::F32 && x.size(1) % 64 == 0 && blocks.size(1) % 16 == 0;
  if (x.size(0) <= tensor::kSmallM && suits_tma && tensor::isa_of(context) == tensor::Isa::Hopper) {
    return tensor::gguf_gemm_sm90(context, x, blocks, qtype, out);
  }
  const bool known = gguf::visit(qtype, [&]<class Type>(Type) {
    const tensor::GgufSource<Type> weights{{blocks.size(0), x.size(1)}, blocks.as<uint8_t>(), blocks.size(1)};
    tensor::weight_only_gemm(context, x, weights, {}, out);
  });
  if (!known) fail("no GGUF type is named " + std::string(qtype));
}
