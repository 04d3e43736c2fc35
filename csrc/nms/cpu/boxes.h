// Candidates, one a lane, and how far off a box that suppresses one of them can be.
#pragma once

#include "nms/decisions.h"

namespace yf::nms {

typedef uint32_t Words __attribute__((vector_size(sizeof(Ints))));

YF_INLINE Mask lanes_of(uint32_t bits) {
  return (splat(static_cast<int32_t>(bits)) & (1 << lane_index())) != 0;
}

// Vectors are written a lane at a time through memory, where a subscript would rewrite all of them.
template <class T, class V>
YF_INLINE void set_lane(V& vector, int lane, T value) {
  memcpy(reinterpret_cast<T*>(&vector) + lane, &value, sizeof value);
}

YF_INLINE void set_lane(Corners<Floats>& boxes, int lane, const Box& box) {
  set_lane(boxes.x1, lane, box.x1), set_lane(boxes.y1, lane, box.y1);
  set_lane(boxes.x2, lane, box.x2), set_lane(boxes.y2, lane, box.y2);
}

YF_INLINE Corners<Floats> spread(const Box& box) {
  return {splat(box.x1), splat(box.y1), splat(box.x2), splat(box.y2)};
}

struct Boxes {
  Corners<Floats> corners;
  Ints groups;

  YF_INLINE Box box(int lane) const {
    return {corners.x1[lane], corners.y1[lane], corners.x2[lane], corners.y2[lane]};
  }

  // The lanes whose box suppresses, or is suppressed by, this one.
  YF_INLINE static uint32_t clashes(const Corners<Floats>& corners, Ints groups, const Box& box,
                                    int32_t group, float threshold) {
    return lane_bits(suppresses(corners, spread(box), threshold) & (groups == group));
  }

  YF_INLINE uint32_t clashes(const Box& box, int32_t group, float threshold) const {
    return clashes(corners, groups, box, group, threshold);
  }
};

// Up to kSize candidates, best first. A set of them is a uint64_t.
struct Block {
  static constexpr int kSize = 64;

  Boxes parts[kSize / kLanes] = {};
  int size = 0;

  YF_INLINE void set(uint32_t i, const Box& box, int32_t group) {
    set_lane(parts[i / kLanes].corners, i % kLanes, box);
    set_lane(parts[i / kLanes].groups, i % kLanes, group);
  }

  YF_INLINE Box box(uint32_t i) const { return parts[i / kLanes].box(i % kLanes); }
  YF_INLINE int32_t group(uint32_t i) const { return parts[i / kLanes].groups[i % kLanes]; }
  YF_INLINE uint64_t all() const { return size == kSize ? ~uint64_t{0} : (uint64_t{1} << size) - 1; }
};

// For an IoU above t, two boxes must share more than t of either one's width, height and area. The float32
// IoU is near enough to the true one for that to hold with this t, which is a little lower, or below 0 if
// the area is so small that it loses bits. Rounding is monotone, so bounds computed from it hold too.
YF_INLINE Floats least_share(const Corners<Floats>& boxes, float threshold) {
  return select(area(boxes) < 0x1p-100f, 0.0f, splat(threshold)) - 1e-5f;
}

}  // namespace yf::nms
