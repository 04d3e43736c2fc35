// Candidates, one per lane.
#pragma once

#include <utility>

#include "device.h"
#include "nms/rules.h"

namespace yf::nms {

typedef uint32_t Words __attribute__((vector_size(sizeof(Ints))));

YF_INLINE Mask lanes_of(uint32_t bits) {
  return (splat(static_cast<int32_t>(bits)) & (1 << lane_index())) != 0;
}

template <class V>
YF_INLINE V read_vector(const void* from) {
  V x;
  memcpy(&x, from, sizeof x);
  return x;
}

// device.scratch(), aligned for a struct of vectors.
template <class T>
T* aligned_scratch(Device& device, int64_t count) {
  size_t bytes = count * sizeof(T) + 64;
  void* start = device.scratch<char>(bytes);
  return static_cast<T*>(std::align(64, 0, start, bytes));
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

// The next few candidates, best first. A set of them is a uint64_t.
template <class AnyBox>
struct Candidates {
  static constexpr int kSize = 64;

  alignas(Floats) AnyBox boxes[kSize];
  alignas(Ints) int32_t groups[kSize];
  int size;

  // Call before they are set. Empty boxes fill the last vector.
  YF_INLINE void resize(int count) {
    size = count;
    if (count % kLanes == 0) return;
    memset(boxes + (count & -kLanes), 0, kLanes * sizeof *boxes);
    memset(groups + (count & -kLanes), 0, kLanes * sizeof *groups);
  }
};

// Every other lane of a and then of b, from lane `first`.
YF_INLINE Floats alternate_lanes(Floats a, Floats b, int first) {
  const Ints from = 2 * lane_index() + first;
#ifdef __clang__
  return select(from < kLanes, permute_lanes(a, from % kLanes), permute_lanes(b, from % kLanes));
#else
  return __builtin_shuffle(a, b, from);
#endif
}

struct Boxes {
  Corners<Floats> corners;
  Ints groups;

  YF_INLINE static Boxes of(const Candidates<Box>& candidates, int first) {
    const auto rows = [&](int k) { return read_vector<Floats>(candidates.boxes + first + k * kLanes / 4); };
    const Floats xs[] = {alternate_lanes(rows(0), rows(1), 0), alternate_lanes(rows(2), rows(3), 0)};
    const Floats ys[] = {alternate_lanes(rows(0), rows(1), 1), alternate_lanes(rows(2), rows(3), 1)};
    return {{alternate_lanes(xs[0], xs[1], 0), alternate_lanes(ys[0], ys[1], 0),
             alternate_lanes(xs[0], xs[1], 1), alternate_lanes(ys[0], ys[1], 1)},
            read_vector<Ints>(candidates.groups + first)};
  }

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

// The same candidates in vectors.
struct Block {
  static constexpr int kSize = Candidates<Box>::kSize;

  Boxes parts[kSize / kLanes];
  const Candidates<Box>& rows;
  int size;

  YF_INLINE explicit Block(const Candidates<Box>& candidates) : rows(candidates), size(candidates.size) {
    for (int first = 0; first < size; first += kLanes) parts[first / kLanes] = Boxes::of(candidates, first);
  }

  YF_INLINE uint64_t all() const { return size == kSize ? ~uint64_t{0} : (uint64_t{1} << size) - 1; }
};

}  // namespace yf::nms
