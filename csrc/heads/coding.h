// What each head's box channels stand for.
#pragma once

#include "geometry/boxes.h"
#include "heads/views.h"

namespace yf {

constexpr float kMaxSizeLogit = 30.0f;

struct Cells {
  Floats column, row;
};

// Lane i has cell `first + steps[i]` of the level's grid. The steps stay within a task.
YF_INLINE Cells cells_from(const Level& level, int32_t first, Ints steps = lane_index()) {
  const Ints along = steps + first % level.columns;
  Ints down = truncate(to_float(along) * (1.0f / level.columns));  // off by at most 1
  down += select(along >= (down + 1) * level.columns, 1, select(along < down * level.columns, -1, splat(0)));
  return {to_float(along - down * level.columns), to_float(down + first / level.columns)};
}

// The cell that holds, or is nearest to, a finite position in cells.
template <class F>
YF_INLINE auto nearest_cell(F position, int32_t cells) {
  return truncate(clamp(position, 0.0f, to_float(cells - 1)));
}

// The four box channels of every head but YOLOv8.
struct Code {
  Floats x, y, w, h;
};

template <class Line>
YF_INLINE Code load_code(const Line& box, Mask mask) {
  return {box.load(0, mask), box.load(1, mask), box.load(2, mask), box.load(3, mask)};
}

YF_INLINE Floats size_factor(Floats logit) { return exp(min(logit, kMaxSizeLogit)); }

struct Size {
  float w, h;
};

// In pixels.
YF_INLINE Size anchor_size(const Head& head, int level, int anchor) {
  const float* size = head.anchors[head.levels[level].mask[anchor]];
  return {size[0], size[1]};
}

// A centre and a size.
using Centred = Code;

YF_INLINE Rectangles to_rectangles(const Centred& box) {
  return {centred(box.x, box.w), centred(box.y, box.h)};
}

YF_INLINE Centred in_pixels(const Head& head, const Centred& box) {
  return {box.x * head.width, box.y * head.height, box.w * head.width, box.h * head.height};
}

// YOLOv1, in units of the image.
YF_INLINE Floats v1_size(const Head& head, Floats output) {
  return head.predicts_sqrt ? output * output : output;
}

YF_INLINE Centred v1_box(const Head& head, const Cells& cells, const Code& output) {
  const Level& level = head.levels[0];
  return {(cells.column + output.x) / to_float(level.columns), (cells.row + output.y) / to_float(level.rows),
          v1_size(head, output.w), v1_size(head, output.h)};
}

// YOLOv2 and v3, in units of the image. An encoding holds offsets; a prediction holds their logits.
YF_INLINE Code with_offsets(const Code& logits) {
  return {sigmoid(logits.x), sigmoid(logits.y), logits.w, logits.h};
}

YF_INLINE Centred anchored_box(const Head& head, Place place, const Cells& cells, const Code& code) {
  const Level& level = head.levels[place.level];
  const Size anchor = anchor_size(head, place.level, place.anchor);
  return {(cells.column + code.x) / to_float(level.columns), (cells.row + code.y) / to_float(level.rows),
          anchor.w * size_factor(code.w) / head.width, anchor.h * size_factor(code.h) / head.height};
}

// YOLOv5: the centre in cells from its own cell's corner, and the size in the anchor's units.
YF_INLINE Centred v5_box(Size anchor, const Code& logits) {
  return {2.0f * sigmoid(logits.x) - 0.5f, 2.0f * sigmoid(logits.y) - 0.5f,
          square(2.0f * sigmoid(logits.w)) * anchor.w, square(2.0f * sigmoid(logits.h)) * anchor.h};
}

// YOLOX, in pixels.
YF_INLINE Centred yolox_box(float stride, const Cells& cells, const Code& output) {
  return {(output.x + cells.column) * stride, (output.y + cells.row) * stride, size_factor(output.w) * stride,
          size_factor(output.h) * stride};
}

// YOLOv8: one side's softmax over its bins, whose mean is the side's distance from the point, in cells.
struct Distance {
  Floats mean, peak, total;

  YF_INLINE Floats probability(Floats logit) const { return exp(logit - peak) * (1.0f / total); }
};

template <class Line>
YF_INLINE Distance v8_distance(const Head& head, const Line& box, int side, Mask mask) {
  const Line bins = box.moved(0, int64_t{side} * head.reg_max);
  Floats peak = bins.load(0, mask), total = splat(0.0f), moment = splat(0.0f);
  if (head.reg_max == 1) return {peak, peak, splat(1.0f)};
  for (int bin = 1; bin < head.reg_max; ++bin) peak = max(peak, bins.load(bin, mask));
  for (int bin = 0; bin < head.reg_max; ++bin) {
    const Floats weight = exp(bins.load(bin, mask) - peak);
    total += weight;
    moment = multiply_add(weight, splat(to_float(bin)), moment);
  }
  return {moment / total, peak, total};
}

// Sides are left, top, right and bottom. In cells.
YF_INLINE Floats v8_edge(const Cells& cells, int side, Floats distance) {
  const Floats centre = (side % 2 ? cells.row : cells.column) + 0.5f;
  return side < 2 ? centre - distance : centre + distance;
}

}  // namespace yf
