// GGUF decoding and GEMMs, instantiated from the block descriptions.
#include "common/gguf.h"

#include "cpu/codes.h"
#include "cpu/gemm.h"
#include "cpu/gguf_int8.h"

namespace qc {
namespace {

template <class Type>
void decode_blocks(const uint8_t* __restrict block, int64_t count, float* __restrict out) {
  constexpr int kGroup = std::min(Type::kGroup, kChunk);
  for (; count > 0; --count, block += Type::kBytes) {
    for (int line = 0; line < Type::kBytes; line += 64) prefetch(block, 2048 + line);
    for (unsigned group = 0; group < Type::kWeights; group += kGroup) {
      const gguf::Affine affine = Type::affine(block, group);
      QC_UNROLL
      for (unsigned at = 0; at < kGroup; at += 16) {
        Floats codes[16 / kLanes];
        prefetch(out, 2048);
        decode_integers(bit_cast<Vector<uint8_t, 16>>(Type::template codes<16>(block, group + at)), codes);
        QC_UNROLL
        for (const Floats code : codes) {
          store(out, Type::kHasOffset ? affine.scale * code + affine.offset : affine.scale * code);
          out += kLanes;
        }
      }
    }
  }
}

class BlockMatrix {
 public:
  BlockMatrix(Tensor blocks, std::string_view qtype) : blocks_(blocks) {
    const auto describe = [&]<class Type>(Type) {
      decode_ = decode_blocks<Type>, weights_ = Type::kWeights, bytes_ = Type::kBytes;
    };
    if (!gguf::visit(qtype, describe)) fail("there is no GGUF type " + std::string(qtype));
  }

  // The columns may run on into later rows.
  void operator()(int64_t row, int64_t first, int64_t count, float* out) const {
    const int shift = __builtin_ctz(weights_);
    decode_(blocks_.as<uint8_t>() + row * blocks_.size(1) + (first >> shift) * bytes_, count >> shift, out);
  }

 private:
  Tensor blocks_;
  void (*decode_)(const uint8_t*, int64_t, float*) = nullptr;
  int weights_ = 0, bytes_ = 0;
};

}  // namespace

void gguf_dequant(const Context& context, Tensor blocks, std::string_view qtype, Tensor out) {
  const BlockMatrix matrix(blocks, qtype);
  parallel_for(context, out.numel(), grain_for(1), [&](int64_t begin, int64_t end) {
    if (out.dtype == DType::F32) return matrix(0, begin, end - begin, out.as<float>() + begin);
    alignas(64) float decoded[kKc];
    for (int64_t first = begin; first < end; first += kKc) {
      const int64_t count = std::min<int64_t>(kKc, end - first);
      matrix(0, first, count, decoded);
      write_floats(decoded, count, out, first);
    }
  });
}

void gguf_matmul(const Context& context, Tensor x, Tensor blocks, std::string_view qtype, Tensor out) {
  gemm(context, x.size(1), FloatMatrix{x}, BlockMatrix(blocks, qtype), {}, out);
}

void gguf_matvec(const Context& context, Tensor x, Tensor blocks, std::string_view qtype, Tensor out) {
  if (!gguf_matvec_int8(context, x, blocks, qtype, out)) gguf_matmul(context, x, blocks, qtype, out);
}

}  // namespace qc
