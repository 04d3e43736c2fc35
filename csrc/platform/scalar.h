// Single values, on the host and on a GPU. lanes.h gives the same functions for a vector of them.
#pragma once

#include <cmath>
#include <cstring>

#include "platform/tensor.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define YF_INLINE __device__ __forceinline__
#define YF_SHARED __host__ __device__ __forceinline__
#define YF_TASK [=] __device__
#define YF_UNROLL _Pragma("unroll")
#define YF_NO_UNROLL _Pragma("unroll 1")
#else
#define YF_INLINE inline __attribute__((always_inline))  // runs in kernels
#define YF_SHARED YF_INLINE                              // runs in kernels and in the code that launches them
#define YF_TASK [=]                                      // opens a lambda that a Device runs
#define YF_UNROLL _Pragma("GCC unroll 16")
#define YF_NO_UNROLL _Pragma("GCC unroll 1")
#endif

// After the parameters of a lambda that must be inlined: a hot one that is large, or one that only
// prefetches, whose calls GCC would otherwise drop as having no effect.
#define YF_INLINE_LAMBDA __attribute__((always_inline))

namespace yf {

constexpr float kInfinity = INFINITY;
constexpr float kNaN = NAN;

template <class To, class From>
YF_SHARED To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

YF_SHARED int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class M, class A, class B>
YF_SHARED auto select(M mask, A a, B b) {
  return mask ? a : b;
}

// Both give `a` when either is NaN, so put first the value whose NaN must get through.
template <class A, class B>
YF_SHARED auto min(A a, B b) {
  return b < a ? b : a;
}
template <class A, class B>
YF_SHARED auto max(A a, B b) {
  return a < b ? b : a;
}

template <class T, class B>
YF_SHARED T clamp(T x, B low, B high) {
  return min(max(x, low), high);
}

template <class F>
YF_SHARED auto is_nan(F x) {
  return x != x;
}

YF_SHARED int32_t to_bits(float x) { return bit_cast<int32_t>(x); }
YF_SHARED float from_bits(int32_t x) { return bit_cast<float>(x); }
YF_SHARED float to_float(int32_t x) { return static_cast<float>(x); }
YF_SHARED int32_t truncate(float x) { return static_cast<int32_t>(x); }
YF_SHARED float abs(float x) { return fabsf(x); }
YF_SHARED float sqrt(float x) { return sqrtf(x); }

// a * b + c, fused where the hardware can. For polynomials; a decision must not depend on it.
YF_SHARED float multiply_add(float a, float b, float c) {
#if defined(__CUDA_ARCH__) || defined(__FP_FAST_FMAF)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

#ifdef __CUDACC__
YF_INLINE float from_float16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
YF_INLINE uint16_t to_float16(float x) { return __half_as_ushort(__float2half_rn(x)); }
#elif defined(__FLT16_MAX__) && (defined(__F16C__) || defined(__aarch64__))
#ifdef __aarch64__
using Half = __fp16;  // GCC 12 has _Float16 there in C only
#else
using Half = _Float16;
#endif
YF_INLINE float from_float16(uint16_t bits) { return bit_cast<Half>(bits); }
YF_INLINE uint16_t to_float16(float x) { return bit_cast<uint16_t>(static_cast<Half>(x)); }
#else
YF_INLINE float from_float16(uint16_t bits) {
  const int32_t magnitude = (bits & 0x7fff) << 13;
  const float value =
      magnitude >= 0x0f800000 ? from_bits(magnitude | 0x7f800000) : from_bits(magnitude) * 0x1p112f;
  return bits & 0x8000 ? -value : value;
}

YF_INLINE uint16_t to_float16(float x) {
  const int32_t sign = (to_bits(x) >> 16) & 0x8000, bits = to_bits(abs(x));
  if (!(abs(x) < 65520.0f)) return sign | (is_nan(x) ? 0x7e00 : 0x7c00);
  // Beside 0.5, float32 steps by 2^-24, as float16's subnormals do: the addition rounds for us.
  if (abs(x) < 0x1p-14f) return sign | (to_bits(abs(x) + 0.5f) - to_bits(0.5f));
  return sign | ((bits - (112 << 23) + 0xfff + ((bits >> 13) & 1)) >> 13);
}
#endif

// The bfloat16 nearest to the float32 with these bits, ties to even, in the low half of the result.
template <class I>
YF_INLINE I round_to_bfloat16(I bits) {
  bits = select((bits & 0x7fffffff) > 0x7f800000, 0x7fc00000, bits);
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

// From and to float16 or bfloat16.
YF_INLINE float widen(DType type, uint16_t bits) {
  return type == DType::kFloat16 ? from_float16(bits) : bit_cast<float>(uint32_t{bits} << 16);
}
YF_INLINE uint16_t narrow(DType type, float x) {
  return type == DType::kFloat16 ? to_float16(x) : round_to_bfloat16(to_bits(x));
}

YF_INLINE float get(Data data, int64_t offset) {
  if (data.type == DType::kFloat32) return static_cast<const float*>(data.address)[offset];
  if (data.type == DType::kFloat64)
    return static_cast<float>(static_cast<const double*>(data.address)[offset]);
  return widen(data.type, static_cast<const uint16_t*>(data.address)[offset]);
}

// Writes float32, float16 or bfloat16.
YF_INLINE void put(Data data, int64_t offset, float x) {
  if (data.type == DType::kFloat32) {
    static_cast<float*>(data.address)[offset] = x;
  } else {
    static_cast<uint16_t*>(data.address)[offset] = narrow(data.type, x);
  }
}

}  // namespace yf
