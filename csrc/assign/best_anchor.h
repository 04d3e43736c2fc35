// The assignment of YOLOv2 and v3: an object claims the slot (a predicted box) of its best anchor at its
// cell.
#pragma once

#include "heads/darknet/head.h"
#include "loss/objects.h"

namespace yf {

// The first anchor of highest IoU with this size in pixels, centre on centre.
YF_INLINE int best_anchor(const Darknet& head, float w, float h) {
  int best = 0;
  float highest = 0.0f;
  for (int i = 0; i < head.anchor_count; ++i) {
    const Rectangle<float> anchor{cornered(0.0f, head.anchors[i].w), cornered(0.0f, head.anchors[i].h)};
    const float iou = overlap(Rectangle<float>{cornered(0.0f, w), cornered(0.0f, h)}, anchor).iou;
    best = iou > highest ? i : best;
    highest = max(highest, iou);
  }
  return best;
}

// Calls visit(place) for the object's cell on every level that has its best anchor.
template <class Visit>
YF_INLINE void each_slot_of(const Darknet& head, const Object& object, Visit visit) {
  const int best = best_anchor(head, object.w * head.width, object.h * head.height);
  for (int i = 0; i < head.level_count; ++i) {
    const Level& level = head.levels[i];
    int found = -1;
    for (int anchor = 0; anchor < level.anchors; ++anchor)
      found = head.masks[i][anchor] == best ? anchor : found;
    if (found < 0) continue;
    visit(Place{object.image, i, found, nearest_cell(object.y * to_float(level.rows), level.rows),
                nearest_cell(object.x * to_float(level.columns), level.columns)});
  }
}

// Each slot's claims form a chain, in no stated order.
struct Slots {
  Objects objects;
  int32_t* chains = nullptr;  // by slot: a link
  int32_t* nexts = nullptr;   // by level and row: a link
  const Node* tree = nullptr;

  YF_INLINE int32_t* next(int level) const { return nexts + int64_t{level} * objects.count; }

  YF_INLINE void claim(const Darknet& head, int32_t row, const Object& object) const {
    each_slot_of(head, object, [&](Place place) {
      int32_t& earlier = next(place.level)[row];
      earlier = atomic_exchange(chains + head.box_in_batch(place), row + 1);
      if (earlier) atomic_add(objects.status + kDropped, 1);
    });
  }

  // The link of each chain's last row, which sets the box.
  YF_INLINE Ints winners(int level, Ints links) const {
    Ints last = links;
    while (any(links > 0)) {
      links = gather(next(level), links - 1, links > 0);
      last = max(last, links);
    }
    return last;
  }

  // Calls visit(class) for each class that is 1 in the slot's label. Logistic classes add up over the chain;
  // a softmax, and so each group of a tree, takes the last row that has a class in it.
  template <class Visit>
  YF_INLINE void each_label(const Darknet& head, int level, int32_t chain, int32_t winner,
                            Visit visit) const {
    for (int32_t link = chain; link; link = next(level)[link - 1]) {
      if (head.softmax && !tree && link != winner) continue;
      for (int32_t node = objects.label[link - 1]; node >= 0; node = tree ? tree[node].parent : -1) {
        if (!tree || link == winner || !is_overruled(level, chain, link, tree[node])) visit(node);
      }
    }
  }

  YF_INLINE bool is_overruled(int level, int32_t chain, int32_t link, const Node& group) const {
    for (int32_t other = chain; other; other = next(level)[other - 1]) {
      if (other <= link) continue;
      int32_t node = objects.label[other - 1];
      while (node >= group.end) node = tree[node].parent;  // parents come before their children
      if (node >= group.begin) return true;
    }
    return false;
  }
};

// Reads the rows and chains them. With `groups`, also groups the objects by image.
Slots claim_slots(Device& device, const Darknet& head, const Tensor& rows, Groups* groups);

}  // namespace yf
