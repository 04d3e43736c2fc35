// The k best of a stream of points, kept sorted in a team's registers.
#pragma once

#include "platform/team.h"

namespace yf {

// A higher merit comes first, then a lower point.
template <class A, class P, class B, class Q>
YF_INLINE auto comes_before(A merit, P point, B other_merit, Q other_point) {
  return (merit > other_merit) | ((merit == other_merit) & (point < other_point));
}

template <class F>
YF_INLINE F with_nan_first(F merit) {
  return select(is_nan(merit), kInfinity, merit);
}

struct Rank {
  float merit;
  int32_t point;
};

class Best {
 public:
  static constexpr int kParts = kLanes >= 16 ? 1 : 16 / kLanes, kRoom = kParts * kLanes;

  // Takes `wanted` points with a merit above `least` that come after `ceiling`.
  YF_INLINE Best(int wanted, float least, Rank ceiling)
      : wanted_(wanted), floor_{least, -1}, ceiling_(ceiling) {
    for (int i = 0; i < kParts; ++i) merits_[i] = splat(least), points_[i] = splat(-1);
  }

  // What a point has to come before. Its point is -1 until `wanted` are found.
  YF_INLINE Rank floor() const { return floor_; }

  YF_INLINE void offer(Mask mask, Floats merits, Ints points) {
    merits = with_nan_first(merits);
    mask = mask & comes_before(merits, points, floor_.merit, floor_.point) &
           comes_before(ceiling_.merit, ceiling_.point, merits, points);
    if (!any(mask)) return;
    for (const int lane : SetLanes(mask)) insert({at_lane(merits, lane), at_lane(points, lane)});
    const int last = wanted_ - 1, part = kParts == 1 ? 0 : last / kLanes;
    floor_ = {at_lane(merits_[part], last % kLanes), at_lane(points_[part], last % kLanes)};
  }

  template <class Take>
  YF_INLINE void hand_over(Take take) const {
    for (int i = 0; i < kParts; ++i)
      take(first_lanes(wanted_ - i * kLanes) & (points_[i] >= 0), merits_[i], points_[i]);
  }

 private:
  YF_INLINE void insert(Rank rank) {
    const Ints previous = (lane_index() + kLanes - 1) & (kLanes - 1);
    Floats carried_merit = splat(kInfinity);
    Ints carried_point = splat(-1);
    for (int i = 0; i < kParts; ++i) {
      const Floats turned_merits = permute_lanes(merits_[i], previous);
      const Ints turned_points = permute_lanes(points_[i], previous);
      const Floats merits = select(lane_index() == 0, carried_merit, turned_merits);
      const Ints points = select(lane_index() == 0, carried_point, turned_points);
      const Mask stays = comes_before(merits_[i], points_[i], rank.merit, rank.point);
      const Mask previous_stays = comes_before(merits, points, rank.merit, rank.point);
      merits_[i] = select(stays, merits_[i], select(previous_stays, rank.merit, merits));
      points_[i] = select(stays, points_[i], select(previous_stays, rank.point, points));
      carried_merit = turned_merits, carried_point = turned_points;
    }
  }

  Floats merits_[kParts];
  Ints points_[kParts];
  int wanted_;
  Rank floor_, ceiling_;
};

// scan(best) offers all points, in any order; take(mask, merits, points) gets the `count` best of those whose
// merit is above `least`. A count past the registers' room takes several scans.
template <class Scan, class Take>
YF_INLINE void choose_best(int32_t count, float least, Scan scan, Take take) {
  for (Rank ceiling{kInfinity, -1}; count > 0; count -= Best::kRoom) {
    Best best(min(count, int32_t{Best::kRoom}), least, ceiling);
    scan(best);
    best.hand_over(take);
    ceiling = best.floor();
    if (ceiling.point < 0) return;
  }
}

}  // namespace yf
