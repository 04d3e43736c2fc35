// What tells a dense target from one of another layout or unit; yolo_fast/reference/encoding_checks.py has
// the reasons. A loss reads NaN as the objectness of a cell that fails, and Python then finds the cell.
#pragma once

#include "loss/passes.h"

namespace yf {

constexpr float kEmptyAtMost = 0.5f;

// On the CPU a failed forward pass has raised, so backward need not check again.
template <class Acc>
constexpr bool kChecksEncoding = Acc::kForward || !Device::kCanPeek;

// The highest of `highest` and a cell's first `count` values, in some lane. A negative one counts
// as infinite, since it is no more a probability.
YF_INLINE Floats highest_of(const Cursor& cell, int32_t count, Floats highest) {
  for (int32_t first = 0; first < count; first += kLanes) {
    const Floats values = cell.load(first, first_lanes(count - first));
    highest = max(highest, select(values < 0.0f, kInfinity, values));
  }
  return highest;
}

YF_INLINE bool has_a_class(const Cursor& classes, int32_t count) {
  const Floats highest = highest_of(classes, count, splat(0.0f));
  return any(highest > 0.0f) && !any(highest > 1.0f);
}

YF_INLINE Mask is_objectness(Floats objectness, Floats x) {
  return (objectness == 1.0f) | ((objectness > 0.0f) & (objectness < 1.0f) & (x != 1.0f));
}

}  // namespace yf
