// Candidates, one per lane.
#pragma once

#include <utility>

#include "nms/rules.h"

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

// Corners, and the other structs of boxes, are templates on the one type of all their fields.
template <template <class> class Fields>
using FieldNumbers = std::make_index_sequence<sizeof(Fields<float>) / sizeof(float)>;

// The k-th float of such a struct, or of one of vectors.
template <class Struct>
YF_INLINE float float_at(const Struct& fields, size_t k) {
  float value;
  memcpy(&value, reinterpret_cast<const float*>(&fields) + k, sizeof value);
  return value;
}

// {field(0), field(1), ...}
template <class Result, size_t... k, class Field>
YF_INLINE Result from_fields(std::index_sequence<k...>, Field field) {
  return {field(k)...};
}

template <template <class> class Fields>
YF_INLINE void set_lane(Fields<Floats>& many, int lane, const Fields<float>& one) {
  for (size_t k = 0; k < FieldNumbers<Fields>::size(); ++k)
    set_lane(many, k * kLanes + lane, float_at(one, k));
}

template <template <class> class Fields>
YF_INLINE Fields<float> lane_of(const Fields<Floats>& many, int lane) {
  return from_fields<Fields<float>>(FieldNumbers<Fields>{},
                                    [&](size_t k) { return float_at(many, k * kLanes + lane); });
}

template <template <class> class Fields>
YF_INLINE Fields<Floats> spread(const Fields<float>& one) {
  return from_fields<Fields<Floats>>(FieldNumbers<Fields>{},
                                     [&](size_t k) { return splat(float_at(one, k)); });
}

// The same two by name for upright boxes, which makes nms about 3% faster.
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
  YF_INLINE static uint32_t overlapping(const Corners<Floats>& corners, Ints groups, const Box& box,
                                        int32_t group, float threshold) {
    return lane_bits(iou_exceeds(corners, spread(box), threshold) & (groups == group));
  }

  YF_INLINE uint32_t overlapping(const Box& box, int32_t group, float threshold) const {
    return overlapping(corners, groups, box, group, threshold);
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

}  // namespace yf::nms
