// What YOLOv8 and YOLOX share: objects look for points, take their best, and settle who keeps a contested
// one.
#pragma once

#include "assign/top_k.h"
#include "heads/spans.h"
#include "loss/objects.h"

namespace yf {

// A point's claim is 0, its one taker's link, or this.
constexpr int32_t kContested = INT32_MAX;

// In pixels.
template <class F>
YF_INLINE F point_centre(F cell, float stride) {
  return (cell + 0.5f) * stride;
}

// The cells of a level, from first to last, that cover every point between two positions in pixels.
struct CellRange {
  int32_t first, last;
};

YF_INLINE CellRange cells_covering(const Extent<float>& extent, float stride, int32_t cells) {
  return {nearest_cell(extent.low / stride - 0.25f, cells),
          nearest_cell(extent.high / stride - 0.25f, cells)};
}

// Calls visit(place, cells, mask, first point) along the rows of a level that cover a region in pixels.
template <class Visit>
YF_INLINE void scan_region(const Head& head, int32_t image, int level_number, const Rectangle<float>& region,
                           Visit visit) {
  const Level& level = head.levels[level_number];
  const CellRange columns = cells_covering(region.x, level.stride, level.columns);
  const CellRange rows = cells_covering(region.y, level.stride, level.rows);
  for (int32_t row = rows.first; row <= rows.last; ++row) {
    for (int32_t column = columns.first; column <= columns.last; column += kLanes) {
      visit(Place{image, level_number, 0, row, column},
            Cells{to_float(lane_index() + column), splat(to_float(row))},
            first_lanes(columns.last + 1 - column), level.first_box + row * level.columns + column);
    }
  }
}

// `claims` are those of the object's image.
YF_INLINE void take_points(int32_t* claims, int32_t row, Mask mask, Ints points) {
  each_lane(mask, [&](int lane) {
    int32_t* claim = claims + own(points, lane);
    if (atomic_max(claim, row + 1)) atomic_max(claim, kContested);
  });
}

// Gives a contested point to its image's first object of highest merit, whether it took the point or not.
// merits_for(lane) gives a function merit(first place in the groups, mask).
template <class MeritsFor>
YF_INLINE Ints settle_claims(Ints claims, const Groups& groups, int32_t image, MeritsFor merits_for) {
  for (const int lane : SetLanes(claims == kContested)) {
    const auto merit = merits_for(lane);
    const int64_t begin = groups.begin(image);
    Floats best = splat(-kInfinity);
    Ints place = splat(0);
    for (int32_t first = 0, count = groups.counts[image]; first < count; first += kLanes) {
      const Mask mask = first_lanes(count - first);
      const Floats merits = select(mask, with_nan_first(merit(begin + first, mask)), -kInfinity);
      place = select(merits > best, lane_index() + first, place);
      best = max(best, merits);
    }
    const int32_t winner = min_lanes(select(best == max_lanes(best), place, INT32_MAX));
    claims = select(lane_index() == lane, groups.rows[begin + winner] + 1, claims);
  }
  return claims;
}

}  // namespace yf
