// Rotated boxes, one per lane or a single one, and two measures of their overlap: the exact IoU, and ProbIoU.
#pragma once

#include "geometry/boxes.h"

namespace yf {

// The width runs along (cos angle, sin angle): radians, clockwise on the screen.
template <class F>
struct RotatedBox {
  F x, y, w, h, angle;
};

template <class F>
struct Direction {
  F cos, sin;
};

// Within 2e-7 for angles up to 6,000 radians, and beyond that within the angle's own rounding. No step is
// fused, so every backend gets the same bits.
template <class F>
YF_INLINE Direction<F> direction(F angle) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const F shifted = angle * 0.63661977f + kRound, quarters = shifted - kRound;
  // pi / 2 in three parts. The first two are short, so that their products are exact.
  const F rest = ((angle - quarters * 0x1.92p0f) - quarters * 0x1.fb4p-12f) - quarters * 0x1.4442d2p-24f;
  const F r = clamp(rest, -1.0f, 1.0f), s = r * r;
  const F sin = r + r * s * (-1.0f / 6 + s * (1.0f / 120 + s * (-1.0f / 5040 + s * (1.0f / 362880))));
  const F cos =
      1.0f + s * (-0.5f + s * (1.0f / 24 + s * (-1.0f / 720 + s * (1.0f / 40320 + s * (-1.0f / 3628800)))));
  const auto odd = (to_bits(shifted) & 1) != 0, opposite = (to_bits(shifted) & 2) != 0;
  const F x = select(odd, -sin, cos), y = select(odd, cos, sin);
  return {select(opposite, -x, x), select(opposite, -y, y)};
}

// A rotated box with its trigonometry done.
template <class F>
struct OrientedBox {
  F x, y, half_w, half_h, cos, sin;
};

template <class F>
YF_INLINE OrientedBox<F> oriented(const RotatedBox<F>& box) {
  const Direction<F> along = direction(box.angle);
  return {box.x, box.y, box.w * 0.5f, box.h * 0.5f, along.cos, along.sin};
}

namespace detail {

// The integral of x dy along the edge from (x, y) to (x + dx, y + dy), with x clamped to +-half_w and y to
// +-half_h.
template <class F>
YF_INLINE F clamped_edge_integral(F x, F y, F dx, F dy, F half_w, F half_h) {
  const F y0 = clamp(y, -half_h, half_h), y1 = clamp(y + dy, -half_h, half_h);
  const F x0 = x + dx * clamp((y0 - y) / dy, 0.0f, 1.0f), x1 = x + dx * clamp((y1 - y) / dy, 0.0f, 1.0f);
  // The mean of the clamped x, from the lengths of [low, high] that lie left of, inside and right of the box.
  const F low = min(x0, x1), high = max(x0, x1);
  const F first = clamp(low, -half_w, half_w), last = clamp(high, -half_w, half_w);
  const F left = min(high, -half_w) - min(low, -half_w), right = max(high, half_w) - max(low, half_w);
  const F inside = last - first, length = left + inside + right;
  const F mean = (inside * (first + last) * 0.5f + (right - left) * half_w) / length;
  return select(y0 == y1, 0.0f, select(length > 0.0f, mean, first) * (y1 - y0));
}

}  // namespace detail

// The exact IoU. It is 0 if the boxes only touch, or if either has a side of 0 or less or holds a NaN.
//
// In a's frame, clamping every point of b's outline to a gives the outline of the intersection, plus spurs
// along a's sides that enclose nothing. Green's theorem then gives its area edge by edge. There is no list of
// vertices and no branch, and the area is continuous in the inputs, so coincident edges are no special case.
template <class F>
YF_INLINE F rotated_iou(const OrientedBox<F>& a, const OrientedBox<F>& b) {
  const F dx = b.x - a.x, dy = b.y - a.y;
  const F x = dx * a.cos + dy * a.sin, y = dy * a.cos - dx * a.sin;
  const F cos = b.cos * a.cos + b.sin * a.sin, sin = b.sin * a.cos - b.cos * a.sin;
  const F ux = b.half_w * cos, uy = b.half_w * sin, vx = -b.half_h * sin, vy = b.half_h * cos;
  F shared = filled<F>(0.0f), along_x = ux, along_y = uy, inward_x = vx,
    inward_y = vy;  // halves of b's sides
  YF_NO_UNROLL
  for (int edge = 0; edge < 4; ++edge) {
    shared += detail::clamped_edge_integral(x - (along_x + inward_x), y - (along_y + inward_y),
                                            2.0f * along_x, 2.0f * along_y, a.half_w, a.half_h);
    const F back_x = -along_x, back_y = -along_y;
    along_x = inward_x, along_y = inward_y, inward_x = back_x, inward_y = back_y;
  }

  // For boxes that lie apart, the integrals cancel only up to rounding. A separating axis says so exactly.
  const auto meet = (abs(x) < a.half_w + (abs(ux) + abs(vx))) & (abs(y) < a.half_h + (abs(uy) + abs(vy))) &
                    (abs(x * cos + y * sin) < b.half_w + (a.half_w * abs(cos) + a.half_h * abs(sin))) &
                    (abs(y * cos - x * sin) < b.half_h + (a.half_w * abs(sin) + a.half_h * abs(cos)));
  const auto have_sides = (a.half_w > 0.0f) & (a.half_h > 0.0f) & (b.half_w > 0.0f) & (b.half_h > 0.0f);
  const F a_area = 4.0f * a.half_w * a.half_h, b_area = 4.0f * b.half_w * b.half_h;
  const F bounded = min(shared, min(a_area, b_area)), iou = bounded / (a_area + b_area - bounded);
  return select(meet & have_sides & (iou > 0.0f), iou, 0.0f);
}

// The Gaussian with the mean and covariance [[xx, xy], [xy, yy]] of the uniform distribution over a box.
template <class F>
struct Gaussian {
  F x, y, xx, yy, xy;

  YF_INLINE F determinant() const { return xx * yy - xy * xy; }
};

// `floor` is added to the variance along both sides, which keeps the gradient of a thin box finite.
template <class F>
YF_INLINE Gaussian<F> gaussian(const RotatedBox<F>& box, float floor = 0.0f) {
  const F along = box.w * box.w / 12.0f + floor, across = box.h * box.h / 12.0f + floor;
  const Direction<F> u = direction(box.angle);
  const F cos2 = u.cos * u.cos, sin2 = u.sin * u.sin;
  return {box.x, box.y, along * cos2 + across * sin2, along * sin2 + across * cos2,
          (along - across) * u.cos * u.sin};
}

// The Bhattacharyya distance, not yet clamped: a term for the centres' offset and one for the shapes.
template <class F>
YF_INLINE F bhattacharyya(const Gaussian<F>& a, const Gaussian<F>& b) {
  const Gaussian<F> pair{a.x - b.x, a.y - b.y, a.xx + b.xx, a.yy + b.yy, a.xy + b.xy};
  const F determinant = pair.determinant();
  const F offset = pair.xx * square(pair.y) + pair.yy * square(pair.x) - 2.0f * pair.xy * pair.x * pair.y;
  const F spreads = sqrt(max(a.determinant(), 0.0f) * max(b.determinant(), 0.0f));
  const F ratio = determinant / (4.0f * spreads + kEpsilon) + kEpsilon;
  return 0.25f * offset / (determinant + kEpsilon) + 0.5f * select(ratio < 0.0f, kNaN, log(ratio));
}

constexpr float kMaxBhattacharyya = 100.0f;

// One minus the Hellinger distance (Llerena et al., 2021), with Ultralytics' epsilons. NaN gives NaN.
template <class F>
YF_INLINE F probiou(const Gaussian<F>& a, const Gaussian<F>& b) {
  return 1.0f - sqrt(1.0f - exp(-clamp(bhattacharyya(a, b), kEpsilon, kMaxBhattacharyya)) + kEpsilon);
}

template <class F>
YF_INLINE F probiou(const RotatedBox<F>& a, const RotatedBox<F>& b, float floor = 0.0f) {
  return probiou(gaussian(a, floor), gaussian(b, floor));
}

}  // namespace yf
