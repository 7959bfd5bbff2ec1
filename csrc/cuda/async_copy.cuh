// Copies from global to shared memory that run behind a thread's other work.
#pragma once

#include <cstdint>

namespace qc::cuda {

// Both addresses are aligned to 16 bytes. Only `bytes` bytes are read, and the rest of the 16 become zeros.
__device__ __forceinline__ void copy_async(uint8_t* shared, const uint8_t* global, int bytes) {
  const uint32_t address = uint32_t(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global), "r"(bytes) : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest PENDING groups.
template <int PENDING>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

}  // namespace qc::cuda
