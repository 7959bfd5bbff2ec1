// gguf_dequant. A thread decodes eight weights, so that a warp's stores are contiguous.
#include "common/gguf.h"
#include "cuda/elementwise.cuh"
#include "cuda/vectors.cuh"

namespace qc {
namespace cuda {
namespace {

template <class Type>
struct GgufDequant {
  static constexpr unsigned kVecs = Type::kWeights / 8;
  static_assert(kElementwiseThreads % kVecs == 0, "a thread keeps its place within the block");

  const uint8_t* blocks;
  FloatArray out;

  __device__ Floats<8> load(int64_t index) const {
    Floats<8> weights;
    gguf::decode<Type, 8>(blocks + uint64_t(index) / kVecs * Type::kBytes, threadIdx.x % kVecs * 8, weights.at);
    return weights;
  }
  __device__ void store(int64_t index, const Floats<8>& weights) const { out.store(index, weights); }
};

}  // namespace
}  // namespace cuda

void gguf_dequant(const Context& context, Tensor blocks, std::string_view qtype, Tensor out) {
  const bool known = gguf::visit(qtype, [&](auto type) {
    cuda::elementwise(context, out.numel() / 8, cuda::GgufDequant<decltype(type)>{blocks.as<uint8_t>(), out});
  });
  if (!known) fail("unknown GGUF type");
}

}  // namespace qc
