// What task-aligned assignment and SimOTA share. Each object claims its best points, and a point that several
// objects claim then goes to one of them.
#pragma once

#include "assign/top_k.h"
#include "heads/spans.h"
#include "loss/objects.h"

namespace yf {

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
  const float per_pixel = 1.0f / stride;
  return {nearest_cell(extent.low * per_pixel - 0.25f, cells),
          nearest_cell(extent.high * per_pixel - 0.25f, cells)};
}

// Consecutive points of a level, one per lane.
struct Strip {
  Place place;  // of the first
  Cells cells;
  int32_t point;  // the first one's number in its image
};

// Calls visit(strip, mask) along the rows of a level that cover a region in pixels. The rows are dealt out to
// kTeams teams: those of a block, or 1.
template <int kTeams = kBlockTeams, class Visit>
YF_INLINE void scan_region(const Head& head, int32_t image, int level_number, const Rectangle<float>& region,
                           Visit visit) {
  const Level& level = head.levels[level_number];
  const CellRange columns = cells_covering(region.x, level.stride, level.columns);
  const CellRange rows = cells_covering(region.y, level.stride, level.rows);
  const int turn =
      (team_index() + 3 * level_number) % kTeams;  // or a small region's levels share a few teams
  for (int32_t row = rows.first + turn; row <= rows.last; row += kTeams) {
    for (int32_t column = columns.first; column <= columns.last; column += kLanes) {
      visit(Strip{{image, level_number, 0, row, column},
                  {to_float(lane_index() + column), splat(to_float(row))},
                  level.first_box + row * level.columns + column},
            first_lanes(columns.last + 1 - column));
    }
  }
}

struct PointOfImage {
  int32_t image, point;
};

class Claims {
 public:
  // `matched_gt`, by point of the batch, gets links. `counter` is zeroed.
  Claims(Device& device, const Head& head, int32_t* matched_gt, int32_t* counter, int64_t objects,
         int32_t top_k)
      : matched_gt_(matched_gt),
        count_(counter),
        boxes_(head.boxes),
        most_(min(int64_t{head.batch} * head.boxes, objects * top_k / 2)) {
    if (most_ > INT32_MAX) throw std::length_error("too many points could be contested");
    contested_ = device.scratch<PointOfImage>(most_);
  }

  // The whole block calls this with the same points.
  YF_INLINE void claim(int32_t image, int32_t row, Mask mask, Ints points) const {
    if (team_index() > 0) return;
    each_lane(mask, [&](int lane) {
      const PointOfImage claimed{image, own(points, lane)};
      if (atomic_max(at(claimed), row + 1) && atomic_max(at(claimed), kContested) != kContested) {
        contested_[atomic_add(count_, 1)] = claimed;
      }
    });
  }

  // Gives each contested point to its image's first object of highest value, whether it claimed the point or
  // not. Objects come one per lane, with their boxes in pixels. One that fails assigner.may_win(place, boxes)
  // has kLeastValue. For the others assigner.values_at(place) gives a function value(rows, boxes, mask,
  // floor), which may give any value below the floor for one that is.
  template <class Assigner>
  void resolve(Device& device, const Head& head, const Groups& groups, int64_t cost,
               const Assigner& assigner) const {
    const Claims claims = *this;
    device.teams_up_to(
        count_, most_, cost, YF_TASK(int64_t i) { claims.resolve_one(i, head, groups, assigner); });
  }

  template <class Assigner>
  YF_INLINE void resolve_one(int64_t i, const Head& head, const Groups& groups,
                             const Assigner& assigner) const {
    const PointOfImage contested = contested_[i];
    const Place where = head.place_of(contested.image, contested.point);
    const int64_t begin = groups.begin(contested.image);
    const auto value_of = assigner.values_at(where);
    float floor = Assigner::kLeastValue;
    Floats best = splat(floor);
    Ints place = splat(0);
    Centred boxes;
    const auto may_win = [&](int32_t first, Mask mask) {
      boxes = in_pixels(head, groups.boxes(begin + first, mask));
      return mask & assigner.may_win(where, boxes);
    };
    each_passing(groups.counts[contested.image], may_win, [&](Ints places, Mask mask) {
      const Ints rows = gather(groups.rows + begin, places, mask);
      if (kPacksPassing) boxes = in_pixels(head, groups.boxes(begin, places, mask));
      const Floats values = select(mask, with_nan_first(value_of(rows, boxes, mask, floor)), -kInfinity);
      place = select(values > best, places, place);
      best = max(best, values);
      floor = max_lanes(best);
    });
    const int32_t winner = min_lanes(select(best == floor, place, INT32_MAX));
    if (is_leader()) *at(contested) = groups.rows[begin + winner] + 1;
  }

 private:
  static constexpr int32_t kContested = INT32_MAX;  // in place of a link, until it is resolved

  YF_INLINE int32_t* at(PointOfImage point) const {
    return matched_gt_ + int64_t{point.image} * boxes_ + point.point;
  }

  int32_t *matched_gt_, *count_;
  int32_t boxes_;
  int64_t most_;
  PointOfImage* contested_;
};

// Writes what `assign` gives for the points of one span. weights(i, rows, mask) gives those of its matched
// points from the i-th on.
template <class Weights>
YF_INLINE void write_matches(const Span& span, const int32_t* matched_gt, AssignResults results,
                             Weights weights) {
  for (int32_t i = 0; i < span.count; i += kLanes) {
    const Mask mask = first_lanes(span.count - i);
    const Ints rows = load(matched_gt + span.box + i, mask) - 1;
    const Mask matched = rows >= 0;
    each_lane(mask, [&](int lane) { results.matches[span.box + i + lane] = own(rows, lane); });
    store(results.weights + span.box + i, mask,
          any(matched) ? select(matched, weights(i, rows, matched), 0.0f) : splat(0.0f));
  }
}

}  // namespace yf
