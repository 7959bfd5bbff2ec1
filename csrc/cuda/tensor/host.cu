#include "cuda/tensor/host.h"
#include "cuda/tensor/mma.cuh"

namespace qc::tensor {
namespace {

// Never launched. Its thread limit tells the host which of the built variants the driver has picked.
__global__ void __launch_bounds__(32 * int(kIsa)) isa_probe() {}

// Looked up at run time, so that the library loads where there is no driver.
auto tensor_map_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
  if (!function) fail("the CUDA driver is too old for TMA");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

Isa isa_of(const Context& context) {
  thread_local int device = -1;
  thread_local Isa isa;
  if (device != context.device) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, isa_probe));
    isa = Isa(attributes.maxThreadsPerBlock / 32);
    device = context.device;
  }
  return isa;
}

Rows aligned_rows(const Context& context, const void* data, int64_t count, int64_t bytes) {
  const int64_t pitch = ceil_div(bytes, 16) * 16;
  if (pitch == bytes) return {static_cast<const uint8_t*>(data), count, bytes, pitch};
  uint8_t* copy = context.scratch<uint8_t>(count * pitch);
  check(cudaMemcpy2DAsync(copy, pitch, data, bytes, bytes, count, cudaMemcpyDeviceToDevice, stream_of(context)));
  return {copy, count, bytes, pitch};
}

CUtensorMap make_tma_descriptor(const Rows& rows, TmaBox box, int64_t parts) {
  static const auto encode = tensor_map_encoder();
  if (rows.count > INT_MAX - 256 || rows.bytes > INT_MAX - 256) fail("a dimension is too near 2^31, or over it");
  const cuuint64_t sizes[] = {cuuint64_t(rows.bytes / parts / box.element_bytes), cuuint64_t(parts),
                              cuuint64_t(rows.count)};
  const cuuint64_t strides[] = {cuuint64_t(rows.pitch / parts), cuuint64_t(rows.pitch)};
  const cuuint32_t extents[] = {unsigned(box.bytes / box.element_bytes), unsigned(box.parts), unsigned(box.rows)},
                   steps[] = {1, 1, 1};
  const auto element = box.element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  const auto swizzle = box.bytes == kSwizzleBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  const CUresult status = encode(&map, element, 3, const_cast<uint8_t*>(rows.data), sizes, strides, extents, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail("CUDA: cuTensorMapEncodeTiled gave error " + std::to_string(status));
  return map;
}

}  // namespace qc::tensor
