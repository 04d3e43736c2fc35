// Moving a tensor's elements between memory and a warp. cpu/elements.h says what each function does.
#pragma once

#include "lanes.h"

namespace yf {

YF_INLINE Floats load(Data data, int64_t offset, int64_t stride, Mask mask) {
  return mask ? get(data, offset + lane_index() * stride) : 0.0f;
}

YF_INLINE void store(Data data, int64_t offset, int64_t stride, Mask mask, Floats x) {
  if (mask) put(data, offset + lane_index() * stride, x);
}

template <int kCount>
YF_INLINE void widen_all(DType type, const uint16_t (&bits)[kCount], float (&x)[kCount]) {
  if (type == DType::kFloat16) {
    YF_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = widen(DType::kFloat16, bits[i]);
  } else {
    YF_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = widen(DType::kBFloat16, bits[i]);
  }
}

struct Offsets {
  int64_t own;
};

YF_INLINE Offsets lane_offsets(Ints a, int64_t a_stride, Ints b, int64_t b_stride) {
  return {a * a_stride + b * b_stride};
}

YF_INLINE Floats load(Data data, int64_t offset, const Offsets& offsets, Mask mask) {
  return mask ? get(data, offset + offsets.own) : 0.0f;
}

YF_INLINE void store(Data data, int64_t offset, const Offsets& offsets, Mask mask, Floats x) {
  if (mask) put(data, offset + offsets.own, x);
}

// Takes float32, float16 and bfloat16. The type is tested once: a test between two loads would keep the
// second waiting for the first.
template <int kCount>
YF_INLINE void load_batch(Data data, int64_t offset, const Offsets& offsets, int64_t channel, Mask mask,
                          Floats (&x)[kCount]) {
  YF_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = 0.0f;
  if (!mask) return;
  if (data.type == DType::kFloat32) {
    const float* from = static_cast<const float*>(data.address) + offset + offsets.own;
    YF_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = from[i * channel];
    return;
  }
  const uint16_t* from = static_cast<const uint16_t*>(data.address) + offset + offsets.own;
  uint16_t bits[kCount];
  YF_UNROLL
  for (int i = 0; i < kCount; ++i) bits[i] = from[i * channel];
  widen_all(data.type, bits, x);
}

template <int kCount>
YF_INLINE void load_batch(Data data, int64_t offset, int64_t stride, int64_t channel, Mask mask,
                          Floats (&x)[kCount]) {
  load_batch(data, offset, Offsets{lane_index() * stride}, channel, mask, x);
}

template <class T>
struct alignas(4 * sizeof(T)) Four {
  static constexpr int kParts = 4;
  T part[kParts];
};

using Wide = Four<float>;

YF_INLINE bool can_be_wide(Data data, int64_t offset) {
  const int size = item_size(data.type);
  return (reinterpret_cast<uintptr_t>(data.address) + offset * size) % (4 * size) == 0;
}

template <class T>
YF_INLINE Four<T>& four_of_lane(Data data, int64_t offset) {
  return reinterpret_cast<Four<T>*>(static_cast<T*>(data.address) + offset)[lane_index()];
}

constexpr int kWidesAtOnce = 4;

YF_INLINE void load_wides(Data data, int64_t offset, Wide (&x)[kWidesAtOnce]) {
  if (data.type == DType::kFloat32) {
    YF_UNROLL
    for (int i = 0; i < kWidesAtOnce; ++i) x[i] = four_of_lane<float>(data, offset + i * 4 * kLanes);
    return;
  }
  Four<uint16_t> bits[kWidesAtOnce];
  YF_UNROLL
  for (int i = 0; i < kWidesAtOnce; ++i) bits[i] = four_of_lane<uint16_t>(data, offset + i * 4 * kLanes);
  YF_UNROLL
  for (int i = 0; i < kWidesAtOnce; ++i) widen_all(data.type, bits[i].part, x[i].part);
}

YF_INLINE void store_wide(Data data, int64_t offset, const Wide& x) {
  if (data.type == DType::kFloat32) {
    four_of_lane<float>(data, offset) = x;
  } else {
    Four<uint16_t> bits;
    for (int i = 0; i < 4; ++i) bits.part[i] = narrow(data.type, x.part[i]);
    four_of_lane<uint16_t>(data, offset) = bits;
  }
}

// Zeroes runs of T. Short runs take eight lanes each, which is a whole cache line of Wides.
template <class T>
YF_INLINE void clear_runs(char* first, int64_t bytes, int64_t runs, int64_t stride) {
  const int shift = runs > 1 && bytes <= 8 * int64_t{sizeof(T)} ? 3 : 5, across = 1 << shift;
  const int64_t down = kLanes >> shift, own_run = lane_index() >> shift;
  YF_NO_UNROLL
  for (int64_t i = (lane_index() & (across - 1)) * sizeof(T); i < bytes; i += across * sizeof(T)) {
    char* to = first + i + own_run * stride;
    YF_NO_UNROLL
    for (int64_t run = own_run; run < runs; run += down, to += down * stride) *reinterpret_cast<T*>(to) = T{};
  }
}

constexpr int64_t kStreamedBytes = INT64_MAX;

YF_INLINE void clear(Data data, int64_t offset, int64_t length, int64_t runs, int64_t stride, bool) {
  const int64_t size = item_size(data.type), bytes = length * size, hop = runs > 1 ? stride * size : 0;
  char* first = static_cast<char*>(data.address) + offset * size;
  const uintptr_t alignment = reinterpret_cast<uintptr_t>(first) | bytes | hop;
  if (alignment % sizeof(Wide) == 0) return clear_runs<Wide>(first, bytes, runs, hop);
  if (size == sizeof(float)) return clear_runs<float>(first, bytes, runs, hop);
  clear_runs<uint16_t>(first, bytes, runs, hop);
}

YF_INLINE void prefetch(Data, int64_t, int64_t, int64_t) {}

}  // namespace yf
