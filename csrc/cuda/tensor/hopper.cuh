// Hopper's asynchronous instructions: barriers in shared memory, the copy engine and products by whole warpgroups.
// They exist only in device code built for sm90a.
#pragma once

#include "cuda/tensor/warp.cuh"

namespace qc::tensor {

constexpr int kGroupThreads = 128;           // a warpgroup
constexpr int kBoxBytes = 128 * kLineBytes;  // what one copy brings

// The two barriers of a buffer that a producer fills and consumers read.
struct Handover {
  uint64_t full, empty;
};

#ifndef QC_HOPPER
#define QC_IN_PAIRS
#else

// Marks a kernel whose blocks form clusters of two.
#define QC_IN_PAIRS __cluster_dims__(2)

// Called by one thread, before the block or cluster synchronizes.
QC_DEVICE void initialize(Handover& handover, int consumers, int producers = 1) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&handover.full)), "r"(producers));
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&handover.empty)), "r"(consumers));
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

QC_DEVICE void await_phase(uint64_t& barrier, uint32_t phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(&barrier)),
      "r"(phase & 1)
      : "memory");
}

// `round` counts how often the buffer has been used before.
QC_DEVICE void await_full(Handover& handover, uint32_t round) { await_phase(handover.full, round); }
QC_DEVICE void await_empty(Handover& handover, uint32_t round) { await_phase(handover.empty, round + 1); }

// The buffer is full once the copy engine has delivered `bytes` to it.
QC_DEVICE void announce(Handover& handover, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&handover.full)),
               "r"(bytes)
               : "memory");
}

QC_DEVICE void arrive(uint64_t& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// For a buffer that threads write and read themselves, each of them says when it is done.
QC_DEVICE void arrive_full(Handover& handover) { arrive(handover.full); }
QC_DEVICE void arrive_empty(Handover& handover) { arrive(handover.empty); }

// Each consumer warp says once that it is done with the buffer.
QC_DEVICE void release(Handover& handover) {
  if (lane_id() == 0) arrive_empty(handover);
}

// The same, to both blocks of a cluster of two.
QC_DEVICE void release_to_pair(Handover& handover) {
  if (lane_id() < 2) {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&handover.empty)),
        "r"(lane_id())
        : "memory");
  }
}

QC_DEVICE void prefetch(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Starts to copy a box of `box_map`.
QC_DEVICE void copy_box(void* to, Handover& handover, const CUtensorMap& map, int offset, int part, int row) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5}], [%2];"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(shared_address(&handover.full)), "r"(offset), "r"(part), "r"(row)
      : "memory");
}

// The same, to the same place in both blocks of a cluster of two.
QC_DEVICE void copy_box_to_pair(void* to, Handover& handover, const CUtensorMap& map, int offset, int row) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3,%4,%5}], [%2], %6;"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(shared_address(&handover.full)), "r"(offset), "r"(0), "r"(row),
        "h"(uint16_t{3})
      : "memory");
}

// Starts to copy a box out of shared memory, as a group of its own.
QC_DEVICE void store_box(const CUtensorMap& map, int offset, int row, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2,%3,%4}], [%1]; cp.async.bulk.commit_group;"
      :
      : "l"(&map), "r"(from), "r"(offset), "r"(0), "r"(row)
      : "memory");
}

// Waits until none of this thread's stores still reads shared memory.
QC_DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The inverse of `load_matrices`.
QC_DEVICE void store_matrices(uint32_t row, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(f.word[0]),
               "r"(f.word[1]), "r"(f.word[2]), "r"(f.word[3])
               : "memory");
}

// Makes what this thread wrote to shared memory visible to warpgroup products and the copy engine.
QC_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

QC_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Named barriers for two warpgroups. 0 is that of __syncthreads.
QC_DEVICE void sync_groups(int name) { asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory"); }
QC_DEVICE void signal_groups(int name) { asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory"); }

// In a block of three warpgroups, the producer gives its registers to the two consumers.
QC_DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
QC_DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

QC_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
QC_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most Pending committed groups of products are under way.
template <int Pending>
QC_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of `sums` across this point, as it does not know that products run on.
template <class S, int N>
QC_DEVICE void pin(S (&sums)[N]) {
#pragma unroll
  for (S& sum : sums) {
    if constexpr (std::is_same_v<S, float>) asm volatile("" : "+f"(sum)::"memory");
    if constexpr (!std::is_same_v<S, float>) asm volatile("" : "+r"(sum)::"memory");
  }
}

// A tile as an operand. A transposed one that is wider than a line goes on in the next box.
struct Operand {
  uint64_t descriptor;

  QC_DEVICE explicit Operand(uint64_t descriptor) : descriptor(descriptor) {}
  QC_DEVICE explicit Operand(const void* tile) {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62, kEightLines = uint64_t{8 * kLineBytes / 16} << 32;
    descriptor = kSwizzled | kEightLines | (kBoxBytes / 16 << 16 | (shared_address(tile) & 0x3ffff) / 16);
  }
  QC_DEVICE Operand operator+(int bytes) const {
    return Operand(descriptor >> 32 << 32 | uint32_t(descriptor) + bytes / 16);
  }
};

// The lists of 8 to 128 sums in an instruction's text, and as its operands.
#define QC_TEN(d) ",%" #d "0,%" #d "1,%" #d "2,%" #d "3,%" #d "4,%" #d "5,%" #d "6,%" #d "7,%" #d "8,%" #d "9"
#define QC_TEXT_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define QC_TEXT_16 QC_TEXT_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define QC_TEXT_30 QC_TEXT_8 ",%8,%9" QC_TEN(1) QC_TEN(2)
#define QC_TEXT_32 QC_TEXT_30 ",%30,%31"
#define QC_TEXT_60 QC_TEXT_30 QC_TEN(3) QC_TEN(4) QC_TEN(5)
#define QC_TEXT_64 QC_TEXT_60 ",%60,%61,%62,%63"
#define QC_TEXT_120 QC_TEXT_60 QC_TEN(6) QC_TEN(7) QC_TEN(8) QC_TEN(9) QC_TEN(10) QC_TEN(11)
#define QC_TEXT_128 QC_TEXT_120 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define QC_SUMS_4(kind, i) kind(sums[i]), kind(sums[i + 1]), kind(sums[i + 2]), kind(sums[i + 3])
#define QC_SUMS_8(kind, i) QC_SUMS_4(kind, i), QC_SUMS_4(kind, i + 4)
#define QC_SUMS_16(kind, i) QC_SUMS_8(kind, i), QC_SUMS_8(kind, i + 8)
#define QC_SUMS_32(kind, i) QC_SUMS_16(kind, i), QC_SUMS_16(kind, i + 16)
#define QC_SUMS_64(kind, i) QC_SUMS_32(kind, i), QC_SUMS_32(kind, i + 32)
#define QC_SUMS_128(kind, i) QC_SUMS_64(kind, i), QC_SUMS_64(kind, i + 64)

// Starts a product of 64 lines of `a` and 2N of `b` over 32 bytes. It is added to `sums` if `keep`, and else replaces
// them. Warp w of the group holds rows 16w to 16w + 15.
template <class T, int N>
QC_DEVICE void multiply_group(Sum<T> (&sums)[N], Operand a, Operand b, bool keep) {
  static_assert(N == 64 || N == 128);
#define QC_SIZED(count, columns, operands, flag, types, options, kind)                                              \
  if constexpr (N == count)                                                                                         \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #columns types \
               " {" QC_TEXT_##count "}, " operands ", keep" options "; }"                                           \
               : QC_SUMS_##count(kind, 0)                                                                           \
               : "l"(a.descriptor), "l"(b.descriptor), "r"(int(keep)))
#define QC_TYPED(Type, ...)                                \
  if constexpr (std::is_same_v<T, Type>) {                 \
    QC_SIZED(64, 128, "%64, %65", "%66", __VA_ARGS__);     \
    QC_SIZED(128, 256, "%128, %129", "%130", __VA_ARGS__); \
  }
  QC_TYPED(f16, "k16.f32.f16.f16", ", 1, 1, 0, 0", "+f")
  QC_TYPED(bf16, "k16.f32.bf16.bf16", ", 1, 1, 0, 0", "+f")
  QC_TYPED(E4M3FN, "k32.f32.e4m3.e4m3", ", 1, 1", "+f")
  QC_TYPED(E5M2, "k32.f32.e5m2.e5m2", ", 1, 1", "+f")
  QC_TYPED(int8_t, "k32.s32.s8.s8", "", "+r")
#undef QC_TYPED
#undef QC_SIZED
}

// Starts to add a 16-bit product whose left operand is in registers. If Transposed, 16 lines of `b` are summed over.
template <class T, bool Transposed, int N>
QC_DEVICE void multiply_group(float (&sums)[N], const Fragment& a, Operand b) {
  static_assert(N == 8 || N == 16 || N == 32 || N == 64);
#define QC_SIZED(count, columns, operands, types)                                                                    \
  if constexpr (N == count)                                                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." types " {" QC_TEXT_##count "}, " operands ";" \
               : QC_SUMS_##count("+f", 0)                                                                            \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b.descriptor),                  \
                 "n"(int(Transposed)))
#define QC_TYPED(Type)                                                          \
  if constexpr (std::is_same_v<T, Type>) {                                      \
    QC_SIZED(8, 16, "{%8,%9,%10,%11}, %12, 1, 1, 1, %13", #Type "." #Type);     \
    QC_SIZED(16, 32, "{%16,%17,%18,%19}, %20, 1, 1, 1, %21", #Type "." #Type);  \
    QC_SIZED(32, 64, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37", #Type "." #Type);  \
    QC_SIZED(64, 128, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69", #Type "." #Type); \
  }
  QC_TYPED(f16)
  QC_TYPED(bf16)
#undef QC_TYPED
#undef QC_SIZED
}

#endif  // QC_HOPPER

}  // namespace qc::tensor
