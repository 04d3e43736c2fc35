// What a block of threads does together in NMS: sort keys, and settle a tile of candidates, one a thread.
// All threads of the block must call each of these.
#pragma once

#include "device.h"
#include "nms/decisions.h"

namespace yf::nms {

constexpr int kTile = 256, kTileWarps = kTile / kLanes;

// A bitonic sort of keys[0, count) in shared memory, which has room up to the next power of two.
YF_INLINE void sort_block(Key* keys, int count) {
  int size = 1;
  while (size < count) size *= 2;
  for (int i = count + threadIdx.x; i < size; i += kTile) keys[i] = kHighestKey;
  __syncthreads();
  for (int run = 2; run <= size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += kTile) {
        const int low = 2 * pair - (pair & (distance - 1));
        const Key a = keys[low], b = keys[low + distance];
        if ((a > b) == ((low & run) == 0)) {
          keys[low] = b;
          keys[low + distance] = a;
        }
      }
      __syncthreads();
    }
  }
}

struct Candidate {
  Box box;
  int64_t group;
};

// Lives in shared memory.
class Tile {
 public:
  // Bit i of word w: the candidate of thread w * kLanes + i comes earlier, and would suppress this one.
  struct Threats {
    uint32_t words[kTileWarps];
  };

  // Whether one of candidates read(0) to read(count - 1) suppresses `own`. If not `wanted`, it may say no.
  template <class Read>
  YF_INLINE bool falls_to(int32_t count, const Read& read, const Candidate& own, bool wanted,
                          float threshold) {
    bool falls = false;
    for (int64_t first = 0; first < count; first += kTile) {
      const int size = min(count - first, int64_t{kTile});
      share(static_cast<int>(threadIdx.x) < size ? read(first + threadIdx.x) : Candidate{});
      for (int word = 0; word * kLanes < size && wanted && !falls; ++word) {
        falls = suppressors(word, own, threshold) != 0;
      }
    }
    return falls;
  }

  // A thread without a candidate passes an empty box.
  YF_INLINE Threats threats(const Candidate& own, bool wanted, float threshold) {
    share(own);
    Threats threats;
#pragma unroll
    for (int word = 0; word < kTileWarps; ++word) {
      const uint32_t bits = wanted && word <= warp() ? suppressors(word, own, threshold) : 0;
      threats.words[word] = word == warp() ? bits & earlier_lanes() : bits;
    }
    return threats;
  }

  struct Verdict {
    int32_t place;  // among the tile's kept candidates, or -1
    int32_t kept;
  };

  // Greedy NMS within the tile, a warp at a time. A candidate stands unless a standing one threatens it:
  // each round settles one more lane at least.
  YF_INLINE Verdict settle(const Threats& threats, bool alive) {
    Verdict verdict{-1, 0};
#pragma unroll
    for (int word = 0; word < kTileWarps; ++word) {
      if (word == warp()) {
        uint32_t standing = lane_bits(alive);
        for (uint32_t before = 0; standing != before;) {
          before = standing;
          standing = lane_bits(alive && !(threats.words[word] & before));
        }
        if (standing >> lane_index() & 1)
          verdict.place = verdict.kept + count_bits(standing & earlier_lanes());
        if (is_leader()) standing_[word] = standing;
      }
      __syncthreads();
      alive = alive && !(threats.words[word] & standing_[word]);
      verdict.kept += count_bits(standing_[word]);
    }
    return verdict;
  }

 private:
  YF_INLINE static int warp() { return threadIdx.x / kLanes; }
  YF_INLINE static uint32_t earlier_lanes() { return (1u << lane_index()) - 1; }

  YF_INLINE void share(const Candidate& candidate) {
    __syncthreads();
    boxes_[threadIdx.x] = candidate.box;
    groups_[threadIdx.x] = candidate.group;
    __syncthreads();
  }

  // Most pairs do not meet, and a division is a long subroutine, so those are sifted out first.
  YF_INLINE uint32_t suppressors(int word, const Candidate& own, float threshold) const {
    uint32_t meeting = 0, bits = 0;
#pragma unroll 8
    for (int i = 0; i < kLanes; ++i) {
      const Box other = boxes_[word * kLanes + i];
      const bool meets = (other.x1 < own.box.x2) & (own.box.x1 < other.x2) & (other.y1 < own.box.y2) &
                         (own.box.y1 < other.y2);
      meeting |= uint32_t{meets} << i;
    }
    for (; meeting; meeting &= meeting - 1) {
      const int i = lowest_bit(meeting), at = word * kLanes + i;
      if (groups_[at] == own.group && suppresses(boxes_[at], own.box, threshold)) bits |= 1u << i;
    }
    return bits;
  }

  alignas(16) Box boxes_[kTile];
  int64_t groups_[kTile];
  uint32_t standing_[kTileWarps];
};

}  // namespace yf::nms
