// How Soft-NMS finds a box's neighbours: the boxes in Z-order, under two levels of bounds that are a warp
// wide.
#pragma once

#include "nms/cuda/tile.h"

namespace yf::nms {

struct alignas(16) WholeBox : Box {};  // one load

// Boxes lie in slots. A leaf covers kLanes of those, and a branch kLanes leaves.
struct SoftTree {
  static constexpr int kBranchSlots = kLanes * kLanes;

  struct alignas(16) Node {
    Box bounds;
    int32_t lowest_group, highest_group;  // of their low bits
  };

  int32_t count;
  WholeBox* boxes;
  int64_t* groups;  // null if there are none
  Node *leaves, *branches;

  YF_INLINE static Node node_of(const SoftRule& rule, const Candidate<SoftRule>& box) {
    const auto group = static_cast<int32_t>(box.group);
    return {rule.bounds(box.shape), group, group};
  }

  YF_INLINE Candidate<SoftRule> operator[](int32_t slot) const {
    const WholeBox box = boxes[slot];
    return {box, groups ? groups[slot] : 0};
  }

  // A block of kBranchSlots threads makes a branch. Each gives the box of its slot, or past the end the last.
  YF_INLINE void fill(const SoftRule& rule, const Candidate<SoftRule>& own) const {
    __shared__ Node of_leaf[kLanes];
    const int64_t slot = int64_t{blockIdx.x} * kBranchSlots + threadIdx.x;
    if (slot < count) boxes[slot] = {own.shape};
    if (slot < count && groups) groups[slot] = own.group;
    Node leaf = around(node_of(rule, own));
    if (slot - lane_index() >= count) leaf.bounds.x1 = kNaN;
    if (is_leader()) leaves[slot / kLanes] = of_leaf[team_index()] = leaf;
    __syncthreads();
    if (team_index() > 0) return;
    const Node branch = around(of_leaf[lane_index()]);
    if (is_leader()) branches[blockIdx.x] = branch;
  }

  // The whole warp calls visit(first slot) for each leaf that `node` meets.
  template <class Visit>
  YF_INLINE void search(const Node& node, const Visit& visit) const {
    const auto meets = [&](const Node other) {
      return bounds_meet(other.bounds, node.bounds) & (other.lowest_group <= node.lowest_group) &
             (other.highest_group >= node.lowest_group);
    };
    const int32_t last = (count - 1) / kBranchSlots;
    for (int32_t first = 0; first <= last; first += kLanes) {
      const int32_t own = first + lane_index();
      for (const int branch : SetLanes(own <= last && (last == 0 || meets(branches[own])))) {
        const int32_t first_leaf = (first + branch) * kLanes;
        for (const int leaf : SetLanes(meets(leaves[first_leaf + lane_index()])))
          visit((first_leaf + leaf) * kLanes);
      }
    }
  }

 private:
  // The node around those of all lanes. Bounds with a NaN meet nothing, and are left out.
  YF_INLINE static Node around(const Node& node) {
    const auto least = [&](float x) {
      return min_lanes(bounds_meet(node.bounds, node.bounds) ? x : kInfinity);
    };
    const auto& [x1, y1, x2, y2] = node.bounds;
    return {{least(x1), least(y1), -least(-x2), -least(-y2)},
            min_lanes(node.lowest_group),
            max_lanes(node.highest_group)};
  }
};

// A float whose order is that of the slots: by group, by whether the box is huge, and along a Z-order curve
// over a sample of the boxes. Any order would give the same results. The whole warp must call it.
YF_INLINE float spatial_rank(const ListReader<SoftRule>& input, int32_t index) {
  const Box sample = input.read(input.scores.size[0] * lane_index() / kLanes).shape;
  const auto [box, group] = input.read(index);
  const bool finite = abs(area(sample)) < kInfinity;
  const int bits = input.groups.dims ? 11 : 14;
  const auto spread_cell = [&](float sampled, float position) {
    const float low = min_lanes(finite ? sampled : kInfinity),
                span = max_lanes(finite ? sampled : -kInfinity) - low;
    const float share = fminf(fmaxf((position - low) / span * 0.75f + 0.125f, 0.0f), 0.99f);
    uint32_t x = truncate(share * (1 << bits));
    x = (x | x << 8) & 0x00ff00ff;
    x = (x | x << 4) & 0x0f0f0f0f;
    x = (x | x << 2) & 0x33333333;
    return (x | x << 1) & 0x55555555;
  };
  const uint32_t curve = spread_cell(sample.x1 + sample.x2, box.x1 + box.x2) |
                         spread_cell(sample.y1 + sample.y2, box.y1 + box.y2) << 1;
  // A float's bits are nearly its logarithm.
  const auto log_area = [](const Box& any) { return to_bits(abs(area(any))) >> 8; };
  const bool huge = log_area(box) > sum_lanes(log_area(sample)) / kLanes + (5 << 15);
  return from_bits((1 << 29) + (((static_cast<uint32_t>(group) & 127) * 2 + huge) << 2 * bits | curve));
}

}  // namespace yf::nms
