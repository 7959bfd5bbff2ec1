// Tiles in shared memory, and the instructions that fill and multiply them from sm80 on: cp.async, ldmatrix, mma.sync.
//
// A tile has a 128-byte row for each row of an operand, and starts on a multiple of 1024. The 16-byte chunks of a row
// lie in TMA's 128-byte swizzle, so one layout serves every architecture.
//
// In an accumulator fragment, lane 4g + t holds rows g and g + 8: of each eight columns it has four values, which are
// columns 2t and 2t + 1 of the first row and then of the second.
#pragma once

#include <type_traits>

#include "cuda/cp_async.cuh"
#include "cuda/tensor/host.h"

#define QC_DEVICE __device__ __forceinline__

namespace qc::tensor {

using cuda::cp_async_commit, cuda::shared_address, cuda::cp_async_wait;

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define QC_HOPPER
constexpr Isa kIsa = Isa::Hopper;
#elif __CUDA_ARCH__ >= 890
constexpr Isa kIsa = Isa::Ada;
#else
constexpr Isa kIsa = Isa::Ampere;
#endif

constexpr int kSwizzleBytes = 128;

// What the tensor cores accumulate products of T in.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, int8_t>, int32_t, float>;

QC_DEVICE int lane_id() { return threadIdx.x % 32; }

// The shuffle tells the compiler that all lanes agree.
QC_DEVICE int warp_id() { return __shfl_sync(kFullMask, threadIdx.x / 32, 0); }

// In a dependent launch, waits until the previous kernel has ended and its stores are visible.
QC_DEVICE void wait_for_previous_kernel() {
  if constexpr (kIsa == Isa::Hopper) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// A dependent launch may start once every CTA has called this or ended.
QC_DEVICE void allow_next_kernel() {
  if constexpr (kIsa == Isa::Hopper) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

template <class T>
QC_DEVICE T& shared_as() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

QC_DEVICE uint32_t swizzled_address(uint32_t tile, int smem_row, int chunk) {
  return tile + smem_row * kSwizzleBytes + (chunk ^ (smem_row & 7)) * 16;
}

// Starts to copy `bytes` bytes of a chunk, and to fill the rest with zeros. `from` is not read if `bytes` is 0.
QC_DEVICE void cp_async_16_zfill(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Starts to copy a word, or to write zero without reading it.
QC_DEVICE void cp_async_4_zfill(uint32_t to, const void* from, bool read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(read ? 4 : 0) : "memory");
}

// Threads threads start to fill a tile of SmemRows rows from byte `offset` of the rows from `first` on. What lies
// outside `rows` becomes zero.
template <int SmemRows, int Threads>
QC_DEVICE void cp_async_tile(uint32_t tile, const Rows& rows, int64_t first, int64_t offset) {
  const int thread = threadIdx.x % Threads, chunk = thread % 8;
  offset += 16 * chunk;
  const int bytes = max(min(rows.bytes - offset, int64_t{16}), int64_t{0});
#pragma unroll 4
  for (int i = 0; i < SmemRows * 8 / Threads; ++i) {
    const int smem_row = thread / 8 + i * (Threads / 8);
    const bool inside = bytes && first + smem_row < rows.count;
    const uint8_t* from = rows.data + (inside ? (first + smem_row) * rows.pitch + offset : 0);
    cp_async_16_zfill(swizzled_address(tile, smem_row, chunk), from, inside ? bytes : 0);
  }
}

struct Fragment {
  uint32_t word[4];
};

// Four 8x8 matrices of 16-bit elements. Each lane names one row.
template <bool Transposed = false>
QC_DEVICE Fragment ldmatrix(uint32_t row) {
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

// An MMA's A operand: the `k_block`th 32 bytes of 16 rows.
QC_DEVICE Fragment load_a_fragment(uint32_t tile, int smem_row, int k_block) {
  return ldmatrix(swizzled_address(tile, smem_row + lane_id() % 16, 2 * k_block + lane_id() / 16));
}

// The B operand, whose 16 rows are the result's columns.
QC_DEVICE Fragment load_b_fragment(uint32_t tile, int smem_row, int k_block) {
  const int lane = lane_id();
  return ldmatrix(swizzled_address(tile, smem_row + lane % 8 + lane / 16 * 8, 2 * k_block + lane / 8 % 2));
}

// The B operand, whose 16 rows lie along K, for the `n_block`th 16 columns of the result.
QC_DEVICE Fragment load_b_fragment_transposed(uint32_t tile, int smem_row, int n_block) {
  return ldmatrix<true>(swizzled_address(tile, smem_row + lane_id() % 16, 2 * n_block + lane_id() / 16));
}

// Adds an MMA over 32 bytes of K to the four accumulators of a 16x8 result. A float is read as TF32.
template <class T>
QC_DEVICE void mma_m16n8(Accumulator<T>* acc, const Fragment& a, uint32_t b0, uint32_t b1) {
#define QC_MMA(shape, types, kind)                                                                         \
  asm("mma.sync.aligned." shape ".row.col." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : kind(acc[0]), kind(acc[1]), kind(acc[2]), kind(acc[3])                                             \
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

// The same for the eight accumulators of a 16x16 result.
template <class T>
QC_DEVICE void mma_m16n16(Accumulator<T>* acc, const Fragment& a, const Fragment& b) {
  mma_m16n8<T>(acc, a, b.word[0], b.word[1]);
  mma_m16n8<T>(acc + 4, a, b.word[2], b.word[3]);
}

}  // namespace qc::tensor
