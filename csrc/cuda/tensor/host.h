// What the tensor-core kernels need to know on the host: the instructions at hand, and their operands' rows.
#pragma once

#include <cuda.h>

#include "cuda/launch.cuh"

namespace qc::tensor {

using cuda::check, cuda::LaunchConfig, cuda::kFullMask, cuda::launch;

// The newest instructions that the loaded code uses. That depends on the build as much as on the GPU: only code built
// for sm90a has TMA and WGMMA.
enum class Isa { Ampere = 1, Ada, Hopper };

Isa isa_of(const Context&);

inline int sm_count(const Context& context) { return cuda::attribute(context, cudaDevAttrMultiProcessorCount); }

inline cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream); }

// Rows of `bytes` bytes that start `pitch` apart, each on a multiple of 16.
struct Rows {
  const uint8_t* data;
  int64_t count;
  int64_t bytes;
  int64_t pitch;
};

// The rows of a matrix, copied to scratch memory if they are not aligned.
Rows aligned_rows(const Context&, const void* data, int64_t count, int64_t bytes);

// The TMA descriptor of `rows`, each cut into `parts` equal parts. A box is 128 bytes of one part of `box_rows` rows,
// swizzled in shared memory. What lies out of bounds is read as zeros, and not written.
CUtensorMap make_tma_descriptor(const Rows& rows, int64_t parts = 1, unsigned box_rows = 128);

}  // namespace qc::tensor
