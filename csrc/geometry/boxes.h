// Boxes, one a lane or a single one, and how much two of them overlap.
#pragma once

#include "platform/maths.h"

namespace yf {

constexpr float kEpsilon = 1e-7f;

template <class F>
struct Extent {
  F low, high, size;
};

template <class F>
struct Rectangle {
  Extent<F> x, y;
};

using Rectangles = Rectangle<Floats>;

template <class F>
YF_INLINE Extent<F> centred(F centre, F size) {
  return {centre - size * 0.5f, centre + size * 0.5f, size};
}

template <class F>
YF_INLINE Extent<F> cornered(F low, F high) {
  return {low, high, high - low};
}

template <class Change, class F>
YF_INLINE auto transform(const Rectangle<F>& box, Change change) {
  return Rectangle<decltype(change(box.x.low))>{{change(box.x.low), change(box.x.high), change(box.x.size)},
                                                {change(box.y.low), change(box.y.high), change(box.y.size)}};
}

YF_INLINE Rectangles in_every_lane(const Rectangle<float>& box) {
  return transform(box, [](float x) { return splat(x); });
}

YF_INLINE Rectangles in_every_lane(const Rectangles& boxes, int lane) {
  return transform(boxes, [=](Floats x) { return splat(at_lane(x, lane)); });
}

// Where all lanes hold the same box.
YF_INLINE Rectangle<float> of_first_lane(const Rectangles& boxes) {
  return transform(boxes, [](Floats x) { return from_bits(own(to_bits(x), 0)); });
}

template <class F>
YF_INLINE F area(const Rectangle<F>& box) {
  return box.x.size * box.y.size;
}

template <class F>
YF_INLINE F shared_length(const Extent<F>& a, const Extent<F>& b) {
  return max(min(a.high, b.high) - max(a.low, b.low), 0.0f);
}

template <class F>
struct Overlap {
  F x, y, covered, iou;  // the sides of the intersection, the area of the union, and the ratio of the areas
};

// The IoU is 0 without an intersection, and NaN if `predicted` holds a NaN.
template <class F>
YF_INLINE Overlap<F> overlap(const Rectangle<F>& predicted, const Rectangle<F>& truth, float epsilon = 0.0f) {
  const F x = shared_length(predicted.x, truth.x), y = shared_length(predicted.y, truth.y), shared = x * y;
  const F covered = select(shared == 0.0f, 1.0f, area(predicted) + area(truth) - shared + epsilon);
  return {x, y, covered, shared / covered};
}

}  // namespace yf
