// IoU and complete IoU (CIoU), with their derivatives by the predicted box.
//
// With I the intersection and U = area + true area - I the union, IoU = I / U, so
//   dIoU/dI = (1 + IoU) / U   and   dIoU/darea = -IoU / U.
// I is the product of two shared lengths, and an edge moves its length only while it is the inner of the two.
//
// CIoU = IoU - gap^2 / diagonal^2 - weight * aspect. `gap` joins the centres, so an edge moves it by a half.
// `diagonal` is that of the box around both, so an edge moves it while it is the outer one. The aspect is
// (4 / pi^2) turn^2, with turn = atan(w / h) - the true box's, dturn/dw = h / (w^2 + h^2) and dturn/dh =
// -w / (w^2 + h^2). The weight counts as a constant.
#pragma once

#include "heads/coding.h"

namespace yf {

// Derivatives along one axis, as if the two edges and the size were independent. The size's part is kept
// apart because it can be huge for a collapsed box, and would drown the centre's, in which it cancels.
struct EdgeGrads {
  Floats low, high, size;

  // For a box that is given by its edges; and for one that is given by centre and size.
  YF_INLINE Floats by_low() const { return low - size; }
  YF_INLINE Floats by_high() const { return high + size; }
  YF_INLINE Floats by_centre() const { return low + high; }
  YF_INLINE Floats by_size() const { return (high - low) * 0.5f + size; }
};

struct IouWithGrad {
  Floats value;
  EdgeGrads x, y;
};

// The derivative of min(a, b) by a. A tie gives half to each, as in torch.
YF_INLINE Floats share_of_min(Floats a, Floats b) {
  return select(a < b, 1.0f, select(a == b, 0.5f, splat(0.0f)));
}

YF_INLINE IouWithGrad iou_with_grad(const Rectangles& predicted, const Rectangles& truth, float epsilon) {
  const Overlap<Floats> both = overlap(predicted, truth, epsilon);
  const Floats by_shared = (1.0f + both.iou) / both.covered, by_area = -both.iou / both.covered;
  const auto grads = [&](const Extent<Floats>& ours, const Extent<Floats>& theirs, Floats shared,
                         Floats shared_across, Floats size_across) {
    const Floats by_length = select(shared > 0.0f, by_shared * shared_across, 0.0f),
                 by_size = by_area * size_across;
    return EdgeGrads{-by_length * share_of_min(theirs.low, ours.low),
                     by_length * share_of_min(ours.high, theirs.high), by_size};
  };
  return {both.iou, grads(predicted.x, truth.x, both.x, both.y, predicted.y.size),
          grads(predicted.y, truth.y, both.y, both.x, predicted.x.size)};
}

// A box with the angle of its diagonal, which is costly enough to keep.
struct BoxWithAngle : Rectangles {
  Floats angle;
};

// Only a height near 0 is replaced. YOLO26's may be negative, and is matched all the same by its keypoints.
YF_INLINE Mask is_flat(const Rectangles& box) { return abs(box.y.size) < kEpsilon; }
YF_INLINE Floats height_of(const Rectangles& box) { return select(is_flat(box), kEpsilon, box.y.size); }

YF_INLINE BoxWithAngle with_angle(const Rectangles& box) {
  return {box, atan_ratio(box.x.size, height_of(box))};
}

YF_INLINE IouWithGrad ciou_with_grad(const BoxWithAngle& predicted, const BoxWithAngle& truth) {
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

  const IouWithGrad iou = iou_with_grad(predicted, truth, kEpsilon);
  const Floats turn = predicted.angle - truth.angle, aspect = kAspectScale * square(turn);
  const Floats weight = aspect / (max(1.0f - iou.value, 0.0f) + aspect + kEpsilon);

  const Floats w = predicted.x.size, h = height_of(predicted);
  const Floats by_turn = -2.0f * kAspectScale * weight * turn / (square(w) + square(h));
  const auto grads = [&](const EdgeGrads& of_iou, const Extent<Floats>& ours, const Extent<Floats>& theirs,
                         Floats own_span, Floats own_gap, Floats by_size) {
    const Floats by_edge = -own_gap / diagonal, by_span = 2.0f * apart * own_span / diagonal;
    return EdgeGrads{of_iou.low + by_edge - by_span * share_of_min(ours.low, theirs.low),
                     of_iou.high + by_edge + by_span * share_of_min(theirs.high, ours.high),
                     of_iou.size + by_size};
  };
  return {iou.value - apart - weight * aspect, grads(iou.x, predicted.x, truth.x, span_x, gap_x, by_turn * h),
          grads(iou.y, predicted.y, truth.y, span_y, gap_y, select(is_flat(predicted), 0.0f, -by_turn * w))};
}

}  // namespace yf
