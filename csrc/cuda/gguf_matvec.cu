// gguf_matvec, with activations quantized to int8 in blocks of 32.
//
// A warp takes a segment of 1024 columns, and each of its lanes keeps 32 activations in registers. The warp streams
// that segment of its block's rows through a ring in shared memory: GGUF blocks are seldom aligned, and this way global
// memory is read 16 bytes at a time all the same.
#include <algorithm>

#include "common/gguf.h"
#include "cuda/async_copy.cuh"
#include "cuda/vectors.cuh"

namespace qc {
namespace cuda {
namespace {

constexpr int kSegment = 32 * kWarp;
constexpr int kMostWarps = 8, kMostRows = 64;  // of a block
constexpr int kStageRows = 4, kStages = 2;
constexpr int kWarpsPerMultiprocessor = 16;

template <class Type>
struct Ring {
  static constexpr int kSegmentBytes = kSegment / Type::kWeights * Type::kBytes;
  // A row's segment is copied from the 16-byte boundary before it.
  static constexpr int kRowBytes = (kSegmentBytes + 16 - Type::kAlign + 15) / 16 * 16;
  static constexpr int kBytes = kStages * kStageRows * kRowBytes;
};

struct Activations {
  int word[8];
  float scale;
  float sum[2];  // of each half's codes

  __device__ __forceinline__ Activations(FloatArray x, int64_t first) {
    Floats<8> runs[4];
    x.load_runs(first / 8, runs);
    float amax = 0;
    for (const Floats<8>& run : runs) {
      for (const float value : run.at) amax = max_or_nan(amax, fabsf(value));
    }
    scale = max_or_nan(amax / 127, FLT_MIN);
    const float reciprocal = __frcp_rn(scale);
    for (int i = 0; i < 8; ++i) {
      // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low byte.
      const auto code = [&](int j) { return __float_as_uint(fmaf(runs[i / 2].at[i % 2 * 4 + j], reciprocal, 0x1.8p23f)); };
      word[i] = __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40), 0x5410);
    }
    for (int half = 0; half < 2; ++half) sum[half] = float(dot(half, {{gguf::kOnes, gguf::kOnes, gguf::kOnes, gguf::kOnes}}, 0));
  }

  __device__ __forceinline__ int dot(int half, const gguf::Codes<16>& codes, int total) const {
    for (int i = 0; i < 4; ++i) total = __dp4a(int(codes.word[i]), word[4 * half + i], total);
    return total;
  }

  // The product with the 32 weights from `at` of a block.
  template <class Type>
  __device__ __forceinline__ float times(const uint8_t* block, unsigned at) const {
    const gguf::Codes<16> front = Type::template codes<16>(block, at), back = Type::template codes<16>(block, at + 16);
    const auto scaled = [](gguf::Affine affine, int products, float codes) {
      return Type::kHasOffset ? affine.scale * float(products) + affine.offset * codes : affine.scale * float(products);
    };
    if constexpr (Type::kGroup >= 32) {
      return scale * scaled(Type::affine(block, at), dot(1, back, dot(0, front, 0)), sum[0] + sum[1]);
    } else {
      return scale * (scaled(Type::affine(block, at), dot(0, front, 0), sum[0]) +
                      scaled(Type::affine(block, at + 16), dot(1, back, 0), sum[1]));
    }
  }
};

// Sums four values over the warp. Lanes 8i to 8i + 7 get the sum of value i.
__device__ __forceinline__ float sum_over_warp(const float (&v)[kStageRows], int lane) {
  const auto fold = [lane](float low, float high, int bit) {
    return (lane & bit ? high : low) + __shfl_xor_sync(kAllLanes, lane & bit ? low : high, bit);
  };
  float total = fold(fold(v[0], v[2], 16), fold(v[1], v[3], 16), 8);
  for (int step = 4; step > 0; step /= 2) total += __shfl_xor_sync(kAllLanes, total, step);
  return total;
}

template <class Type>
__global__ void __launch_bounds__(kMostWarps * kWarp, 2)
    matvec_kernel(const FloatArray x, const uint8_t* blocks, int64_t n, int64_t k, int block_rows, const FloatArray out) {
  extern __shared__ uint4 rings[];
  __shared__ float partial[kMostWarps][kMostRows];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  uint8_t* const ring = reinterpret_cast<uint8_t*>(rings) + warp * Ring<Type>::kBytes;
  const auto slot = [&](int row) { return ring + unsigned(row) % (kStages * kStageRows) * Ring<Type>::kRowBytes; };
  const int64_t row_bytes = k / Type::kWeights * Type::kBytes, first_row = int64_t{blockIdx.x} * block_rows;
  const int rows = int(min(n - first_row, int64_t{block_rows}));

  for (int64_t segment = warp; segment * kSegment < k; segment += warps) {
    const int columns = int(min(k - segment * kSegment, int64_t{kSegment}));
    const int bytes = columns / Type::kWeights * Type::kBytes;
    const int64_t origin = first_row * row_bytes + segment * Ring<Type>::kSegmentBytes;
    const auto lead = [&](int row) { return Type::kAlign == 16 ? 0 : int((unsigned(origin) + row * unsigned(row_bytes)) % 16); };
    const auto fetch = [&](int from) {
#pragma unroll
      for (int row = from; row < from + kStageRows; ++row) {
        const uint8_t* source = blocks + origin + row * row_bytes - lead(row) + 16 * lane;
        const int left = row < rows ? lead(row) + bytes - 16 * lane : 0;
#pragma unroll
        for (int at = 0; at < Ring<Type>::kRowBytes; at += 16 * kWarp) {
          if (at < left) copy_async(slot(row) + 16 * lane + at, source + at, min(left - at, 16));
        }
      }
      commit_copies();
    };

    for (int stage = 0; stage < kStages; ++stage) fetch(stage * kStageRows);
    // Lanes past the end of the row repeat the first, and their products are dropped.
    const bool inside = 32 * lane < columns;
    const unsigned column = inside ? 32 * lane : 0;
    const Activations activations(x, segment * kSegment + column);

    for (int from = 0; from < rows; from += kStageRows) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      float products[kStageRows];
#pragma unroll
      for (int i = 0; i < kStageRows; ++i) {
        const int row = min(from + i, rows - 1);
        const uint8_t* block = slot(row) + lead(row) + column / Type::kWeights * Type::kBytes;
        const float product = activations.times<Type>(block, column % Type::kWeights);
        products[i] = inside ? product : 0;
      }
      __syncwarp();
      fetch(from + kStages * kStageRows);
      const float total = sum_over_warp(products, lane);
      float& sum = partial[warp][from + lane / 8];
      if (lane % 8 == 0) sum = segment == warp ? total : sum + total;
    }
  }

  __syncthreads();
  for (int row = threadIdx.x; row < rows; row += blockDim.x) {
    float total = 0;
    for (int i = 0; i < warps; ++i) total += partial[i][row];
    out.store<1>(first_row + row, {total});
  }
}

template <class Type>
void matvec(const Context& context, Tensor x, Tensor blocks, Tensor out) {
  const int64_t n = blocks.size(0), k = x.size(1), segments = ceil_div(k, kSegment);
  const int warps = int(ceil_div(segments, ceil_div(segments, kMostWarps)));
  const int resident = attribute(context, cudaDevAttrMultiProcessorCount) * (kWarpsPerMultiprocessor / warps);
  const int64_t waves = ceil_div(n, int64_t{resident} * kMostRows);
  const int rows = int(ceil_div(n, waves * resident * kStageRows)) * kStageRows;
  const Grid grid{ceil_div(n, rows), warps * kWarp, warps * Ring<Type>::kBytes};
  launch(context, matvec_kernel<Type>, grid, FloatArray(x), blocks.as<uint8_t>(), n, k, rows, FloatArray(out));
}

}  // namespace
}  // namespace cuda

void gguf_matvec(const Context& context, Tensor x, Tensor blocks, std::string_view qtype, Tensor out) {
  const bool known = gguf::visit(qtype, [&](auto type) { cuda::matvec<decltype(type)>(context, x, blocks, out); });
  if (!known) fail("unknown GGUF type");
}

}  // namespace qc
