// Kept's twin for the rules other than the IoU of upright boxes. A candidate runs down the bounds of the kept
// boxes a SIMD register at a time, and the rule is asked only where they meet. The list is no longer than
// max_detections, so it needs no index.
#pragma once

#include <vector>

#include "nms/cpu/boxes.h"

namespace yf::nms {

template <class Rule>
class KeptShapes {
 public:
  KeptShapes(const Context&, const Rule& rule, bool, int64_t) : rule_(rule) {}

  // Takes the next candidates, and gives those that are kept.
  uint64_t feed(const Candidates<InputOf<Rule>>& block, int64_t) {
    uint64_t kept = 0;
    for (int i = 0; i < block.size; ++i) {
      const ShapeOf<Rule> shape = rule_.shape(block.boxes[i]);
      const Box bounds = rule_.bounds(shape);
      if (bounds_meet(bounds, bounds)) {
        if (is_suppressed(spread(shape), spread(bounds), block.groups[i])) continue;
        append(shape, bounds, block.groups[i]);
      }
      kept |= uint64_t{1} << i;
    }
    return kept;
  }

 private:
  struct Chunk {
    Corners<Floats> bounds = spread(Box{kNaN, kNaN, kNaN, kNaN});
    Ints groups{};
    ShapeOf<Rule, Floats> shapes{};
  };

  YF_INLINE bool is_suppressed(const ShapeOf<Rule, Floats>& shape, const Corners<Floats>& bounds,
                               int32_t group) const {
    for (const Chunk& chunk : chunks_) {
      const Mask near = bounds_meet(chunk.bounds, bounds) & (chunk.groups == group);
      if (any(near) && any(near & rule_.suppresses(chunk.shapes, shape))) return true;
    }
    return false;
  }

  YF_INLINE void append(const ShapeOf<Rule>& shape, const Box& bounds, int32_t group) {
    const int lane = size_++ % kLanes;
    if (lane == 0) chunks_.emplace_back();
    set_lane(chunks_.back().bounds, lane, bounds);
    set_lane(chunks_.back().groups, lane, group);
    set_lane(chunks_.back().shapes, lane, shape);
  }

  Rule rule_;
  int64_t size_ = 0;
  std::vector<Chunk> chunks_;
};

}  // namespace yf::nms
