// What the heads' box codings share: cells of a grid, and boxes by centre and size.
#pragma once

#include "geometry/boxes.h"
#include "heads/views.h"

namespace yf {

constexpr float kMaxSizeLogit = 30.0f;

struct Cells {
  Floats column, row;
};

// Lane i has the cell that is steps[i] cells after `first`, row by row. The steps stay within a task.
YF_INLINE Cells cells_from(const Head& head, Place first, Ints steps) {
  const Level& level = head.levels[first.level];
  const Ints along = steps + first.column;
  Ints down = truncate(to_float(along) * (1.0f / level.columns));  // off by at most 1
  down += select(along >= (down + 1) * level.columns, 1, select(along < down * level.columns, -1, splat(0)));
  return {to_float(along - down * level.columns), to_float(down + first.row)};
}

YF_INLINE Cells in_every_lane(Place place) {
  return {splat(to_float(place.column)), splat(to_float(place.row))};
}

// The cell that holds, or is nearest to, a finite position in cells.
template <class F>
YF_INLINE auto nearest_cell(F position, int32_t cells) {
  return truncate(clamp(position, 0.0f, to_float(cells - 1)));
}

// Four box channels, whatever they stand for.
struct Code {
  Floats x, y, w, h;
};

template <class Line>
YF_INLINE Code load_code(const Line& box, Mask mask, int64_t first = 0) {
  Floats x[4];
  box.load_batch(first, mask, x);
  return {x[0], x[1], x[2], x[3]};
}

YF_INLINE Floats size_factor(Floats logit) { return exp(min(logit, kMaxSizeLogit)); }

// A centre and a size.
using Centred = Code;

YF_INLINE Rectangles to_rectangles(const Centred& box) {
  return {centred(box.x, box.w), centred(box.y, box.h)};
}

YF_INLINE Centred in_pixels(const Head& head, const Centred& box) {
  return {box.x * head.width, box.y * head.height, box.w * head.width, box.h * head.height};
}

}  // namespace yf
