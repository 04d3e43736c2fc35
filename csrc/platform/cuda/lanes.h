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

}  // namespace yf
