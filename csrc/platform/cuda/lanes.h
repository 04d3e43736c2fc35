// Lanes on a GPU: a team is a warp, and a lane is a thread. cpu/lanes.h describes the interface.
#pragma once

#include <cuda_runtime.h>

#include "platform/scalar.h"

namespace yf {

constexpr int kLanes = 32;
constexpr uint32_t kAllLanes = 0xffffffffu;
constexpr bool kPrefetches = false;  // other warps hide the wait

constexpr int kBlockTeams = 8;
#define YF_BLOCK_SHARED __shared__
YF_INLINE int team_index() { return threadIdx.x / kLanes; }
YF_INLINE void sync_teams() { __syncthreads(); }

using Floats = float;
using Ints = int32_t;
using Mask = bool;

YF_INLINE Floats splat(float x) { return x; }
YF_INLINE Ints splat(int32_t x) { return x; }
YF_INLINE Ints lane_index() { return threadIdx.x % kLanes; }
YF_INLINE bool is_leader() { return lane_index() == 0; }
YF_INLINE void sync_lanes() { __syncwarp(); }
YF_INLINE float at_lane(Floats x, int lane) { return __shfl_sync(kAllLanes, x, lane); }
YF_INLINE int32_t at_lane(Ints x, int lane) { return __shfl_sync(kAllLanes, x, lane); }
YF_INLINE uint32_t lane_bits(Mask mask) { return __ballot_sync(kAllLanes, mask); }
YF_INLINE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }
YF_INLINE int count_bits(uint32_t bits) { return __popc(bits); }

template <class V>
YF_INLINE V permute_lanes(V x, Ints from) {
  return __shfl_sync(kAllLanes, x, from);
}

template <class V, class Combine>
YF_INLINE V fold_lanes(V x, Combine combine) {
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    x = combine(x, __shfl_xor_sync(kAllLanes, x, distance));
  return at_lane(x, 0);  // with a NaN the lanes can differ, and a team must branch as one
}

template <class T>
YF_INLINE T gather(const T* from, Ints index, Mask mask) {
  return mask ? from[index] : T{};
}

template <class T>
YF_INLINE T load(const T* from, Mask mask) {
  return gather(from, lane_index(), mask);
}

template <class T>
YF_INLINE void store(T* to, Mask mask, T x) {
  if (mask) to[lane_index()] = x;
}

YF_INLINE Ints load_bytes(const uint8_t* from, Mask mask) { return load(from, mask); }
YF_INLINE void store_bytes(uint8_t* to, Mask mask, Mask set) { store(to, mask, uint8_t{set}); }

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

template <class Action>
YF_INLINE void each_lane(Mask mask, Action action) {
  if (mask) action(lane_index());
}

template <class V>
YF_INLINE V own(V x, int) {
  return x;
}

// Of the lanes with one index, each takes the value of the one before it, and the first what was in memory.
YF_INLINE Ints exchange_in_order(int32_t* cells, Ints index, Mask mask, Ints values) {
  const uint32_t same = __match_any_sync(kAllLanes, mask ? index : -1);
  const uint32_t before = same & ((1u << lane_index()) - 1);
  const Ints previous = permute_lanes(values, 31 - __clz(before | 1));
  const Ints last = permute_lanes(values, 31 - __clz(same));
  const Ints earlier = !mask ? 0 : before ? previous : atomicExch(cells + index, last);
  sync_lanes();
  return earlier;
}

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T part[4];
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

YF_INLINE void clear(Data data, int64_t offset, int64_t length, int64_t runs, int64_t stride) {
  const int64_t size = item_size(data.type), bytes = length * size, hop = runs > 1 ? stride * size : 0;
  char* first = static_cast<char*>(data.address) + offset * size;
  const uintptr_t alignment = reinterpret_cast<uintptr_t>(first) | bytes | hop;
  if (alignment % sizeof(Wide) == 0) return clear_runs<Wide>(first, bytes, runs, hop);
  if (size == sizeof(float)) return clear_runs<float>(first, bytes, runs, hop);
  clear_runs<uint16_t>(first, bytes, runs, hop);
}

YF_INLINE void prefetch(Data, int64_t, int64_t, int64_t) {}

}  // namespace yf
