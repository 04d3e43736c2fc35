// The vectors of a span that are worth decoding. Among few objects, most points are inside none.
#pragma once

#include "assign/points.h"

namespace yf {

class NeededVectors {
 public:
  // reach(box) is a Rule's.
  template <class Reach>
  YF_INLINE NeededVectors(const Head& head, const Groups& groups, const Span& span, Reach reach)
      : points_(span.count) {
    if constexpr (kChooses) {
      const int32_t objects = groups.counts[span.place.image];
      bool needed[kMost];
      memset(needed, objects > kFewObjects, sizeof needed);
      for (int32_t i = 0; i < objects && objects <= kFewObjects; ++i) {
        const Centred box = in_pixels(head, groups.in_every_lane(groups.begin(span.place.image) + i));
        mark(head.levels[span.place.level], span, of_first_lane(reach(box)), needed);
      }
      for (int32_t i = 0; i < span.count; i += kLanes) firsts_[count_] = i, count_ += needed[i / kLanes];
    }
  }

  // A vector that it is time to fetch: in this walk or, near its end, in the next.
  struct Ahead {
    int32_t first, walks;
  };

  // Calls visit(first point, mask, ahead).
  template <class Visit>
  YF_INLINE void each(Visit visit) const {
    constexpr int kAhead = 64 / kLanes;
    for (int32_t n = 0; kChooses ? n < count_ : n * kLanes < points_; ++n) {
      const int32_t first = kChooses ? firsts_[n] : n * kLanes;
      const int32_t walks = n + kAhead >= count_;
      visit(first, first_lanes(points_ - first),
            Ahead{kChooses ? firsts_[min(n + kAhead - walks * count_, count_ - 1)] : first, walks});
    }
  }

 private:
  static constexpr bool kChooses = kBlockTeams == 1;  // a GPU would spend longer on choosing
  static constexpr int kMost = kChooses ? kTaskBoxes / kLanes : 1, kFewObjects = 32;

  YF_INLINE static void mark(const Level& level, const Span& span, const Rectangle<float>& reach,
                             bool* needed) {
    const CellRange columns = cells_covering(reach.x, level.stride, level.columns);
    const CellRange rows = cells_covering(reach.y, level.stride, level.rows);
    for (int32_t row = max(rows.first, span.place.row); row <= rows.last; ++row) {
      const int32_t start = (row - span.place.row) * level.columns - span.place.column;
      if (start >= span.count) return;
      const int32_t first = max(start + columns.first, 0), last = min(start + columns.last, span.count - 1);
      for (int32_t i = first / kLanes; i * kLanes <= last; ++i) needed[i] = true;
    }
  }

  int32_t points_, count_ = 0;
  int32_t firsts_[kMost];
};

}  // namespace yf
