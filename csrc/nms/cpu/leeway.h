// How unlike two boxes can be if one suppresses the other, which their bounds do not say. A huge box meets
// countless tiny ones, and thousands of thin boxes can cross at one place or lie side by side on a slant.
#pragma once

#include "nms/rules.h"

namespace yf::nms {

// A box as its long axis.
template <class F>
struct Needle {
  F x, y, cos, sin, half_length, half_width;
};

template <class F>
YF_INLINE Needle<F> needle(const RotatedBox<F>& given) {
  const OrientedBox<F> box = oriented(given);
  const F w = abs(box.half_w), h = abs(box.half_h);
  const F cos = select(w < h, -box.sin, box.cos), sin = select(w < h, box.cos, box.sin);
  return {box.x, box.y, abs(cos), select(cos < 0.0f, -sin, sin), max(w, h), min(w, h)};
}

// If a box overlaps another above the threshold, then
struct Leeway {
  float offset;  // the other's centre lies in the box scaled by this
  float tilt;    // the other's half length, projected across the box, is under this many half widths
};

// More than t of the other's area must lie in the strip between two of the box's sides. Seen across the
// strip, that area is symmetric, falls from its centre and is no denser than its projected length allows.
inline Leeway leeway(const RotatedIouRule& rule) {
  const float t = 0.9f * rule.threshold;  // thin boxes' IoUs have few exact digits
  return {max(1.0f, (1 - t) / t), 1 / t};
}

// Seen along any line, the centres are under reach * sqrt(s1^2 + s2^2) apart, with the standard deviations s.
// A half side is sqrt(3) of those.
inline Leeway leeway(const ProbIouRule& rule) {
  return {rule.reach * sqrt((1 + square(rule.most_ratio)) / 3), rule.most_ratio};
}

// A range of widths and one of heights, as a box. Those of two shapes meet if one suppresses the other.
template <class F>
YF_INLINE Corners<F> size_range(const IouRule& rule, const Corners<F>& box) {
  const F width = box.x2 - box.x1, height = box.y2 - box.y1, share = least_share(box, rule.threshold);
  return {share * width, share * height, width, height};
}

// Along any line, a box's area is at most twice as dense as on average.
template <class F>
YF_INLINE Corners<F> size_range(const RotatedIouRule& rule, const OrientedBox<F>& box) {
  const F slack = 1e-5f * (box.half_w + box.half_h), cos = abs(box.cos), sin = abs(box.sin);
  const F width = box.half_w * cos + box.half_h * sin, height = box.half_w * sin + box.half_h * cos;
  const float share = 0.5f / leeway(rule).tilt;
  return {share * width - slack, share * height - slack, width + slack, height + slack};
}

template <class F>
YF_INLINE Corners<F> size_range(const ProbIouRule& rule, const Gaussian<F>& box) {
  const F width = sqrt(box.xx), height = sqrt(box.yy);
  const auto tame = rule.is_tame(box);
  return {select(tame, width / rule.most_ratio, 0.0f), select(tame, height / rule.most_ratio, 0.0f),
          select(tame, width, kInfinity), select(tame, height, kInfinity)};
}

// For each lane, a range of points: their middle, and how far they stray from it.
struct PointRange {
  Floats x, y, x_radius, y_radius;

  // Whether all lie further than `limit` from (x0, y0), as measured along (cos, sin). NaN says no.
  YF_INLINE Mask beyond(float x0, float y0, float cos, float sin, float limit) const {
    return abs((x - x0) * cos + (y - y0) * sin) - (x_radius * abs(cos) + y_radius * abs(sin)) > limit;
  }
};

// For each lane, some needles: their centres, and the vectors from there to their tips.
struct NeedleRange {
  PointRange centres, tips;

  YF_INLINE Mask out_of_reach(const Needle<float>& from, Leeway leeway) const {
    const float width = from.half_width + 1e-5f * from.half_length;
    return centres.beyond(from.x, from.y, -from.sin, from.cos, leeway.offset * width) |
           centres.beyond(from.x, from.y, from.cos, from.sin, leeway.offset * from.half_length) |
           tips.beyond(0, 0, -from.sin, from.cos, leeway.tilt * width);
  }
};

}  // namespace yf::nms
