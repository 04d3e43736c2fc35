// Darknet's ignore mask: each predicted box against every object of its image, without the matrix of IoUs.
#pragma once

#include "heads/darknet/head.h"
#include "loss/objects.h"

namespace yf {

// A verdict is 0; this, for a box that overlaps some object by more than ignore_threshold; or the link of the
// object that it overlaps by more than truth_threshold.
constexpr int32_t kIgnored = -1;

YF_INLINE Ints overlap_verdicts(const Darknet& head, const Groups& groups, int32_t image,
                                const Rectangles& predicted, Mask mask) {
  const float least = min(head.truth_threshold, head.ignore_threshold);
  // The lanes' hull and range of areas rule out most objects, many at a time. An IoU is at most the shared
  // area over the larger one; the margin covers rounding.
  mask = mask & !is_nan(predicted.x.low + predicted.y.low);
  const auto lowest = [&](Floats x) { return splat(min_lanes(select(mask, x, kInfinity))); };
  const auto highest = [&](Floats x) { return splat(max_lanes(select(mask, x, -kInfinity))); };
  const Extent<Floats> hull_x = cornered(lowest(predicted.x.low), highest(predicted.x.high));
  const Extent<Floats> hull_y = cornered(lowest(predicted.y.low), highest(predicted.y.high));
  const Floats smallest = lowest(area(predicted)), largest = highest(area(predicted));

  Floats best = splat(0.0f);
  Ints place = splat(0);
  const int64_t begin = groups.begin(image);
  for (int32_t first = 0, count = groups.counts[image]; first < count; first += kLanes) {
    const Rectangles objects = to_rectangles(groups.boxes(begin + first, first_lanes(count - first)));
    const Floats shared = shared_length(objects.x, hull_x) * shared_length(objects.y, hull_y);
    for (const int lane : SetLanes(min(shared, largest) > 0.99f * least * max(area(objects), smallest))) {
      const Floats iou = overlap(predicted, to_rectangles(groups.in_every_lane(begin + first + lane))).iou;
      place = select(iou > best, first + lane, place);
      best = max(best, iou);
    }
  }
  const Ints verdict = select(best > head.ignore_threshold, kIgnored, splat(0));
  if (head.truth_threshold >= 1.0f) return verdict;
  const Mask positive = mask & (best > head.truth_threshold);
  return select(positive, gather(groups.rows + begin, place, positive) + 1, verdict);
}

}  // namespace yf
