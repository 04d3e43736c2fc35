// Whether any of many kept boxes suppresses a candidate, at a third of the cost of iou_exceeds().
//
// The IoU is above t where shared > k (a + b), with k = t / (1 + t) and the areas a and b. So a candidate
// needs only its largest excess, `shared - k b`, among the kept boxes: no division and no comparison for each
// pair. That rounds otherwise than iou_exceeds(), which must decide the few candidates that come close.
#pragma once

#include "nms/cpu/boxes.h"

namespace yf::nms {

class QuickIou {
 public:
  explicit QuickIou(float threshold) : threshold_(threshold), minus_k_(-threshold / (1 + threshold)) {}

  float threshold() const { return threshold_; }

  // The -k b of these boxes.
  YF_INLINE Floats offset(const Corners<Floats>& boxes) const { return minus_k_ * area(boxes); }

  // As bits. Floats above 0 compare as those do, which keeps max() off the busy floating-point units.
  YF_INLINE static Ints excess(const Corners<Floats>& candidates, const Corners<Floats>& kept,
                               Floats offset) {
    const Floats width = min(kept.x2, candidates.x2) - max(kept.x1, candidates.x1);
    const Floats height = min(kept.y2, candidates.y2) - max(kept.y1, candidates.y1);
    return to_bits(multiply_add(from_bits(max(to_bits(width), splat(0))), height, offset));
  }

  // Sets of lanes.
  struct Verdict {
    uint32_t suppressed, unsure;
  };

  // `most` is each candidate's largest excess, and 0 at least.
  YF_INLINE Verdict verdict(const Corners<Floats>& candidates, Ints most) const {
    const Floats size = area(candidates), gap = from_bits(most) + offset(candidates);
    const Mask tame = (candidates.x2 > candidates.x1) & (size > 0x1p-60f) & (size < 0x1p60f);
    uint32_t sure = 0;
    if (threshold_ >= 1e-3f) sure = lane_bits(tame & (abs(gap) > 1e-5f * size));
    // Beside the largest box there can be, a smaller overlap might round to an IoU of 0.
    if (threshold_ == 0) sure = lane_bits(tame & ((most == 0) | (gap > 8.0f)));
    return {sure & lane_bits(gap > 0.0f), ~sure & kAllLanes};
  }

 private:
  float threshold_, minus_k_;
};

}  // namespace yf::nms
