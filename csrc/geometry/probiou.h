// ProbIoU with its derivatives by the predicted box.
//
// Let [[P, R], [R, Q]] be the sum of the two covariances, D = PQ - R^2, (dx, dy) the centres' offset, and S
// the root of the product of the two boxes' own determinants. Without its epsilons, the Bhattacharyya
// distance is
//   B = (P dy^2 + Q dx^2 - 2R dx dy) / 4D + ln(D / 4S) / 2,
// and ProbIoU = 1 - sqrt(1 - exp(-B)). The chain rule takes B to P, Q and R, and those to the angle and to
// the variances along the two sides, w^2 / 12 and h^2 / 12, whose product is the box's own determinant.
#pragma once

#include "geometry/rotated.h"

namespace yf {

struct ProbIouWithGrad {
  Floats value;
  RotatedBox<Floats> by;
};

// The gradient is 0 where B is clamped.
YF_INLINE ProbIouWithGrad probiou_with_grad(const RotatedBox<Floats>& box, const RotatedBox<Floats>& truth,
                                            float floor) {
  const Gaussian<Floats> ours = gaussian(box, floor), theirs = gaussian(truth, floor);
  const Floats value = probiou(ours, theirs), distance = bhattacharyya(ours, theirs);
  const Floats by_distance = select((distance < kEpsilon) | (distance > kMaxBhattacharyya), 0.0f,
                                    -0.5f * exp(-distance) / (1.0f - value));

  const Floats dx = ours.x - theirs.x, dy = ours.y - theirs.y;
  const Floats p = ours.xx + theirs.xx, q = ours.yy + theirs.yy, r = ours.xy + theirs.xy, d = p * q - r * r;
  const Floats offset = p * square(dy) + q * square(dx) - 2.0f * r * dx * dy;
  const Floats s = sqrt(max(ours.determinant(), 0.0f) * max(theirs.determinant(), 0.0f));
  const Floats per_d = 1.0f / (d + kEpsilon), per_s = 1.0f / (4.0f * s + kEpsilon);
  const Floats by_offset = 0.25f * by_distance * per_d,
               by_ratio = 0.5f * by_distance / (d * per_s + kEpsilon);
  const Floats by_d = by_ratio * per_s - by_offset * offset * per_d;
  const Floats by_own_determinant =
      select(s > 0.0f, -2.0f * by_ratio * d * square(per_s) * theirs.determinant() / s, 0.0f);
  const Floats by_p = by_offset * square(dy) + by_d * q, by_q = by_offset * square(dx) + by_d * p;
  const Floats by_r = -2.0f * (by_offset * dx * dy + by_d * r);

  const Direction<Floats> u = direction(box.angle);
  const Floats cos2 = square(u.cos), sin2 = square(u.sin), both = u.cos * u.sin;
  const Floats along = square(box.w) / 12.0f + floor, across = square(box.h) / 12.0f + floor;
  const Floats by_along = by_p * cos2 + by_q * sin2 + by_r * both + by_own_determinant * across;
  const Floats by_across = by_p * sin2 + by_q * cos2 - by_r * both + by_own_determinant * along;
  return {value,
          {2.0f * by_offset * (q * dx - r * dy), 2.0f * by_offset * (p * dy - r * dx),
           by_along * box.w * (1.0f / 6), by_across * box.h * (1.0f / 6),
           (along - across) * (2.0f * both * (by_q - by_p) + by_r * (cos2 - sin2))}};
}

}  // namespace yf
