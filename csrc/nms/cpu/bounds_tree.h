// A packed R-tree over the bounds of some boxes. A node holds a SIMD register of children, so one comparison
// tests them all, and a leaf holds a register of boxes. Boxes can be removed, and a search then passes over
// the subtrees that have none left. Soft-NMS, and NMS by any rule but the upright IoU, find their pairs with
// it.
#pragma once

#include <vector>

#include "nms/cpu/boxes.h"
#include "nms/cpu/leeway.h"

namespace yf::nms {

// What a rule says of a shape.
template <class F>
struct Outline {
  Corners<F> bounds, sizes;

  template <class Rule>
  YF_INLINE static Outline of(const Rule& rule, const ShapeOf<Rule, F>& shape) {
    return {rule.bounds(shape), size_range(rule, shape)};
  }

  YF_INLINE auto meets(const Outline& other) const {
    return bounds_meet(bounds, other.bounds) & bounds_meet(sizes, other.sizes);
  }
};

class BoundsTree {
 public:
  // Box i has outlines[i]; needles[i], unless there are none; and groups[i], unless `groups` has no
  // dimensions. There is one box at least.
  BoundsTree(Device& device, const Outline<float>* outlines, std::vector<Needle<float>> needles,
             Leeway leeway, const Tensor& groups, int32_t count);

  // Boxes lie in slots, with neighbours together. Slot s is lane s % kLanes of leaf s / kLanes.
  int32_t leaves() const { return levels_[0].size(); }
  int32_t box_in(int64_t slot) const { return boxes_[slot]; }

  // The lanes whose boxes have not been removed.
  uint32_t present(int32_t leaf) const { return levels_[0][leaf].present; }

  YF_INLINE void remove(uint32_t leaf, uint32_t lanes) {
    for (auto& level : levels_) {
      if (level[leaf].present &= ~lanes) return;
      lanes = 1u << leaf % kLanes, leaf /= kLanes;
    }
  }

  // Calls visit(leaf, lanes) for the boxes that are present, of this group, whose outlines meet this and that
  // are in reach of the needle, if there is one. `visit` may remove them.
  template <class Visit>
  YF_INLINE void search(const Outline<float>& box, const Needle<float>* needle, int32_t group,
                        const Visit& visit) const {
    const Outline<Floats> outline = spread(box);
    const bool by_needle = needle && !needles_.empty() && is_bounded(box.bounds);
    struct {
      uint32_t level, node;
    } stack[kMostLevels * kLanes];
    stack[0] = {static_cast<uint32_t>(levels_.size() - 1), 0};
    for (int size = 1; size > 0;) {
      const auto [level, number] = stack[--size];
      const Node& node = levels_[level][number];
      uint32_t lanes = node.present & lane_bits(node.outline.meets(outline) & (node.lowest_group <= group) &
                                                (node.highest_group >= group));
      if (by_needle) lanes &= ~lane_bits(needle_ranges_[level][number].out_of_reach(*needle, leeway_));
      if (level > 0) {
        for (; lanes; lanes &= lanes - 1) stack[size++] = {level - 1, number * kLanes + lowest_bit(lanes)};
      } else if (lanes) {
        visit(number, lanes);
      }
    }
  }

  // The same around one of its own boxes.
  template <class Visit>
  YF_INLINE void search(uint32_t slot, const Visit& visit) const {
    const Node& home = levels_[0][slot / kLanes];
    search(lane_of(home.outline, slot % kLanes), needles_.empty() ? nullptr : &needles_[boxes_[slot]],
           home.lowest_group[slot % kLanes], visit);
  }

 private:
  static constexpr int kMostLevels = 16;  // for 2^31 boxes and 4 lanes

  struct Node {
    Outline<Floats> outline;
    Ints lowest_group, highest_group;
    uint32_t present;
  };

  // A rule gives infinite bounds where its formula cannot be trusted, and then neither can a needle.
  static bool is_bounded(const Box& box) { return box.x2 < kInfinity; }

  void add_needle_ranges();

  std::vector<Needle<float>> needles_;
  Leeway leeway_;
  std::vector<int32_t> boxes_;
  std::vector<std::vector<Node>> levels_;                // the leaves first
  std::vector<std::vector<NeedleRange>> needle_ranges_;  // one for each node, if there are needles
};

}  // namespace yf::nms
