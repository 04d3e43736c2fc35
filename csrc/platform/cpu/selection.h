// Picking a few of many on a CPU. A branch on each vector would often be mispredicted, so what passes a test
// is packed into a buffer without one, and looked at later. cuda/selection.h is its twin.
#pragma once

#include <utility>

#include "platform/ranked.h"

namespace yf {

// Whether each_passing moves numbers to other lanes, or visits each vector right after its test.
constexpr bool kPacksPassing = true;

// Calls visit(numbers, mask), in order, with the numbers below `count` that test(first number, mask) passes.
// Each fills kCopies neighbouring lanes, and idle lanes hold 0.
template <int kCopies = 1, class Test, class Visit>
YF_INLINE void each_passing(int32_t count, Test test, Visit visit) {
  constexpr int kBuffer = 1024, kEach = kLanes / kCopies;
  int32_t passed[kBuffer + kLanes];
  for (int32_t first = 0; first < count;) {
    int held = 0;
    for (; first < count && held <= kBuffer; first += kLanes) {
      const uint32_t bits = lane_bits(test(first, first_lanes(count - first)));
      store_packed(passed + held, bits, lane_index() + first);
      held += count_bits(bits);
    }
    for (int i = 0; i < held; i += kEach) {
      const Ints numbers = load(passed + i, first_lanes(held - i));
      visit(kCopies == 1 ? numbers : permute_lanes(numbers, lane_index() / kCopies),
            first_lanes((held - i) * kCopies));
    }
  }
}

// Calls visit(places, mask) with the places of the marks above 0, in order and a full vector at a time; each
// place fills kCopies neighbouring lanes. Where marks are sparse, this spares work on idle lanes.
template <int kCopies = 1, class Visit>
YF_INLINE void pack_marked(const int32_t* marks, int32_t count, Visit visit) {
  const auto is_marked = [&](int32_t first, Mask mask) { return load(marks + first, mask) > 0; };
  each_passing<kCopies>(count, is_marked, visit);
}

// The best points so far, and those offered since they were chosen.
class BestPoints {
 public:
  static constexpr int kBuffer = 416, kRoom = 32;

  struct Vector {
    Floats values;
    Ints points;
  };

  int count = 0;
  alignas(4 * kLanes) float values[kBuffer + kLanes];
  alignas(4 * kLanes) int32_t points[kBuffer + kLanes];

  YF_INLINE void append(uint32_t bits, Floats more_values, Ints more_points) {
    const int at = count;
    count = at + count_bits(bits);
    store_packed(values + at, bits, more_values), store_packed(points + at, bits, more_points);
  }

  // Leaves the `wanted` best, in order. The points are dealt into piles; the piles' best set a bar that the
  // wanted ones reach, and that few others do.
  YF_INLINE void keep_best(int wanted) {
    const int piles = wanted <= 10 ? 16 : wanted <= 20 ? 32 : 64;
    if (count > piles + 8) {
      BestPoints tops;
      tops.count = piles;
      for (int pile = 0; pile < piles; pile += kLanes) {
        Vector top = at(pile);
        for (int i = pile + piles; i < count; i += piles) {
          const Vector next = at(i);
          const Mask wins =
              first_lanes(count - i) & comes_before(next.values, next.points, top.values, top.points);
          top = {select(wins, next.values, top.values), select(wins, next.points, top.points)};
        }
        memcpy(tops.values + pile, &top.values, sizeof(Floats));
        memcpy(tops.points + pile, &top.points, sizeof(Ints));
      }
      tops.sort(wanted);
      const Ranked bar{tops.values[wanted - 1], tops.points[wanted - 1]};
      const int all = std::exchange(count, 0);
      for (int i = 0; i < all; i += kLanes) {
        const Vector some = at(i);
        append(
            lane_bits(first_lanes(all - i) & !comes_before(bar.value, bar.point, some.values, some.points)),
            some.values, some.points);
      }
    }
    sort(wanted);
  }

 private:
  // Lanes past `count` hold rubbish.
  YF_INLINE Vector at(int first) const {
    Vector vector;
    memcpy(&vector.values, values + first, sizeof(Floats)),
        memcpy(&vector.points, points + first, sizeof(Ints));
    return vector;
  }

  // keep_best for a few: a point's place is the number of points before it.
  YF_INLINE void sort(int wanted) {
    Ranked sorted[kRoom + 1];  // the last takes all that are not wanted
    for (int first = 0; first < count; first += kLanes) {
      const Vector ours = at(first);
      Ints places = splat(0);
      for (int i = 0; i < count; ++i) places -= comes_before(values[i], points[i], ours.values, ours.points);
      places = select(first_lanes(count - first), min(places, kRoom), kRoom);
      for (int i = 0; i < kLanes; ++i) sorted[places[i]] = {values[first + i], points[first + i]};
    }
    count = min(count, wanted);
    for (int i = 0; i < count; ++i) values[i] = sorted[i].value, points[i] = sorted[i].point;
  }
};

class TopK {
 public:
  static constexpr int kRoom = BestPoints::kRoom;

  // Takes `wanted` points with a value above `least` that come after `ceiling`.
  YF_INLINE TopK(int wanted, float least, Ranked ceiling)
      : wanted_(wanted), floor_{least, -1}, ceiling_(ceiling) {}

  // What a point has to come before. Its point is -1 until `wanted` are known to be found.
  YF_INLINE Ranked floor() const { return floor_; }

  // Whether to skip working out the values of these lanes. Until there is a floor, asking costs more.
  YF_INLINE bool can_skip(Mask mask) const { return floor_.point >= 0 && !any(mask); }

  // It only sets them aside. Packing them here would make an address depend on the values, and later loads
  // wait for it.
  YF_INLINE void offer(Mask mask, Floats values, Ints points) {
    masks_[offered_] = lane_bits(mask), offers_[offered_++] = {values, points};
    if (offered_ == kOffers) finish();
  }

  // Call it after the last offer.
  __attribute__((noinline)) void finish() {
    for (int i = 0; i < offered_; ++i) {
      const Floats values = with_nan_first(offers_[i].values);
      list_.append(masks_[i] & lane_bits(is_between(ceiling_, values, offers_[i].points, floor_)), values,
                   offers_[i].points);
    }
    offered_ = 0;
    list_.keep_best(wanted_);
    if (list_.count == wanted_) floor_ = {list_.values[wanted_ - 1], list_.points[wanted_ - 1]};
  }

  // Calls take(mask, values, points), best first.
  template <class Take>
  YF_INLINE void hand_over(Take take) const {
    for (int i = 0; i < list_.count; i += kLanes) {
      const Mask mask = first_lanes(list_.count - i);
      take(mask, load(list_.values + i, mask), load(list_.points + i, mask));
    }
  }

 private:
  static constexpr int kOffers = (BestPoints::kBuffer - kRoom) / kLanes;

  int wanted_, offered_ = 0;
  BestPoints::Vector offers_[kOffers];
  Ranked floor_, ceiling_;
  uint32_t masks_[kOffers];
  BestPoints list_;
};

}  // namespace yf
