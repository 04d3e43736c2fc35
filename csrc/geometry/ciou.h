// IoU and complete IoU, with their derivatives by the predicted box's edges.
#pragma once

#include "heads/coding.h"

namespace yf {

// Derivatives by one axis's edges; the size is their difference.
struct EdgeSlopes {
  Floats low, high;

  YF_INLINE Floats by_centre() const { return low + high; }
  YF_INLINE Floats by_size() const { return (high - low) * 0.5f; }
};

struct Fit {
  Floats value;
  EdgeSlopes x, y;
};

// The derivative of min(a, b) by a. A tie gives half to each, as in torch.
YF_INLINE Floats share_of_min(Floats a, Floats b) {
  return select(a < b, 1.0f, select(a == b, 0.5f, splat(0.0f)));
}

YF_INLINE Fit iou_fit(const Rectangles& predicted, const Rectangles& truth, float epsilon) {
  const Overlap<Floats> both = overlap(predicted, truth, epsilon);
  const Floats by_shared = (1.0f + both.iou) / both.covered, by_area = -both.iou / both.covered;
  const auto slopes = [&](const Extent<Floats>& ours, const Extent<Floats>& theirs, Floats shared,
                          Floats shared_across, Floats size_across) {
    const Floats by_length = select(shared > 0.0f, by_shared * shared_across, 0.0f),
                 by_size = by_area * size_across;
    return EdgeSlopes{-by_length * share_of_min(theirs.low, ours.low) - by_size,
                      by_length * share_of_min(ours.high, theirs.high) + by_size};
  };
  return {both.iou, slopes(predicted.x, truth.x, both.x, both.y, predicted.y.size),
          slopes(predicted.y, truth.y, both.y, both.x, predicted.x.size)};
}

// A box with the angle of its diagonal, which is dear enough to keep.
struct Outline : Rectangles {
  Floats angle;
};

YF_INLINE Outline outline(const Rectangles& box) {
  return {box, atan_ratio(box.x.size, max(box.y.size, kEpsilon))};
}

// The weight of the aspect penalty counts as a constant.
YF_INLINE Fit ciou_fit(const Outline& predicted, const Outline& truth) {
  constexpr float kAspectScale = 0.40528473f;  // 4 / pi^2
  const auto span = [](const Extent<Floats>& a, const Extent<Floats>& b) {
    return max(a.high, b.high) - min(a.low, b.low);
  };
  const auto gap = [](const Extent<Floats>& a, const Extent<Floats>& b) {
    return (a.low + a.high - b.low - b.high) * 0.5f;
  };
  const Floats span_x = span(predicted.x, truth.x), span_y = span(predicted.y, truth.y);
  const Floats gap_x = gap(predicted.x, truth.x), gap_y = gap(predicted.y, truth.y);
  const Floats diagonal = square(span_x) + square(span_y) + kEpsilon;
  const Floats apart = (square(gap_x) + square(gap_y)) / diagonal;

  const Fit iou = iou_fit(predicted, truth, kEpsilon);
  const Floats turn = predicted.angle - truth.angle, aspect = kAspectScale * square(turn);
  const Floats weight = aspect / (max(1.0f - iou.value, 0.0f) + aspect + kEpsilon);

  const Floats w = predicted.x.size, h = max(predicted.y.size, kEpsilon);
  const Floats by_turn = -2.0f * kAspectScale * weight * turn / (square(w) + square(h));
  const auto slopes = [&](const EdgeSlopes& of_iou, const Extent<Floats>& ours, const Extent<Floats>& theirs,
                          Floats own_span, Floats own_gap, Floats by_size) {
    const Floats by_edge = -own_gap / diagonal, by_span = 2.0f * apart * own_span / diagonal;
    return EdgeSlopes{of_iou.low + by_edge - by_span * share_of_min(ours.low, theirs.low) - by_size,
                      of_iou.high + by_edge + by_span * share_of_min(theirs.high, ours.high) + by_size};
  };
  return {iou.value - apart - weight * aspect,
          slopes(iou.x, predicted.x, truth.x, span_x, gap_x, by_turn * h),
          slopes(iou.y, predicted.y, truth.y, span_y, gap_y,
                 select(predicted.y.size < kEpsilon, 0.0f, -by_turn * w))};
}

}  // namespace yf
