// The overlap rules: when one box suppresses another. Every NMS kernel takes one as a parameter. A rule has
//   Input<F>          a box as the caller gives it, with F a float or a vector of them
//   Shape<F>          the same with the work done that needs no second box; shape(box) makes it
//   suppresses(a, b)  whether the earlier shape a suppresses the later one b
//   bounds(shape)     an upright box. A pair is tested only if their bounds meet, edges included, so these
//                     must allow for rounding. They are NaN for a shape that can suppress nothing.
#pragma once

#include "geometry/rotated.h"
#include "nms/decisions.h"

namespace yf::nms {

template <class F>
YF_INLINE auto bounds_meet(const Corners<F>& a, const Corners<F>& b) {
  return (a.x1 <= b.x2) & (b.x1 <= a.x2) & (a.y1 <= b.y2) & (b.y1 <= a.y2);
}

template <class F, class M>
YF_INLINE Corners<F> nan_unless(M valid, const Corners<F>& box) {
  return {select(valid, box.x1, kNaN), select(valid, box.y1, kNaN), select(valid, box.x2, kNaN),
          select(valid, box.y2, kNaN)};
}

// For an IoU above t, two boxes must share more than t of either one's width, height and area. The float32
// IoU is near enough to the true one for that to hold with this t, which is a little lower, or below 0 if
// the area is so small that it loses bits. Rounding is monotone, so bounds computed from it hold too.
template <class F>
YF_INLINE F least_share(const Corners<F>& box, float threshold) {
  return select(area(box) < 0x1p-100f, 0.0f, filled<F>(threshold)) - 1e-5f;
}

// For an IoU above t, two boxes must still meet when each has lost t / (1 + t) of its size on every side.
// `share` is that t, as least_share() gives it.
template <class F, class Share>
YF_INLINE Corners<F> core(const Corners<F>& box, Share share) {
  const Share margin = share / (1.0f + share);
  const F across = margin * (box.x2 - box.x1), down = margin * (box.y2 - box.y1);
  return {box.x1 + across, box.y1 + down, box.x2 - across, box.y2 - down};
}

struct IouRule {
  template <class F>
  using Input = Corners<F>;
  template <class F>
  using Shape = Corners<F>;

  float threshold;

  template <class F>
  YF_INLINE Shape<F> shape(const Input<F>& box) const {
    return box;
  }

  template <class F>
  YF_INLINE Corners<F> bounds(const Shape<F>& box) const {
    return nan_unless(can_overlap(box, threshold), core(box, least_share(box, threshold)));
  }

  template <class F>
  YF_INLINE auto suppresses(const Shape<F>& a, const Shape<F>& b) const {
    return iou_exceeds(a, b, threshold);
  }
};

// Darknet's DIoU: the IoU less (d^2 / c^2)^beta, with d between the centres and c the diagonal of the box
// around both. It is never above the IoU, so the same bounds hold.
struct DiouRule : IouRule {
  float beta;
  float aspect;  // vertical distances count this many times

  template <class F>
  YF_INLINE auto suppresses(const Shape<F>& a, const Shape<F>& b) const {
    const auto squared_length = [&](F x, F y) { return square(x) + square(y * aspect); };
    const F distance =
        squared_length(((a.x1 - b.x1) + (a.x2 - b.x2)) * 0.5f, ((a.y1 - b.y1) + (a.y2 - b.y2)) * 0.5f);
    const F diagonal = squared_length(max(a.x2, b.x2) - min(a.x1, b.x1), max(a.y2, b.y2) - min(a.y1, b.y1));
    const F penalty = select(diagonal > 0.0f, power(distance / diagonal, beta), 0.0f);
    return iou(a, b) - penalty > threshold;
  }
};

// Soft-NMS (Bodla et al., 2017). Here suppresses(a, b) means that a lowers b's score.
struct SoftRule : IouRule {
  SoftOptions options;

  explicit SoftRule(const SoftOptions& options)
      : IouRule{options.gaussian ? 0.0f : options.iou_threshold}, options(options) {}

  // What emitting a multiplies b's score by.
  template <class F>
  YF_INLINE F decay(const Shape<F>& a, const Shape<F>& b) const {
    const F overlap = iou(a, b);
    return select(overlap > threshold,
                  options.gaussian ? exp(-square(overlap) / options.sigma) : 1.0f - overlap, 1.0f);
  }

  template <class F>
  YF_INLINE auto stays(F score) const {
    return score >= options.score_threshold;
  }
};

struct RotatedIouRule {
  template <class F>
  using Input = RotatedBox<F>;
  template <class F>
  using Shape = OrientedBox<F>;

  float threshold;
  float core_share = (1 - 0.9f * threshold) / (1 + 0.9f * threshold);

  template <class F>
  YF_INLINE Shape<F> shape(const Input<F>& box) const {
    return oriented(box);
  }

  // As in core(), with a t that is a tenth lower for rounding. A box's corners hold less of its area than its
  // middle does, so that margin cuts off no more of it than of an upright one.
  template <class F>
  YF_INLINE Corners<F> bounds(const Shape<F>& box) const {
    const F slack = 1e-5f * (box.half_w + box.half_h), cos = abs(box.cos), sin = abs(box.sin);
    const F across = core_share * (box.half_w * cos + box.half_h * sin) + slack,
            down = core_share * (box.half_w * sin + box.half_h * cos) + slack;
    const auto valid = (box.half_w > 0.0f) & (box.half_h > 0.0f) & (box.half_w * box.half_h < kInfinity);
    return nan_unless<F>(valid, {box.x - across, box.y - down, box.x + across, box.y + down});
  }

  template <class F>
  YF_INLINE auto suppresses(const Shape<F>& a, const Shape<F>& b) const {
    return rotated_iou(a, b) > threshold;
  }
};

struct ProbIouRule {
  template <class F>
  using Input = RotatedBox<F>;
  template <class F>
  using Shape = Gaussian<F>;

  float threshold;
  float reach;       // of the bounds, in standard deviations
  float most_ratio;  // of two boxes' standard deviations along any line

  // A ProbIoU above the threshold needs a Bhattacharyya distance below some B. That distance is at least
  // dx^2 / (4 (xx1 + xx2)), so |dx| < 2 sqrt(B) (sqrt(xx1) + sqrt(xx2)), and likewise for dy.
  // It is also at least ln((r + 1 / r) / 2) / 2, for the ratio r of the deviations.
  explicit ProbIouRule(float threshold) : threshold(threshold) {
    const double least_coefficient = std::fmax(threshold * (2.0 - threshold) - 3e-7, 1e-8);
    reach = 2 * std::sqrt(-1.02 * std::log(least_coefficient) + 0.005);
    const float mean = std::exp(reach * reach / 2);
    most_ratio = mean + std::sqrt(mean * mean - 1);
  }

  template <class F>
  YF_INLINE Shape<F> shape(const Input<F>& box) const {
    return gaussian(box);
  }

  // The bound on the distance fails where the formula's epsilons matter (an area under 0.4), where its
  // determinants cancel (sides beyond 100 to 1) and where they overflow. Such a box may reach any other.
  template <class F>
  YF_INLINE static auto is_tame(const Shape<F>& box) {
    const F determinant = box.determinant();
    return (determinant > 1e-3f) & (determinant > 1e-4f * square(box.xx + box.yy)) & (determinant < 1e18f);
  }

  template <class F>
  YF_INLINE Corners<F> bounds(const Shape<F>& box) const {
    const auto tame = is_tame(box);
    const F across = select(tame, reach * sqrt(box.xx), kInfinity),
            down = select(tame, reach * sqrt(box.yy), kInfinity);
    return nan_unless<F>(box.xx + box.yy < kInfinity,
                         {box.x - across, box.y - down, box.x + across, box.y + down});
  }

  template <class F>
  YF_INLINE auto suppresses(const Shape<F>& a, const Shape<F>& b) const {
    return probiou(a, b) > threshold;
  }
};

template <class Rule, class F = float>
using InputOf = typename Rule::template Input<F>;
template <class Rule, class F = float>
using ShapeOf = typename Rule::template Shape<F>;

// run(rule), with the rule that the options name for boxes of this type. Python has checked that there is
// one.
template <class AnyBox, class Run>
auto with_rule(const RuleOptions& options, const Run& run) {
  if constexpr (std::is_same_v<AnyBox, Box>) {
    if (options.overlap == OverlapKind::kIou) return run(IouRule{options.threshold});
    return run(DiouRule{{options.threshold}, options.diou_beta, options.diou_aspect});
  } else {
    if (options.overlap == OverlapKind::kIou) return run(RotatedIouRule{options.threshold});
    return run(ProbIouRule(options.threshold));
  }
}

}  // namespace yf::nms
