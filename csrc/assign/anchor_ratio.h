// YOLOv5's assignment. An object matches each anchor whose sides are within anchor_threshold times its own,
// at its cell and at the two nearest neighbours. Each such match is an entry, and a slot (a predicted box)
// can have several.
#pragma once

#include "heads/v5/head.h"
#include "loss/objects.h"

namespace yf {

YF_INLINE Size anchor_in_cells(const V5& head, Place place) {
  const Size size = head.anchor_size(place.level, place.anchor);
  return {size.w / head.levels[place.level].stride, size.h / head.levels[place.level].stride};
}

YF_INLINE Centred in_cells(const Level& level, const Centred& box) {
  const float columns = to_float(level.columns), rows = to_float(level.rows);
  return {box.x * columns, box.y * rows, box.w * columns, box.h * rows};
}

// Each slot's entries form a chain, whose order is the same in every run. An entry's link is
// row * kSteps + step + 1.
struct Entries {
  static constexpr int kSteps = 5;  // the object's own cell, then its left, upper, right and lower neighbours

  Objects objects;
  int32_t* chains;  // by slot
  int32_t* counts;  // by level
  int32_t* nexts;   // by level, anchor and link
  int32_t first_anchor[kMaxLevels + 1];

  // The cell, numbered row by row, at which a box in cells has its entry of this step, if it has one.
  YF_INLINE static Ints cell(const Level& level, const Centred& box, int step) {
    const Floats x = box.x + (step == 1 ? -0.5f : step == 3 ? 0.5f : 0.0f);
    const Floats y = box.y + (step == 2 ? -0.5f : step == 4 ? 0.5f : 0.0f);
    return nearest_cell(y, level.rows) * level.columns + nearest_cell(x, level.columns);
  }

  // The first slot of one of the head's anchors, counted through all levels.
  YF_INLINE Place place_of(int32_t image, int32_t anchor) const {
    int level = 0;
    while (anchor >= first_anchor[level + 1]) ++level;
    return {image, level, anchor - first_anchor[level], 0, 0};
  }

  YF_INLINE int32_t* next(Place place) const {
    return nexts + int64_t{first_anchor[place.level] + place.anchor} * kSteps * objects.count;
  }
};

// Reads the rows and chains their entries.
Entries find_entries(Device& device, const V5& head, const Tensor& rows);

}  // namespace yf
