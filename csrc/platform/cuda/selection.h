// Picking a few of many on a GPU. cpu/selection.h says what each function does.
#pragma once

#include "platform/ranked.h"

namespace yf {

constexpr bool kPacksPassing = false;

template <class Test, class Visit>
YF_INLINE void each_passing(int32_t count, Test test, Visit visit) {
  for (int32_t first = 0; first < count; first += kLanes) {
    const Mask mask = test(first, first_lanes(count - first));
    if (any(mask)) visit(lane_index() + first, mask);
  }
}

template <int kCopies = 1, class Visit>
YF_INLINE void pack_marked(const int32_t* marks, int32_t count, Visit visit) {
  uint32_t bits = 0;
  for (int32_t next = 0; bits || next < count;) {
    Ints places = splat(0);
    int held = 0;
    while (held < kLanes && (bits || next < count)) {
      if (bits) {
        places = select((lane_index() & -kCopies) == held, next - kLanes + lowest_bit(bits), places);
        held += kCopies;
        bits &= bits - 1;
      } else {
        bits = lane_bits(load(marks + next, first_lanes(count - next)) > 0);
        next += kLanes;
      }
    }
    if (held) visit(places, first_lanes(held));
  }
}

// Each team keeps its best sorted, one a lane, and the block then merges them.
class TopK {
 public:
  static constexpr int kRoom = kLanes;

  YF_INLINE TopK(int wanted, float least, Ranked ceiling)
      : values_(least), points_(-1), wanted_(wanted), least_(least), floor_{least, -1}, ceiling_(ceiling) {}

  YF_INLINE Ranked floor() const { return floor_; }

  YF_INLINE bool can_skip(Mask mask) const { return !any(mask); }

  YF_INLINE void offer(Mask mask, Floats values, Ints points) {
    values = with_nan_first(values);
    mask = mask & is_between(ceiling_, values, points, floor_);
    if (!any(mask)) return;
    for (const int lane : SetLanes(mask)) insert({at_lane(values, lane), at_lane(points, lane)});
    floor_ = {at_lane(values_, wanted_ - 1), at_lane(points_, wanted_ - 1)};
  }

  // Leaves every team of the block with the best of all. A point's place is the number of points before it.
  YF_INLINE void finish() {
    YF_BLOCK_SHARED Ranked lists[kBlockTeams][kRoom], merged[kRoom];
    const int lane = lane_index();
    const Mask held = lane < wanted_;
    sync_teams();  // an earlier merge may still be read
    if (held) {
      lists[team_index()][lane] = {values_, points_};
      if (team_index() == 0) merged[lane] = {least_, -1};
    }
    sync_teams();
    if (held && points_ >= 0) {
      int place = 0;
      for (int i = 0; i < wanted_; ++i) {
        Ranked others[kBlockTeams];
        YF_UNROLL
        for (int team = 0; team < kBlockTeams; ++team) others[team] = lists[team][i];
        YF_UNROLL
        for (const Ranked other : others) place += comes_before(other.value, other.point, values_, points_);
      }
      if (place < wanted_) merged[place] = {values_, points_};
    }
    sync_teams();
    if (held) values_ = merged[lane].value, points_ = merged[lane].point;
    floor_ = merged[wanted_ - 1];
  }

  template <class Take>
  YF_INLINE void hand_over(Take take) const {
    take(first_lanes(wanted_) & (points_ >= 0), values_, points_);
  }

 private:
  YF_INLINE void insert(Ranked rank) {
    const Ints previous = (lane_index() + kLanes - 1) & (kLanes - 1);
    const Floats value = permute_lanes(values_, previous);
    const Ints point = permute_lanes(points_, previous);
    const Mask stays = comes_before(values_, points_, rank.value, rank.point);
    const Mask previous_stays = is_leader() | comes_before(value, point, rank.value, rank.point);
    values_ = select(stays, values_, select(previous_stays, rank.value, value));
    points_ = select(stays, points_, select(previous_stays, rank.point, point));
  }

  Floats values_;
  Ints points_;
  int wanted_;
  float least_;
  Ranked floor_, ceiling_;
};

}  // namespace yf
