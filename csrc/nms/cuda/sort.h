// Sorting keys by merging: a key's place is the number of smaller keys in the runs being merged, which binary
// searches count. Every thread works at every step, and the time does not depend on the scores.
#pragma once

#include "device.h"
#include "nms/decisions.h"

namespace yf::nms {

constexpr int kTile = 512;  // threads in a block, and candidates that it suppresses among at once

constexpr int kRunsAtOnce = 4;

// How many of keys[0, count), which are up to kRunsAtOnce sorted runs, are below `key`. The length of a run
// is a power of two. The searches go side by side, so that their loads overlap.
YF_INLINE uint32_t count_below(const Key* keys, uint32_t count, uint32_t run, Key key) {
  uint32_t at[kRunsAtOnce], below = 0;
  for (int k = 0; k < kRunsAtOnce; ++k) at[k] = k * run;
  for (uint32_t left = run; left > 0; left >>= 1) {
    const uint32_t step = (left + 1) >> 1;
    Key probes[kRunsAtOnce];
    for (int k = 0; k < kRunsAtOnce; ++k)
      probes[k] = at[k] + step <= count ? keys[at[k] + step - 1] : kHighestKey;
    for (int k = 0; k < kRunsAtOnce; ++k) at[k] += probes[k] < key ? step : 0;
  }
  for (int k = 0; k < kRunsAtOnce; ++k) below += at[k] - k * run;
  return below;
}

// Lives in shared memory. All threads of the block must call each function, and keys must be distinct.
class BlockSort {
 public:
  static constexpr int kCapacity = 4 * kTile;

  // key_at(0) to key_at(count - 1), sorted. The result lasts until the next call.
  template <class KeyAt>
  YF_INLINE const Key* sort(int count, const KeyAt& key_at) {
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kTile) keys_[0][i] = key_at(i);
    return sort_held(count);
  }

  struct Selection {
    const Key* keys;  // sorted
    int size;
    Key next;  // the least key that a further selection can hold, or kHighestKey if there is none
  };

  // The smallest of `all` from `from` on: about `wanted` of them, and one at least if there is any. A sample
  // says where to cut, so the rest are read once and never sorted.
  YF_INLINE Selection select(const Key* all, int32_t count, Key from, int wanted) {
    Key cut = kHighestKey;
    if (count > min(2 * wanted, +kCapacity)) {
      const int samples = clamp(count / 256, min(count, 128), +kCapacity), spacing = count / samples;
      // Off the grid of the spacing, in case the scores have a period.
      const Key* sample =
          sort(samples, [=](int i) { return all[i * spacing + (i * 0x9e3779b9u >> 8) % spacing]; });
      const int rank =
          (from == kLowestKey ? 0 : count_below(sample, samples, kCapacity, from)) + max(wanted / spacing, 1);
      if (rank < samples) cut = sample[rank];
    }
    for (;;) {
      const int32_t size = gather(all, count, from, cut);
      const Key* sorted = sort_held(min(size, +kCapacity));
      if (size <= kCapacity) return {sorted, size, cut};
      cut = sorted[kTile];
    }
  }

 private:
  // Holds the keys from `from` up to, but not including, `cut`, as many as fit. Gives their full number.
  YF_INLINE int32_t gather(const Key* all, int32_t count, Key from, Key cut) {
    constexpr int kInFlight = 8;
    __syncthreads();
    if (threadIdx.x == 0) size_ = 0;
    __syncthreads();
    for (uint32_t first = threadIdx.x; first < static_cast<uint32_t>(count); first += kInFlight * kTile) {
      Key loaded[kInFlight];
      int passing = 0;
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        loaded[k] = first + k * kTile < static_cast<uint32_t>(count) ? all[first + k * kTile] : kHighestKey;
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) passing += (loaded[k] >= from) & (loaded[k] < cut);
      if (passing == 0) continue;
      int32_t at = atomicAdd(&size_, passing);
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if ((loaded[k] >= from) & (loaded[k] < cut) & (at < kCapacity)) keys_[0][at++] = loaded[k];
      }
    }
    __syncthreads();
    return size_;
  }

  // Sorts keys_[0]: each warp's keys by counting, and then four runs at a time.
  YF_INLINE const Key* sort_held(int count) {
    Key *from = keys_[0], *to = keys_[1];
    if (threadIdx.x < static_cast<uint32_t>(-count & (kLanes - 1))) from[count + threadIdx.x] = kHighestKey;
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kTile) {
      const Key key = from[i], *run = from + (i & -kLanes);
      int place = i & -kLanes;
#pragma unroll
      for (int k = 0; k < kLanes; ++k) place += run[k] < key;
      to[place] = key;
    }
    __syncthreads();
    for (int run = kLanes; run < count; run *= kRunsAtOnce) {
      Key* const merged = from;
      from = to, to = merged;
      for (int i = threadIdx.x; i < count; i += kTile) {
        const int begin = i & -(kRunsAtOnce * run);
        to[begin + count_below(from + begin, count - begin, run, from[i])] = from[i];
      }
      __syncthreads();
    }
    return to;
  }

  alignas(16) Key keys_[2][kCapacity];
  int32_t size_;
};

// The keys of `scores`, sorted, in new scratch memory. `spare` is as long as they are, and is written over.
// The first launch also clears `counters[0]` and `counters[1]`, if given, which spares the caller a launch.
const Key* sort_scores(Device& device, const Tensor& scores, Key* spare, uint64_t* counters = nullptr);

}  // namespace yf::nms
