// Exports ops.h through TVM FFI. From Python each function takes an allocator and a thread count, then its arguments.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <tuple>
#include <utility>

#include "common/ops.h"

namespace qc {
namespace {

namespace ffi = tvm::ffi;

DType dtype_of(DLDataType type) {
  switch (type.code) {
    case kDLFloat: return type.bits == 16 ? DType::F16 : DType::F32;
    case kDLBfloat: return DType::BF16;
    case kDLFloat8_e4m3fn: return DType::E4M3FN;
    case kDLFloat8_e4m3fnuz: return DType::E4M3FNUZ;
    case kDLFloat8_e5m2: return DType::E5M2;
    case kDLFloat8_e5m2fnuz: return DType::E5M2FNUZ;
    case kDLInt: return type.bits == 8 ? DType::I8 : type.bits == 32 ? DType::I32 : DType::I64;
    case kDLUInt: return DType::U8;
    default: fail("no kernel takes this dtype");
  }
}

Tensor tensor_of(ffi::AnyView argument) {
  if (argument == nullptr) return {};
  const auto view = argument.cast<ffi::TensorView>();
  if (view.ndim() > 4) fail("no kernel takes more than four dimensions");
  Tensor tensor{static_cast<char*>(view.data_ptr()) + view.byte_offset(), dtype_of(view.dtype()), view.ndim()};
  for (int axis = 0; axis < tensor.ndim; ++axis) tensor.shape[axis] = view.size(axis);
  return tensor;
}

// A string is converted to a std::string, which outlives the view that the kernel gets.
template <class T>
auto convert(ffi::AnyView argument) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return tensor_of(argument);
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return argument.cast<std::string>();
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(argument.cast<int64_t>());
  } else {
    return argument.cast<T>();
  }
}

void* allocate(void* allocator, int64_t bytes) {
  return reinterpret_cast<void*>((*static_cast<ffi::Function*>(allocator))(bytes).cast<int64_t>());
}

template <auto Kernel, class... Args>
int call(void (*)(const Context&, Args...), const TVMFFIAny* packed, int count) {
  TVM_FFI_SAFE_CALL_BEGIN();
  if (count != 2 + sizeof...(Args)) fail("the kernel library was built from other sources; install the package again");
  const auto* args = reinterpret_cast<const ffi::AnyView*>(packed);
  auto allocator = args[0].cast<ffi::Function>();
  const DLDevice device = args[2].cast<ffi::TensorView>().device();
  void* stream = device.device_type == kDLCPU ? nullptr : TVMFFIEnvGetStream(device.device_type, device.device_id);
  const Context context{device.device_id, stream, args[1].cast<int>(), allocate, &allocator};
  [&]<size_t... I>(std::index_sequence<I...>) {
    Kernel(context, convert<Args>(args[2 + I])...);
  }(std::index_sequence_for<Args...>{});
  TVM_FFI_SAFE_CALL_END();
}

}  // namespace
}  // namespace qc

#define QC_EXPORT(name)                                                                                         \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny*) { \
    return qc::call<qc::name>(decltype(&qc::name){}, args, count);                                              \
  }

QC_EXPORT(fp8_quant)
QC_EXPORT(fp8_dequant)
QC_EXPORT(fp8_to_fnuz)
QC_EXPORT(kv_cache_quant)
QC_EXPORT(scaled_mm)
QC_EXPORT(fp8_weight_matmul)
QC_EXPORT(int8_quant)
QC_EXPORT(int4_quant)
QC_EXPORT(int4_dequant)
QC_EXPORT(mx_quant)
QC_EXPORT(mx_dequant)
QC_EXPORT(mx_qdq)
QC_EXPORT(mx_matmul)
QC_EXPORT(nvfp4_quant)
QC_EXPORT(nvfp4_dequant)
QC_EXPORT(gguf_dequant)
QC_EXPORT(gguf_matvec)
QC_EXPORT(gguf_matmul)
QC_EXPORT(awq_dequant)
QC_EXPORT(awq_matmul)
QC_EXPORT(awq_expert_matmul)
QC_EXPORT(awq_moe)
QC_EXPORT(moe_topk)
QC_EXPORT(mla_prefill)
QC_EXPORT(attention_merge)
