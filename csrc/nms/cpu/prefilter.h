// The pass that reads all of the input. It first compares floats by their bits, so the 16-bit types need no
// conversion. That may flag too much (NaN does), and whatever it flags is looked at again.
#pragma once

#include "platform/team.h"

namespace yf::nms {

// Consecutive values. The walk then skips `gap` of them, which matters only to prefetching.
struct Run {
  Data data;
  int64_t offset, length, gap = 0;

  Run from(int64_t start) const { return {data, offset + start, length - start, gap}; }
};

class Prefilter {
 public:
  static constexpr int kBlock = 64, kStretch = 64 * kBlock;  // values

  // Bit i says that the value at first + i is above the threshold.
  struct Marks {
    uint64_t bits;
    int32_t first;
  };

  Prefilter(DType type, float threshold);

  // Each looks at the first kStretch values of a run, and gives how many entries it wrote: the blocks that
  // hold one above the threshold, in order; or the places of those values, in no order.
  int mark(const Run& run, Marks* marks) const;
  int list(const Run& run, uint16_t* places) const;

 private:
  template <class V, class T>
  uint64_t flag_blocks(const Run& run, int blocks) const;

  float threshold_;
  int32_t flip_, limit_;  // a value is above the threshold only if (bits ^ flip) > limit, as signed integers
};

}  // namespace yf::nms
