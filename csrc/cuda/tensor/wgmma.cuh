// WGMMA: asynchronous MMAs by a whole warpgroup.
// The instructions exist only in device code built for sm90a.
#pragma once

#include "cuda/tensor/tma.cuh"

namespace qc::tensor {

#ifdef QC_HOPPER

QC_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
QC_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most Pending committed groups of WGMMAs are in flight.
template <int Pending>
QC_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of `acc` across this point, as it does not know that WGMMA is asynchronous.
template <class S, int N>
QC_DEVICE void fence_registers(S (&acc)[N]) {
#pragma unroll
  for (S& sum : acc) {
    if constexpr (std::is_same_v<S, float>) asm volatile("" : "+f"(sum)::"memory");
    if constexpr (!std::is_same_v<S, float>) asm volatile("" : "+r"(sum)::"memory");
  }
}

// WGMMA's descriptor of a tile with the 128-byte swizzle. A transposed one that is wider goes on in the next TMA box.
struct SmemDescriptor {
  uint64_t descriptor;

  QC_DEVICE explicit SmemDescriptor(uint64_t descriptor) : descriptor(descriptor) {}
  QC_DEVICE explicit SmemDescriptor(const void* tile) {
    constexpr uint64_t kSwizzle128B = uint64_t{1} << 62, kStrideOffset = uint64_t{8 * kSwizzleBytes / 16} << 32;
    descriptor = kSwizzle128B | kStrideOffset | (kTmaBoxBytes / 16 << 16 | (shared_address(tile) & 0x3ffff) / 16);
  }
  QC_DEVICE SmemDescriptor operator+(int bytes) const {
    return SmemDescriptor(descriptor >> 32 << 32 | uint32_t(descriptor) + bytes / 16);
  }
};

// The lists of 8 to 128 accumulators in an instruction's text, and as its operands.
#define QC_TEN(d) ",%" #d "0,%" #d "1,%" #d "2,%" #d "3,%" #d "4,%" #d "5,%" #d "6,%" #d "7,%" #d "8,%" #d "9"
#define QC_TEXT_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define QC_TEXT_16 QC_TEXT_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define QC_TEXT_30 QC_TEXT_8 ",%8,%9" QC_TEN(1) QC_TEN(2)
#define QC_TEXT_32 QC_TEXT_30 ",%30,%31"
#define QC_TEXT_48 QC_TEXT_30 QC_TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47"
#define QC_TEXT_56 QC_TEXT_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define QC_TEXT_64 QC_TEXT_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define QC_TEXT_80 QC_TEXT_30 QC_TEN(3) QC_TEN(4) QC_TEN(5) QC_TEN(6) QC_TEN(7)
#define QC_TEXT_96 QC_TEXT_80 QC_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define QC_TEXT_112 QC_TEXT_80 QC_TEN(8) QC_TEN(9) QC_TEN(10) ",%110,%111"
#define QC_TEXT_128 QC_TEXT_80 QC_TEN(8) QC_TEN(9) QC_TEN(10) QC_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"
#define QC_ACC_4(kind, i) kind(acc[i]), kind(acc[i + 1]), kind(acc[i + 2]), kind(acc[i + 3])
#define QC_ACC_8(kind, i) QC_ACC_4(kind, i), QC_ACC_4(kind, i + 4)
#define QC_ACC_16(kind, i) QC_ACC_8(kind, i), QC_ACC_8(kind, i + 8)
#define QC_ACC_32(kind, i) QC_ACC_16(kind, i), QC_ACC_16(kind, i + 16)
#define QC_ACC_48(kind, i) QC_ACC_32(kind, i), QC_ACC_16(kind, i + 32)
#define QC_ACC_56(kind, i) QC_ACC_48(kind, i), QC_ACC_8(kind, i + 48)
#define QC_ACC_64(kind, i) QC_ACC_32(kind, i), QC_ACC_32(kind, i + 32)
#define QC_ACC_80(kind, i) QC_ACC_64(kind, i), QC_ACC_16(kind, i + 64)
#define QC_ACC_96(kind, i) QC_ACC_64(kind, i), QC_ACC_32(kind, i + 64)
#define QC_ACC_112(kind, i) QC_ACC_64(kind, i), QC_ACC_48(kind, i + 64)
#define QC_ACC_128(kind, i) QC_ACC_64(kind, i), QC_ACC_64(kind, i + 64)

// Starts a WGMMA of 64 rows of `a` and 2N of `b`, both in shared memory, over 32 bytes of K. It is added to `acc` if
// `accumulate`, and else replaces it. Warp w of the warpgroup holds rows 16w to 16w + 15.
template <class T, int N>
QC_DEVICE void wgmma_ss(Accumulator<T> (&acc)[N], SmemDescriptor a, SmemDescriptor b, bool accumulate) {
  static_assert(N == 8 || N == 56 || (N % 16 == 0 && N <= 128));
#define QC_SIZED(count, columns, operands, flag, types, options, kind)                                              \
  if constexpr (N == count)                                                                                         \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #columns types \
               " {" QC_TEXT_##count "}, " operands ", keep" options "; }"                                           \
               : QC_ACC_##count(kind, 0)                                                                            \
               : "l"(a.descriptor), "l"(b.descriptor), "r"(int(accumulate)))
#define QC_TYPED(Type, ...)                                \
  if constexpr (std::is_same_v<T, Type>) {                 \
    QC_SIZED(8, 16, "%8, %9", "%10", __VA_ARGS__);         \
    QC_SIZED(16, 32, "%16, %17", "%18", __VA_ARGS__);      \
    QC_SIZED(32, 64, "%32, %33", "%34", __VA_ARGS__);      \
    QC_SIZED(48, 96, "%48, %49", "%50", __VA_ARGS__);      \
    QC_SIZED(56, 112, "%56, %57", "%58", __VA_ARGS__);     \
    QC_SIZED(64, 128, "%64, %65", "%66", __VA_ARGS__);     \
    QC_SIZED(80, 160, "%80, %81", "%82", __VA_ARGS__);     \
    QC_SIZED(96, 192, "%96, %97", "%98", __VA_ARGS__);     \
    QC_SIZED(112, 224, "%112, %113", "%114", __VA_ARGS__); \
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

// Starts the four WGMMAs of a K tile of 128 bytes, as one group.
template <class T, int N>
QC_DEVICE void wgmma_k_tile(Accumulator<T> (&acc)[N], SmemDescriptor a, SmemDescriptor b, bool accumulate) {
  fence_registers(acc);
  wgmma_fence();
#pragma unroll
  for (int offset = 0; offset < kSwizzleBytes; offset += 32)
    wgmma_ss<T>(acc, a + offset, b + offset, accumulate || offset);
  wgmma_commit();
}

// Starts to add a 16-bit WGMMA whose A operand is in registers. If Transposed, the rows of `b` lie along K.
template <class T, bool Transposed, int N>
QC_DEVICE void wgmma_rs(float (&acc)[N], const Fragment& a, SmemDescriptor b) {
  static_assert(N == 8 || N == 16 || N == 32 || N == 64);
#define QC_SIZED(count, columns, operands, types)                                                                    \
  if constexpr (N == count)                                                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." types " {" QC_TEXT_##count "}, " operands ";" \
               : QC_ACC_##count("+f", 0)                                                                             \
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
