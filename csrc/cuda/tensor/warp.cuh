// Tiles in shared memory, and the warp-wide instructions that fill and multiply them, from sm80 on.
//
// A tile is a run of 128-byte lines, one for each row of an operand, that starts on a multiple of 1024. The 16-byte
// chunks of a line are swizzled as Hopper's copy engine does it, so one layout serves every architecture.
//
// In a product, lane 4g + t holds rows g and g + 8 of the result: of each eight columns it has four sums, which are
// columns 2t and 2t + 1 of the first row and then of the second.
#pragma once

#include <type_traits>

#include "cuda/async_copy.cuh"
#include "cuda/tensor/host.h"

#define QC_DEVICE __device__ __forceinline__

namespace qc::tensor {

using cuda::commit_copies, cuda::shared_address, cuda::wait_for_copies;

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define QC_HOPPER
constexpr Isa kIsa = Isa::Hopper;
#elif __CUDA_ARCH__ >= 890
constexpr Isa kIsa = Isa::Ada;
#else
constexpr Isa kIsa = Isa::Ampere;
#endif

constexpr int kLineBytes = 128;

// What the tensor cores add products of T in.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;

QC_DEVICE int lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that all lanes agree.
QC_DEVICE int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

template <class T>
QC_DEVICE T& shared_as() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

QC_DEVICE uint32_t chunk_address(uint32_t tile, int line, int chunk) {
  return tile + line * kLineBytes + (chunk ^ (line & 7)) * 16;
}

// Starts to copy `bytes` bytes of a chunk, and to fill the rest with zeros. `from` is not read if `bytes` is 0.
QC_DEVICE void copy_chunk_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Starts to copy a word, or to write zero without reading it.
QC_DEVICE void copy_word_async(uint32_t to, const uint32_t* from, bool read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(read ? 4 : 0) : "memory");
}

// Threads threads start to fill a tile of Lines lines from byte `offset` of the rows from `first` on. What lies
// outside `rows` becomes zero.
template <int Lines, int Threads>
QC_DEVICE void copy_tile(uint32_t tile, const Rows& rows, int64_t first, int64_t offset) {
  const int thread = threadIdx.x % Threads, chunk = thread % 8;
  offset += 16 * chunk;
  const int bytes = max(min(rows.bytes - offset, int64_t{16}), int64_t{0});
#pragma unroll 4
  for (int i = 0; i < Lines * 8 / Threads; ++i) {
    const int line = thread / 8 + i * (Threads / 8);
    const bool inside = bytes && first + line < rows.count;
    const uint8_t* from = rows.data + (inside ? (first + line) * rows.pitch + offset : 0);
    copy_chunk_async(chunk_address(tile, line, chunk), from, inside ? bytes : 0);
  }
}

struct Fragment {
  uint32_t word[4];
};

// Four 8x8 matrices of 16-bit elements. Each lane names one row.
template <bool Transposed = false>
QC_DEVICE Fragment load_matrices(uint32_t row) {
  Fragment f;
#define QC_LOAD(layout)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])      \
               : "r"(row)                                                                \
               : "memory")
  if constexpr (Transposed) QC_LOAD(".trans");
  if constexpr (!Transposed) QC_LOAD("");
#undef QC_LOAD
  return f;
}

// The left operand of a product: the `slice`th 32 bytes of 16 lines.
QC_DEVICE Fragment load_left(uint32_t tile, int line, int slice) {
  return load_matrices(chunk_address(tile, line + lane_id() % 16, 2 * slice + lane_id() / 16));
}

// The right operand, whose 16 lines are the result's columns.
QC_DEVICE Fragment load_right(uint32_t tile, int line, int slice) {
  const int lane = lane_id();
  return load_matrices(chunk_address(tile, line + lane % 8 + lane / 16 * 8, 2 * slice + lane / 8 % 2));
}

// The right operand, whose 16 lines are summed over, for the `slice`th 16 columns of the result.
QC_DEVICE Fragment load_right_transposed(uint32_t tile, int line, int slice) {
  return load_matrices<true>(chunk_address(tile, line + lane_id() % 16, 2 * slice + lane_id() / 16));
}

// Adds a product over 32 bytes to the four sums of a 16x8 result. A float is read as TF32.
template <class T>
QC_DEVICE void multiply_8(Sum<T>* sums, const Fragment& a, uint32_t b0, uint32_t b1) {
#define QC_MMA(shape, types, kind)                                                                         \
  asm("mma.sync.aligned." shape ".row.col." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                                         \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, f16>) {
    QC_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else if constexpr (std::is_same_v<T, bf16>) {
    QC_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  } else if constexpr (std::is_same_v<T, float>) {
    QC_MMA("m16n8k8", "f32.tf32.tf32.f32", "+f");
  } else if constexpr (std::is_same_v<T, int8_t>) {
    QC_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  } else if constexpr (kIsa == Isa::Ampere) {
    __trap();  // the host widens FP8 for these GPUs
  } else if constexpr (std::is_same_v<T, E4M3FN>) {
    QC_MMA("m16n8k32", "f32.e4m3.e4m3.f32", "+f");
  } else {
    static_assert(std::is_same_v<T, E5M2>);
    QC_MMA("m16n8k32", "f32.e5m2.e5m2.f32", "+f");
  }
#undef QC_MMA
}

// The same for the eight sums of a 16x16 result.
template <class T>
QC_DEVICE void multiply_16(Sum<T>* sums, const Fragment& a, const Fragment& b) {
  multiply_8<T>(sums, a, b.word[0], b.word[1]);
  multiply_8<T>(sums + 4, a, b.word[2], b.word[3]);
}

}  // namespace qc::tensor
