// gguf_matvec, with activations quantized to int8 in blocks of 32.
//
// K is split among the warps: each takes a segment of 1024 columns, and each of its lanes keeps 32 activations in
// registers. The warp streams that segment of its CTA's rows through a two-stage cp.async pipeline in shared memory:
// GGUF blocks are seldom aligned, and this way global memory is read 16 bytes at a time all the same.
#include <algorithm>

#include "cuda/gguf_staging.cuh"
#include "cuda/vectors.cuh"

namespace qc {
namespace cuda {
namespace {

constexpr int kSegment = 32 * kWarpSize;
constexpr int kMaxWarps = 8, kMaxThreads = kMaxWarps * kWarpSize, kMaxRows = 64;  // of a CTA
constexpr int kStageRows = 4, kStages = 2;
constexpr int kWarpsPerSm = 16;

template <class Type>
struct StageBuffers {
  static constexpr int kSegmentBytes = bytes_of<Type>(kSegment), kRowBytes = 16 * chunks_of<Type>(kSegment);
  static constexpr int kBytes = kStages * kStageRows * kRowBytes;
};

// A lane's 32 activations as they are stored. Nothing waits for their loads until they are widened.
struct StoredActivations {
  uint4 bits[8];
  DType dtype;

  __device__ __forceinline__ StoredActivations(FloatArray x, int64_t first) : dtype(x.dtype) {
    const int count = dtype == DType::F32 ? 8 : 4;
    for (int i = 0; i < 8; ++i) {
      if (i < count) bits[i] = __ldg(static_cast<const uint4*>(x.data) + first / 32 * count + i);
    }
  }

  __device__ __forceinline__ void widen(Floats<8> (&vecs)[4]) const {
    if (dtype == DType::F32) {
      for (int i = 0; i < 4; ++i) {
        vecs[i] = Vec8<float>{bit_cast<float4>(bits[2 * i]), bit_cast<float4>(bits[2 * i + 1])}.floats();
      }
    } else if (dtype == DType::F16) {
      for (int i = 0; i < 4; ++i) vecs[i] = Vec8<f16>{bits[i]}.floats();
    } else {
      for (int i = 0; i < 4; ++i) vecs[i] = Vec8<bf16>{bits[i]}.floats();
    }
  }
};

struct Activations {
  int word[8];
  float scale;
  int sum[2];  // of each half's codes

  __device__ __forceinline__ explicit Activations(const StoredActivations& stored) {
    Floats<8> vecs[4];
    stored.widen(vecs);
    float amax = 0;
    for (const Floats<8>& vec : vecs) {
      for (const float value : vec.at) amax = max_or_nan(amax, fabsf(value));
    }
    scale = max_or_nan(amax / 127, FLT_MIN);
    const float reciprocal = __frcp_rn(scale);
    for (int i = 0; i < 8; ++i) {
      // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low byte.
      const auto code = [&](int j) {
        return __float_as_uint(fmaf(vecs[i / 2].at[i % 2 * 4 + j], reciprocal, 0x1.8p23f));
      };
      word[i] = __byte_perm(__byte_perm(code(0), code(1), 0x40), __byte_perm(code(2), code(3), 0x40), 0x5410);
    }
    for (int half = 0; half < 2; ++half) {
      sum[half] = dot(half, {{gguf::kOnes, gguf::kOnes, gguf::kOnes, gguf::kOnes}}, 0);
    }
  }

  __device__ __forceinline__ int dot(int half, const gguf::Codes<16>& codes, int total) const {
    for (int i = 0; i < 4; ++i) total = __dp4a(int(codes.word[i]), word[4 * half + i], total);
    return total;
  }

  // `total` plus the product of one half with the codes of its 16 weights, out of the 32 from `at` of a block.
  template <class Type>
  __device__ __forceinline__ int add_half(int half, const uint8_t* block, unsigned at, int total) const {
    if constexpr (requires { Type::kZero; }) {
      return dot(half, Type::template stored<16>(block, at + 16 * half), total - Type::kZero * sum[half]);
    } else {
      return dot(half, staged_codes<Type>(block, at + 16 * half), total);
    }
  }

  // The product with the 32 weights from `at` of a block.
  template <class Type>
  __device__ __forceinline__ float times(const uint8_t* block, unsigned at) const {
    const auto scaled = [](gguf::Affine affine, int products, float codes) {
      return Type::kHasOffset ? affine.scale * float(products) + affine.offset * codes : affine.scale * float(products);
    };
    const int front = add_half<Type>(0, block, at, 0);
    if constexpr (requires { typename Type::Table; }) {
      return scale * scaled(Type::affine(block, at), Type::Table::dot(Type::template indices<16>(block, at), word), 0);
    } else if constexpr (Type::kGroup >= 32) {
      return scale * scaled(Type::affine(block, at), add_half<Type>(1, block, at, front), sum[0] + sum[1]);
    } else {
      return scale * (scaled(Type::affine(block, at), front, sum[0]) +
                      scaled(Type::affine(block, at + 16), add_half<Type>(1, block, at, 0), sum[1]));
    }
  }
};

// Sums four values over the warp. Lanes 8i to 8i + 7 get the sum of value i.
__device__ __forceinline__ float warp_reduce_sum(const float (&v)[kStageRows], int lane) {
  const auto fold = [lane](float low, float high, int bit) {
    return (lane & bit ? high : low) + __shfl_xor_sync(kFullMask, lane & bit ? low : high, bit);
  };
  float total = fold(fold(v[0], v[2], 16), fold(v[1], v[3], 16), 8);
  for (int step = 4; step > 0; step /= 2) total += __shfl_xor_sync(kFullMask, total, step);
  return total;
}

// CTA b takes the rows b, b + gridDim.x and so on. Those are a multiple of 16 bytes apart, so they all start equally
// far from a boundary, and the loop has next to no address arithmetic.
template <class Type>
__global__ void __launch_bounds__(kMaxThreads, 2)
    matvec_kernel(const FloatArray x, const uint8_t* blocks, int64_t n, int64_t k, const FloatArray out) {
  constexpr int kRowBytes = StageBuffers<Type>::kRowBytes, kStageBytes = kStageRows * kRowBytes;
  extern __shared__ uint4 rings[];
  __shared__ float partial[kMaxWarps][kMaxRows];
  const int lane = threadIdx.x % kWarpSize, warps = blockDim.x / kWarpSize;
  const int warp = __shfl_sync(kFullMask, threadIdx.x / kWarpSize, 0);  // tells the compiler that it is uniform
  uint8_t* const ring = reinterpret_cast<uint8_t*>(rings) + warp * StageBuffers<Type>::kBytes;
  const int64_t row_bytes = k / Type::kWeights * Type::kBytes, step = row_bytes * gridDim.x;
  const int rows = int((n - blockIdx.x + gridDim.x - 1) / gridDim.x);
  stage_grid<Type>(blockDim.x);

#pragma unroll 1
  for (int64_t segment = warp; segment * kSegment < k; segment += warps) {
    const int columns = int(min(k - segment * kSegment, int64_t{kSegment}));
    const int64_t origin = blockIdx.x * row_bytes + segment * StageBuffers<Type>::kSegmentBytes;
    const int lead = Type::kAlign == 16 ? 0 : int(origin & 15);
    const int left = lead + columns / Type::kWeights * Type::kBytes - 16 * lane;
    const uint8_t* source = blocks + origin - lead + 16 * lane;
    const uint32_t target = shared_address(ring) + 16 * lane;
    // A copy may run on into the next row, unless there is none.
    const int whole_rows = rows - (blockIdx.x + int64_t{rows - 1} * gridDim.x == n - 1);
    const auto fetch = [&](int from, int stage) {
      if (from + kStageRows <= whole_rows) {
#pragma unroll
        for (int i = 0; i < kStageRows; ++i, source += step) {
#pragma unroll
          for (int at = 0; at < kRowBytes; at += 16 * kWarpSize) {
            if (at < left) cp_async_16(target + stage + i * kRowBytes + at, source + at);
          }
        }
      } else {
#pragma unroll 1
        for (int i = 0; i < min(rows - from, kStageRows); ++i, source += step) {
#pragma unroll 1
          for (int at = 0; at < left; at += 16 * kWarpSize) {
            const int offset = stage + i * kRowBytes + at;
            if (from + i < whole_rows || at + 16 <= left) {
              cp_async_16(target + offset, source + at);
            } else {
#pragma unroll 1
              for (int byte = 0; at + byte < left; ++byte) ring[16 * lane + offset + byte] = source[at + byte];
            }
          }
        }
      }
      cp_async_commit();
    };

    // Lanes past the end of the row repeat the first, and their products are dropped.
    const bool inside = 32 * lane < columns;
    const unsigned column = inside ? 32 * lane : 0;
    const StoredActivations stored(x, segment * kSegment + column);  // first, or they would queue behind the weights
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) fetch(i * kStageRows, i * kStageBytes);
    const Activations activations(stored);
    const unsigned place = lead + column / Type::kWeights * Type::kBytes;
    if (kHasGrid<Type> && segment == warp) {
      cp_async_wait<kStages>();
      __syncthreads();
    }

    for (int from = 0, stage = 0; from < rows; from += kStageRows) {
      cp_async_wait<kStages - 1>();
      __syncwarp();
      // Past the last row this reads stale bytes, whose sums are never used.
      float products[kStageRows];
#pragma unroll
      for (int i = 0; i < kStageRows; ++i) {
        const float product = activations.times<Type>(ring + stage + place + i * kRowBytes, column % Type::kWeights);
        products[i] = inside ? product : 0;
      }
      __syncwarp();
      fetch(from + kStages * kStageRows, stage);
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
      const float total = warp_reduce_sum(products, lane);
      float& sum = partial[warp][from + lane / 8];
      if (lane % 8 == 0) sum = segment == warp ? total : sum + total;
    }
  }

  __syncthreads();
#pragma unroll 1
  for (int row = threadIdx.x; row < rows; row += blockDim.x) {
    float total = 0;
#pragma unroll 1
    for (int i = 0; i < warps; ++i) total += partial[i][row];
    out.store<1>(blockIdx.x + int64_t{row} * gridDim.x, {total});
  }
}

template <class Type>
void matvec(const Context& context, Tensor x, Tensor blocks, Tensor out) {
  const int64_t n = blocks.size(0), k = x.size(1), segments = ceil_div(k, kSegment);
  const int warps = int(ceil_div(segments, ceil_div(segments, kMaxWarps)));
  const int resident = attribute(context, cudaDevAttrMultiProcessorCount) * (kWarpsPerSm / warps);
  const int64_t wanted =
      std::max(std::min<int64_t>(resident, ceil_div(n, kStageRows)) / 16, ceil_div(n, 16 * kMaxRows));
  const LaunchConfig grid{std::min(16 * wanted, n), warps * kWarpSize, warps * StageBuffers<Type>::kBytes};
  launch(context, matvec_kernel<Type>, grid, FloatArray(x), blocks.as<uint8_t>(), n, k, FloatArray(out));
}

}  // namespace
}  // namespace cuda

void gguf_matvec(const Context& context, Tensor x, Tensor blocks, std::string_view qtype, Tensor out) {
  const bool known = gguf::visit(qtype, [&](auto type) { cuda::matvec<decltype(type)>(context, x, blocks, out); });
  if (!known) fail("unknown GGUF type");
}

}  // namespace qc
