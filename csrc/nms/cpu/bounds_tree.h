// A packed R-tree over the bounds of all of a list's boxes. A node holds a SIMD register of children, so one
// comparison tests them all, and a leaf holds a register of boxes. Boxes can be removed, and a search then
// passes over the subtrees that have none left. Rotated NMS and Soft-NMS find their pairs with it.
#pragma once

#include <vector>

#include "device.h"
#include "nms/cpu/boxes.h"

namespace yf::nms {

class BoundsTree {
 public:
  // Box i has bounds[i], and groups[i] unless `groups` has no dimensions. There is one box at least.
  BoundsTree(Device& device, const Box* bounds, const Tensor& groups, int32_t count);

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

  // Calls visit(leaf, lanes) for the boxes that are present, of the same group as the one in `slot`, and
  // whose bounds meet its own. `visit` may remove them.
  template <class Visit>
  YF_INLINE void search(uint32_t slot, const Visit& visit) const {
    const Node& home = levels_[0][slot / kLanes];
    const Corners<Floats> bounds = spread(lane_of(home.bounds, slot % kLanes));
    const int32_t group = home.lowest_group[slot % kLanes];
    struct {
      uint32_t level, node;
    } stack[kMostLevels * kLanes];
    stack[0] = {static_cast<uint32_t>(levels_.size() - 1), 0};
    for (int size = 1; size > 0;) {
      const auto [level, number] = stack[--size];
      const Node& node = levels_[level][number];
      uint32_t lanes = node.present & lane_bits(bounds_meet(node.bounds, bounds) &
                                                (node.lowest_group <= group) & (node.highest_group >= group));
      if (level > 0) {
        for (; lanes; lanes &= lanes - 1) stack[size++] = {level - 1, number * kLanes + lowest_bit(lanes)};
      } else if (lanes) {
        visit(number, lanes);
      }
    }
  }

 private:
  static constexpr int kMostLevels = 16;  // for 2^31 boxes and 4 lanes

  struct Node {
    Corners<Floats> bounds;
    Ints lowest_group, highest_group;
    uint32_t present;
  };

  std::vector<int32_t> boxes_;
  std::vector<std::vector<Node>> levels_;  // the leaves first
};

}  // namespace yf::nms
