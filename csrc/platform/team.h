// What a team does with its lanes, whichever lanes.h the build takes: cpu/ or cuda/.
#pragma once

#include "lanes.h"

namespace yf {

// The first `count` lanes.
YF_INLINE Mask first_lanes(int64_t count) {
  return lane_index() < static_cast<int32_t>(min(count, int64_t{kLanes}));
}

YF_INLINE bool any(Mask mask) { return lane_bits(mask) != 0; }

template <class V>
YF_INLINE auto sum_lanes(V x) {
  return fold_lanes(x, [](V a, V b) { return a + b; });
}
template <class V>
YF_INLINE auto max_lanes(V x) {
  return fold_lanes(x, [](V a, V b) { return max(a, b); });
}
template <class V>
YF_INLINE auto min_lanes(V x) {
  return fold_lanes(x, [](V a, V b) { return min(a, b); });
}

// `for (int lane : SetLanes(mask))` takes the whole team through the set lanes, lowest first.
class SetLanes {
 public:
  YF_INLINE explicit SetLanes(Mask mask) : bits_(lane_bits(mask)) {}
  YF_INLINE SetLanes begin() const { return *this; }
  YF_INLINE uint32_t end() const { return 0; }
  YF_INLINE bool operator!=(uint32_t end) const { return bits_ != end; }
  YF_INLINE int operator*() const { return lowest_bit(bits_); }
  YF_INLINE void operator++() { bits_ &= bits_ - 1; }

 private:
  uint32_t bits_;
};

// Calls visit(places, mask) with the places of the marks above 0, in order and a full vector at a time; each
// place fills kCopies neighbouring lanes. Where marks are sparse, this spares work on idle lanes.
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

}  // namespace yf
