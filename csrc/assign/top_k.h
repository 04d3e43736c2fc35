// The k best of a stream of points. Each team keeps its own sorted in registers, and a block then merges
// them.
#pragma once

#include "platform/team.h"

namespace yf {

// A higher value comes first, then a lower point.
template <class A, class P, class B, class Q>
YF_INLINE auto comes_before(A value, P point, B other_value, Q other_point) {
  return (value > other_value) | ((value == other_value) & (point < other_point));
}

template <class F>
YF_INLINE F with_nan_first(F value) {
  return select(is_nan(value), kInfinity, value);
}

struct alignas(8) Ranked {
  float value;
  int32_t point;
};

class TopK {
 public:
  static constexpr int kParts = kLanes >= 16 ? 1 : 16 / kLanes, kRoom = kParts * kLanes;

  // Takes `wanted` points with a value above `least` that come after `ceiling`.
  YF_INLINE TopK(int wanted, float least, Ranked ceiling)
      : wanted_(wanted), least_(least), floor_{least, -1}, ceiling_(ceiling) {
    for (int i = 0; i < kParts; ++i) values_[i] = splat(least), points_[i] = splat(-1);
  }

  // What a point has to come before. Its point is -1 until `wanted` are found.
  YF_INLINE Ranked floor() const { return floor_; }

  YF_INLINE void offer(Mask mask, Floats values, Ints points) {
    values = with_nan_first(values);
    mask = mask & comes_before(values, points, floor_.value, floor_.point) &
           comes_before(ceiling_.value, ceiling_.point, values, points);
    if (!any(mask)) return;
    for (const int lane : SetLanes(mask)) insert({at_lane(values, lane), at_lane(points, lane)});
    const int last = wanted_ - 1, part = kParts == 1 ? 0 : last / kLanes;
    floor_ = {at_lane(values_[part], last % kLanes), at_lane(points_[part], last % kLanes)};
  }

  // Leaves every team of the block with the best of all. A point's place is the number of points before it.
  YF_INLINE void merge_teams() {
    if constexpr (kBlockTeams > 1) {
      YF_BLOCK_SHARED Ranked lists[kBlockTeams][kRoom], merged[kRoom];
      const Mask held = first_lanes(wanted_);
      sync_teams();  // an earlier merge may still be read
      each_lane(held, [&](int lane) {
        lists[team_index()][lane] = {own(values_[0], lane), own(points_[0], lane)};
        if (team_index() == 0) merged[lane] = {least_, -1};
      });
      sync_teams();
      each_lane(held & (points_[0] >= 0), [&](int lane) {
        const Ranked ours{own(values_[0], lane), own(points_[0], lane)};
        int place = 0;
        for (int i = 0; i < wanted_; ++i) {
          Ranked others[kBlockTeams];
          YF_UNROLL
          for (int team = 0; team < kBlockTeams; ++team) others[team] = lists[team][i];
          YF_UNROLL
          for (const Ranked other : others)
            place += comes_before(other.value, other.point, ours.value, ours.point);
        }
        if (place < wanted_) merged[place] = ours;
      });
      sync_teams();
      each_lane(held, [&](int lane) {
        values_[0] = splat(merged[lane].value), points_[0] = splat(merged[lane].point);
      });
      floor_ = merged[wanted_ - 1];
    }
  }

  template <class Take>
  YF_INLINE void hand_over(Take take) const {
    for (int i = 0; i < kParts; ++i)
      take(first_lanes(wanted_ - i * kLanes) & (points_[i] >= 0), values_[i], points_[i]);
  }

 private:
  YF_INLINE void insert(Ranked rank) {
    const Ints previous = (lane_index() + kLanes - 1) & (kLanes - 1);
    Floats carried_value = splat(kInfinity);
    Ints carried_point = splat(-1);
    for (int i = 0; i < kParts; ++i) {
      const Floats turned_values = permute_lanes(values_[i], previous);
      const Ints turned_points = permute_lanes(points_[i], previous);
      const Floats values = select(lane_index() == 0, carried_value, turned_values);
      const Ints points = select(lane_index() == 0, carried_point, turned_points);
      const Mask stays = comes_before(values_[i], points_[i], rank.value, rank.point);
      const Mask previous_stays = comes_before(values, points, rank.value, rank.point);
      values_[i] = select(stays, values_[i], select(previous_stays, rank.value, values));
      points_[i] = select(stays, points_[i], select(previous_stays, rank.point, points));
      carried_value = turned_values, carried_point = turned_points;
    }
  }

  Floats values_[kParts];
  Ints points_[kParts];
  int wanted_;
  float least_;
  Ranked floor_, ceiling_;
};

// The whole block calls this. Between them, its teams' scan(top) offer each point once, in any order. Each
// team's take(mask, values, points) then gets the `count` best of those whose value is above `least`, best
// first. A count past the registers' room takes several scans.
template <class Scan, class Take>
YF_INLINE void choose_top_k(int32_t count, float least, Scan scan, Take take) {
  for (Ranked ceiling{kInfinity, -1}; count > 0; count -= TopK::kRoom) {
    TopK top(min(count, int32_t{TopK::kRoom}), least, ceiling);
    scan(top);
    top.merge_teams();
    top.hand_over(take);
    ceiling = top.floor();
    if (ceiling.point < 0) return;
  }
}

}  // namespace yf
