// Vectorized loads and stores of floating-point values, eight at a time.
#pragma once

#include <type_traits>

#include "cuda/launch.cuh"

namespace qc::cuda {

template <int N>
struct Floats {
  float at[N];
};

// The two-lane type of a 16-bit float, and its conversions.
template <class T>
using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;

__device__ __forceinline__ float2 widen(__half2 pair) { return __half22float2(pair); }
__device__ __forceinline__ float2 widen(__nv_bfloat162 pair) {
  const uint32_t bits = bit_cast<uint32_t>(pair);
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
}

template <class T>
__device__ __forceinline__ uint32_t narrow(float first, float second) {
  if constexpr (std::is_same_v<T, f16>) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

// The greater of two magnitudes, or NaN if either is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
}

// Eight consecutive values as they are stored. `index` counts vectors from an address aligned to 16 bytes.
template <class T>
struct Vec8 {
  uint4 bits;

  static __device__ __forceinline__ Vec8 load(const T* data, int64_t index) {
    return {__ldg(reinterpret_cast<const uint4*>(data) + index)};
  }
  static __device__ __forceinline__ void store(T* data, int64_t index, const Floats<8>& x) {
    reinterpret_cast<uint4*>(data)[index] = {narrow<T>(x.at[0], x.at[1]), narrow<T>(x.at[2], x.at[3]),
                                             narrow<T>(x.at[4], x.at[5]), narrow<T>(x.at[6], x.at[7])};
  }
  __device__ __forceinline__ Floats<8> floats() const {
    const float2 a = widen(pair(bits.x)), b = widen(pair(bits.y)), c = widen(pair(bits.z)), d = widen(pair(bits.w));
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }
  // The greatest magnitude, or NaN if there is one.
  __device__ __forceinline__ float amax() const {
    const Pair<T> front = __hmax2_nan(__habs2(pair(bits.x)), __habs2(pair(bits.y)));
    const Pair<T> back = __hmax2_nan(__habs2(pair(bits.z)), __habs2(pair(bits.w)));
    const float2 both = widen(__hmax2_nan(front, back));
    return max_or_nan(both.x, both.y);
  }

 private:
  static __device__ __forceinline__ Pair<T> pair(uint32_t word) { return reinterpret_cast<const Pair<T>&>(word); }
};

template <>
struct Vec8<float> {
  float4 front, back;

  static __device__ __forceinline__ Vec8 load(const float* data, int64_t index) {
    const float4* p = reinterpret_cast<const float4*>(data) + 2 * index;
    return {__ldg(p), __ldg(p + 1)};
  }
  static __device__ __forceinline__ void store(float* data, int64_t index, const Floats<8>& x) {
    float4* p = reinterpret_cast<float4*>(data) + 2 * index;
    p[0] = {x.at[0], x.at[1], x.at[2], x.at[3]};
    p[1] = {x.at[4], x.at[5], x.at[6], x.at[7]};
  }
  __device__ __forceinline__ Floats<8> floats() const {
    return {{front.x, front.y, front.z, front.w, back.x, back.y, back.z, back.w}};
  }
  __device__ __forceinline__ float amax() const {
    float greatest = 0;
    for (const float x : floats().at) greatest = max_or_nan(greatest, fabsf(x));
    return greatest;
  }
};

// A float tensor whose dtype is looked at on each access. The branch is uniform, and saves two kernels in three.
// `index` counts vectors of N, which is 8 or is read value by value.
struct FloatArray {
  void* data;
  DType dtype;

  FloatArray(const Tensor& tensor) : data(tensor.data), dtype(tensor.dtype) {}

  template <int N>
  __device__ __forceinline__ Floats<N> load(int64_t index) const {
    if (dtype == DType::F32) return load_as<float, N>(index);
    return dtype == DType::F16 ? load_as<f16, N>(index) : load_as<bf16, N>(index);
  }
  template <int N>
  __device__ __forceinline__ void store(int64_t index, const Floats<N>& x) const {
    if (dtype == DType::F32) return store_as<float>(index, x);
    return dtype == DType::F16 ? store_as<f16>(index, x) : store_as<bf16>(index, x);
  }

 private:
  template <class T, int N>
  __device__ __forceinline__ Floats<N> load_as(int64_t index) const {
    const T* values = static_cast<const T*>(data);
    if constexpr (N == 8) {
      return Vec8<T>::load(values, index).floats();
    } else {
      Floats<N> x;
      for (int i = 0; i < N; ++i) x.at[i] = to_float(values[index * N + i]);
      return x;
    }
  }
  template <class T, int N>
  __device__ __forceinline__ void store_as(int64_t index, const Floats<N>& x) const {
    T* values = static_cast<T*>(data);
    if constexpr (N == 8) {
      Vec8<T>::store(values, index, x);
    } else {
      for (int i = 0; i < N; ++i) values[index * N + i] = from_float<T>(x.at[i]);
    }
  }
};

template <int N>
__device__ __forceinline__ Floats<N> operator*(Floats<N> x, float factor) {
  for (float& value : x.at) value *= factor;
  return x;
}

// Division as a product with the reciprocal. A power of two first brings a divisor at either end of float32's range
// to where its reciprocal is a normal number.
struct Divisor {
  float shift, reciprocal;

  __device__ __forceinline__ explicit Divisor(float divisor) {
    shift = fabsf(divisor) < 0x1p-126f ? 0x1p32f : fabsf(divisor) > 0x1p126f ? 0x1p-32f : 1.0f;
    reciprocal = __frcp_rn(divisor * shift);
  }
};

template <int N>
__device__ __forceinline__ Floats<N> operator/(const Floats<N>& x, Divisor divisor) {
  return x * divisor.shift * divisor.reciprocal;
}

}  // namespace qc::cuda
