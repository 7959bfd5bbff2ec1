// Loads and stores by TMA, the Tensor Memory Accelerator.
// The instructions exist only in device code built for sm90a.
#pragma once

#include "cuda/tensor/pipeline.cuh"

namespace qc::tensor {

constexpr int kTmaBoxBytes = 128 * kSwizzleBytes;  // of a box of 128 rows

#ifdef QC_HOPPER

QC_DEVICE void tma_prefetch_descriptor(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Starts to load a box of a descriptor from `make_tma_descriptor`.
QC_DEVICE void tma_load(void* to, StageBarriers& barriers, const CUtensorMap& map, int offset, int part, int row) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4,%5}], [%2];"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(shared_address(&barriers.full)), "r"(offset), "r"(part), "r"(row)
      : "memory");
}

// The same, multicast to both CTAs of a cluster of two.
QC_DEVICE void tma_load_multicast(void* to, StageBarriers& barriers, const CUtensorMap& map, int offset, int row) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3,%4,%5}], [%2], %6;"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(shared_address(&barriers.full)), "r"(offset), "r"(0), "r"(row),
        "h"(uint16_t{3})
      : "memory");
}

// Starts to store a box from shared memory, as a bulk group of its own.
QC_DEVICE void tma_store(const CUtensorMap& map, int offset, int row, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2,%3,%4}], [%1]; cp.async.bulk.commit_group;"
      :
      : "l"(&map), "r"(from), "r"(offset), "r"(0), "r"(row)
      : "memory");
}

// Waits until none of this thread's stores still reads shared memory.
QC_DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The inverse of `ldmatrix`.
QC_DEVICE void stmatrix(uint32_t row, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(f.word[0]),
               "r"(f.word[1]), "r"(f.word[2]), "r"(f.word[3])
               : "memory");
}

// Makes what this thread wrote to shared memory visible to the async proxy: WGMMA and TMA.
QC_DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#endif  // QC_HOPPER

}  // namespace qc::tensor
