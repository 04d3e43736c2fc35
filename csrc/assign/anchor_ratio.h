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
  Groups groups;
  int32_t* chains;  // by slot
  int32_t* counts;  // by level
  int32_t* nexts;   // by level, anchor and link
  int32_t first_anchor[kMaxLevels + 1], anchors;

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

// Whether a centre this many cells from an edge of the grid also counts for the next cell towards that edge.
YF_INLINE Mask reaches_neighbour(Floats from_edge) {
  return (from_edge > 1.0f) & (from_edge - to_float(truncate(from_edge)) < 0.5f);
}

// Tasks run through images and anchors. One team chains all of an image's entries for one anchor, an object
// per lane, which fixes their order.
YF_INLINE void chain_entries(const V5& head, const Entries& entries, int64_t task) {
  const auto image = static_cast<int32_t>(task / entries.anchors);
  const Place place = entries.place_of(image, static_cast<int32_t>(task - int64_t{image} * entries.anchors));
  const Groups& groups = entries.groups;
  const Level& level = head.levels[place.level];
  const Size anchor = anchor_in_cells(head, place);
  int32_t *chains = entries.chains + head.box_in_batch(place), *next = entries.next(place);
  const int64_t begin = groups.begin(place.image);
  int32_t found = 0;
  for (int32_t first = 0, count = groups.counts[place.image]; first < count; first += kLanes) {
    const Mask present = first_lanes(count - first);
    const Ints rows = load(groups.rows + begin + first, present);
    const Centred box = in_cells(level, groups.boxes(begin + first, present));
    const Floats ratio =
        max(max(box.w / anchor.w, anchor.w / box.w), max(box.h / anchor.h, anchor.h / box.h));
    const Mask fits = present & (ratio < head.anchor_threshold);
    if (!any(fits)) continue;
    const auto also = [&](Floats from_edge) -> Mask { return fits & reaches_neighbour(from_edge); };
    const Mask has_entry[] = {fits, also(box.x), also(box.y), also(to_float(level.columns) - box.x),
                              also(to_float(level.rows) - box.y)};
    const Ints entry = rows * Entries::kSteps;
    Ints earlier[Entries::kSteps];
    YF_UNROLL
    for (int step = 0; step < Entries::kSteps; ++step) {
      earlier[step] =
          exchange_in_order(chains, Entries::cell(level, box, step), has_entry[step], entry + step + 1);
    }
    YF_UNROLL
    for (int step = 0; step < Entries::kSteps; ++step) {  // a loop of its own, so that a GPU waits only once
      each_lane(has_entry[step], [&](int lane) { next[own(entry, lane) + step] = own(earlier[step], lane); });
      found += count_bits(lane_bits(has_entry[step]));
    }
  }
  if (found && is_leader()) atomic_add(entries.counts + place.level, found);
}

// Reads the rows. The chains stay empty until chain_entries has run.
Entries prepare_entries(Device& device, const V5& head, const Tensor& rows);

void chain_all_entries(Device& device, const V5& head, const Entries& entries);

}  // namespace yf
