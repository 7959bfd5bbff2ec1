// What the tensor-core kernels need to know on the host: the instructions at hand, and their operands' rows.
#pragma once

#include <cuda.h>

#include <algorithm>

#include "cuda/launch.cuh"

namespace qc::tensor {

using cuda::check, cuda::LaunchConfig, cuda::kFullMask, cuda::launch;

// The newest instructions that the loaded code uses. That depends on the build as much as on the GPU: only code built
// for sm90a has TMA and WGMMA.
enum class Isa { Ampere = 1, Ada, Hopper };

Isa isa_of(const Context&);

inline int sm_count(const Context& context) { return cuda::attribute(context, cudaDevAttrMultiProcessorCount); }

// How many clusters of CTAs that each fill an SM surely run at once. A cluster lies in one GPC, and those differ in
// size from chip to chip, by pairs of SMs.
inline int resident_clusters(int sms, int size) { return std::max(sms * (size <= 2 ? 11 : 8) / (11 * size), 1); }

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

// What TMA moves at a time: `bytes` of each of `parts` parts of `rows` rows. 128 bytes are swizzled in shared memory.
struct TmaBox {
  int rows = 128, parts = 1, bytes = 128;
  int element_bytes = 1;  // or 2, the unit of offsets within a part: a box is at most 256 wide
};

// The TMA descriptor of `rows`, each cut into `parts` equal parts. What lies out of bounds is read as zeros, and not
// written.
CUtensorMap make_tma_descriptor(const Rows& rows, TmaBox box, int64_t parts = 1);

}  // namespace qc::tensor
