// A pipeline that brings a GEMM's block scales to shared memory, eight K tiles at a time: that is a whole sector of
// each row's. The instructions exist only in device code built for sm90a.
#pragma once

#include "cuda/tensor/gemm.cuh"
#include "cuda/tensor/pipeline.cuh"

namespace qc::tensor {

constexpr int kScaleTiles = 8;

// For `Tokens` rows of `a`, and `Groups` runs of `GroupRows` rows of `b`. `count` is the number of stages so far.
template <int Tokens, int Groups, int GroupRows, int Stages>
struct alignas(16) ScalePipeline {
  // Those of one K tile. Its size is 4 modulo 8 words, so that the copies meet no bank conflicts.
  struct alignas(16) Scales {
    float a[Tokens];
    Floats<Groups> b;
    float padding[12 - Groups];
  };
  Scales stages[Stages][kScaleTiles];
  StageBarriers barriers[Stages];

#ifdef QC_HOPPER
  QC_DEVICE void init(int consumer_threads) {
    for (StageBarriers& each : barriers) mbarrier_init(each, consumer_threads, 32);
  }

  // One warp loads the scales of the K tiles from `first` to `end`. Those of rows past the end of `a` are stale.
  template <class T>
  QC_DEVICE void produce(const GemmParams& p, int m0, int n0, int first, int end, uint32_t& count) {
    constexpr int kRows = 32 / kScaleTiles;
    const int own = lane_id() % kScaleTiles, row = lane_id() / kScaleTiles, tokens = min(int(p.a.count) - m0, Tokens);
#pragma unroll 1
    for (; first < end; first += kScaleTiles, ++count) {
      Scales& scales = stages[count % Stages][own];
      producer_acquire(barriers[count % Stages], count / Stages);
      const int k_tile = min(first + own, end - 1);
#pragma unroll 1
      for (int i = row; i < Groups; i += kRows) {
        cp_async_4_zfill(shared_address(&scales.b.at[i]), &BlockScales::of_b(p, n0 + i * GroupRows).at<T>(k_tile),
                         true);
      }
      const float* from = &BlockScales::of_a(p, m0 + row).at<T>(k_tile);
#pragma unroll 4
      for (int i = row; i < tokens; i += kRows, from += kRows * p.blocks)
        cp_async_4_zfill(shared_address(&scales.a[i]), from, true);
      producer_commit_cp_async(barriers[count % Stages]);
    }
  }

  QC_DEVICE const Scales* wait(uint32_t count) {
    consumer_wait(barriers[count % Stages], count / Stages);
    return stages[count % Stages];
  }

  QC_DEVICE void release(uint32_t count) { consumer_release(barriers[count % Stages]); }
#endif
};

}  // namespace qc::tensor
