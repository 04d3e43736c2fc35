// The order in which a top k takes points.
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

YF_INLINE Mask is_between(Ranked first, Floats values, Ints points, Ranked last) {
  return comes_before(values, points, last.value, last.point) &
         comes_before(first.value, first.point, values, points);
}

}  // namespace yf
