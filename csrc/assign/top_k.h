// The k best of a stream of points. Each device has a TopK of its own, and all choose the same points.
#pragma once

#include "selection.h"

namespace yf {

// The whole block calls this. Between them, its teams' scan(top) offer each point once, in any order. Each
// team's take(mask, values, points) then gets the `count` best of those whose value is above `least`, best
// first. A count past a TopK's room takes several scans.
template <class Scan, class Take>
YF_INLINE void choose_top_k(int32_t count, float least, Scan scan, Take take) {
  for (Ranked ceiling{kInfinity, -1}; count > 0; count -= TopK::kRoom) {
    TopK top(min(count, int32_t{TopK::kRoom}), least, ceiling);
    scan(top);
    top.finish();
    top.hand_over(take);
    ceiling = top.floor();
    if (ceiling.point < 0) return;
  }
}

}  // namespace yf
