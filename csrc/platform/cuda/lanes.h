// Lanes on a GPU: a team is a warp, and a lane is a thread. cpu/lanes.h describes the interface.
#pragma once

#include <cuda_runtime.h>

#include "platform/scalar.h"

namespace yf {

constexpr int kLanes = 32;
constexpr uint32_t kAllLanes = 0xffffffffu;
constexpr bool kPrefetches = false;  // other warps hide the wait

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

YF_INLINE Floats load(Data data, int64_t offset, int64_t stride, Mask mask) {
  return mask ? get(data, offset + lane_index() * stride) : 0.0f;
}

YF_INLINE void store(Data data, int64_t offset, int64_t stride, Mask mask, Floats x) {
  if (mask) put(data, offset + lane_index() * stride, x);
}

template <class Offset>
YF_INLINE Floats load_scattered(Data data, Mask mask, Offset offset_of) {
  return mask ? get(data, offset_of(lane_index())) : 0.0f;
}

template <class Action>
YF_INLINE void each_lane(Mask mask, Action action) {
  if (mask) action(lane_index());
}

template <class V>
YF_INLINE V own(V x, int) {
  return x;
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

YF_INLINE Wide load_wide(Data data, int64_t offset) {
  if (data.type == DType::kFloat32) return four_of_lane<float>(data, offset);
  const Four<uint16_t> bits = four_of_lane<uint16_t>(data, offset);
  Wide x;
  for (int i = 0; i < 4; ++i) x.part[i] = widen(data.type, bits.part[i]);
  return x;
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

YF_INLINE void clear(Data data, int64_t offset, int64_t count) {
  const int64_t wide = can_be_wide(data, offset) ? count / 4 * 4 : 0;
  for (int64_t i = 0; i + 4 * lane_index() < wide; i += 4 * kLanes) store_wide(data, offset + i, {});
  for (int64_t i = wide + lane_index(); i < count; i += kLanes) put(data, offset + i, 0.0f);
}

YF_INLINE void prefetch(Data, int64_t, int64_t, int64_t) {}

}  // namespace yf
