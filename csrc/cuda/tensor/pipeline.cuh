// Producer/consumer pipelines for warp-specialized kernels: mbarriers, named barriers, clusters and setmaxnreg.
// Most of the instructions exist only in device code built for sm90a.
#pragma once

#include "cuda/tensor/mma.cuh"

namespace qc::tensor {

constexpr int kWarpgroupThreads = 128;

// The two mbarriers of a pipeline stage, which a producer fills and consumers read.
struct StageBarriers {
  uint64_t full, empty;
};

// A place in a pipeline's ring of stages.
struct RingPosition {
  int stage = 0;
  uint32_t phase = 0;

  QC_DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, ++phase;
  }
};

constexpr int kMaxSharedBytes = 227 << 10;  // of one CTA, or of two with 1 KiB between them

// Named barriers, by default for two warpgroups. 0 is that of __syncthreads.
template <int Threads = 256>
QC_DEVICE void named_barrier_sync(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(Threads) : "memory");
}
QC_DEVICE void named_barrier_arrive(int id) { asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory"); }

#ifdef QC_HOPPER

// True in one lane of the warp. Unlike a test of the lane, it tells the compiler that no other runs what follows, which
// would else put a loop over the lanes around each instruction for TMA or for an mbarrier's initialization.
QC_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// Called by one thread, before the CTA or cluster synchronizes.
QC_DEVICE void mbarrier_init(StageBarriers& barriers, int consumers, int producers = 1) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barriers.full)), "r"(producers));
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barriers.empty)), "r"(consumers));
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

QC_DEVICE void mbarrier_wait(uint64_t& barrier, uint32_t phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(&barrier)),
      "r"(phase & 1)
      : "memory");
}

// `phase` counts how often the stage has been used before.
QC_DEVICE void consumer_wait(StageBarriers& barriers, uint32_t phase) { mbarrier_wait(barriers.full, phase); }
QC_DEVICE void producer_acquire(StageBarriers& barriers, uint32_t phase) { mbarrier_wait(barriers.empty, phase + 1); }

// The stage is full once TMA has delivered `bytes` to it.
QC_DEVICE void producer_expect_tx(StageBarriers& barriers, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barriers.full)),
               "r"(bytes)
               : "memory");
}

QC_DEVICE void mbarrier_arrive(uint64_t& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// For a stage that threads write and read themselves, each of them arrives when it is done.
QC_DEVICE void producer_commit(StageBarriers& barriers) { mbarrier_arrive(barriers.full); }
QC_DEVICE void consumer_release(StageBarriers& barriers) { mbarrier_arrive(barriers.empty); }

// The thread arrives once all the cp.async that it has started are complete.
QC_DEVICE void producer_commit_cp_async(StageBarriers& barriers) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barriers.full)) : "memory");
}

// One lane of each consumer warp arrives.
QC_DEVICE void consumer_release_warp(StageBarriers& barriers) {
  if (lane_id() == 0) consumer_release(barriers);
}

// The same, at each of the cluster's CTAs.
QC_DEVICE void consumer_release_cluster(StageBarriers& barriers, int cluster_size) {
  if (lane_id() < cluster_size) {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&barriers.empty)),
        "r"(lane_id())
        : "memory");
  }
}

QC_DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same, without waiting for this thread's stores.
QC_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// In a CTA of three warpgroups, the producer gives its registers to the two consumers.
QC_DEVICE void warpgroup_reg_dealloc() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
QC_DEVICE void warpgroup_reg_alloc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

#endif  // QC_HOPPER

}  // namespace qc::tensor
