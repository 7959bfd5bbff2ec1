// cp.async: asynchronous copies from global to shared memory.
#pragma once

#include <cstdint>

namespace qc::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* p) { return uint32_t(__cvta_generic_to_shared(p)); }

// Sixteen bytes, between addresses that are aligned to that. L2 fetches their whole line.
__device__ __forceinline__ void cp_async_16(uint32_t shared, const uint8_t* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest PENDING groups.
template <int PENDING>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

}  // namespace qc::cuda
