// What a team does with its lanes, whichever lanes.h the build takes: cpu/ or cuda/.
#pragma once

#include "elements.h"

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

}  // namespace yf
