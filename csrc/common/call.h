// What a kernel is handed: tensors and the context of one call.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace qc {

enum class DType { F32, F16, BF16, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, I8, U8, I32, I64 };

// A contiguous, row-major tensor. On a GPU its data is aligned to 16 bytes, though its later rows need not be.
// An optional argument that is unset has no data and tests false.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::U8;
  int ndim = 0;
  int64_t shape[4] = {};

  explicit operator bool() const { return data != nullptr; }
  int64_t size(int axis) const { return shape[axis]; }
  int64_t numel() const {
    int64_t count = 1;
    for (int axis = 0; axis < ndim; ++axis) count *= shape[axis];
    return count;
  }
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

struct Context {
  int device = 0;          // the CUDA device, which is already current
  void* stream = nullptr;  // the caller's cudaStream_t
  int threads = 1;         // how many CPU threads the call may use
  void* (*allocate)(void* allocator, int64_t bytes) = nullptr;
  void* allocator = nullptr;

  // Uninitialized memory on the call's device, aligned to 64 bytes, from torch's allocator. It lasts for the work that
  // this call queues, and may be taken during graph capture. Only the calling thread may ask for it.
  template <class T>
  T* scratch(int64_t count) const {
    return static_cast<T*>(allocate(allocator, count * static_cast<int64_t>(sizeof(T))));
  }
};

// Raises a RuntimeError in Python.
[[noreturn]] inline void fail(const std::string& message) { throw std::runtime_error(message); }

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace qc
