#include "nms/cpu/bounds_tree.h"

#include "nms/cpu/sort.h"

namespace yf::nms {
namespace {

constexpr int kGroupBits = 11, kSizeBits = 2;

// Bit i of x becomes bit 2i.
uint64_t interleave_zeros(uint64_t x) {
  x = (x | x << 8) & 0x00ff00ff;
  x = (x | x << 4) & 0x0f0f0f0f;
  x = (x | x << 2) & 0x33333333;
  return (x | x << 1) & 0x55555555;
}

// The boxes by group, then by size, then along a Z-order curve. That runs over the ranks of the centres, not
// their values, so neither outliers nor the units matter. Any order would give the same results.
std::vector<int32_t> in_spatial_order(Device& device, const Box* bounds, const Tensor& groups,
                                      int32_t count) {
  const int id_bits = bit_width(count),
            axis_bits = min(min(id_bits, 16), (63 - kGroupBits - kSizeBits - id_bits) / 2);
  std::vector<Key> keys(count);
  std::vector<uint32_t> curve(count);
  for (int axis = 0; axis < 2; ++axis) {
    for (int32_t i = 0; i < count; ++i) {
      keys[i] = make_key(axis ? bounds[i].y1 + bounds[i].y2 : bounds[i].x1 + bounds[i].x2, i);
    }
    sort_keys(device, keys.data(), count);
    for (int32_t rank = 0; rank < count; ++rank) {
      curve[id_of(keys[rank])] |= interleave_zeros(rank >> (id_bits - axis_bits)) << axis;
    }
  }

  // A large box among small ones would stretch every node above it, so sizes are kept apart, in steps of 8
  // from 4 times the typical one. A float's bits are nearly its logarithm.
  const auto log_size = [&](int32_t i) {
    return int64_t{to_bits(abs((bounds[i].x2 - bounds[i].x1) + (bounds[i].y2 - bounds[i].y1)))};
  };
  int64_t total = 0, finite = 0;
  for (int32_t i = 0; i < count; ++i) {
    if (log_size(i) < to_bits(kInfinity)) total += log_size(i), ++finite;
  }
  const int64_t typical = total / max(finite, int64_t{1}), kOctave = 1 << 23;
  for (int32_t i = 0; i < count; ++i) {
    const int64_t size = clamp((log_size(i) - typical + kOctave) / (3 * kOctave), 0, (1 << kSizeBits) - 1);
    const int64_t group = groups.dims ? read_group(groups, i) & ((1 << kGroupBits) - 1) : 0;
    keys[i] = ((group << kSizeBits | size) << 2 * axis_bits | curve[i]) << id_bits | i;
  }
  sort_keys(device, keys.data(), count);
  std::vector<int32_t> order(count);
  for (int32_t slot = 0; slot < count; ++slot) order[slot] = keys[slot] & ((int64_t{1} << id_bits) - 1);
  return order;
}

}  // namespace

BoundsTree::BoundsTree(Device& device, const Box* bounds, const Tensor& groups, int32_t count)
    : boxes_(in_spatial_order(device, bounds, groups, count)) {
  // A level whose lane i, counted through its nodes, is described by set(i, node, lane).
  const auto add_level = [&](int64_t lanes, auto set) {
    std::vector<Node> level(ceil_div(lanes, kLanes));
    for (int64_t i = 0; i < lanes; ++i) {
      set(i, level[i / kLanes], i % kLanes);
      level[i / kLanes].present |= 1u << i % kLanes;
    }
    levels_.push_back(std::move(level));
  };
  add_level(count, [&](int64_t slot, Node& leaf, int lane) {
    const int32_t group = groups.dims ? read_group(groups, boxes_[slot]) : 0;
    set_lane(leaf.bounds, lane, bounds[boxes_[slot]]);
    set_lane(leaf.lowest_group, lane, group), set_lane(leaf.highest_group, lane, group);
  });
  while (levels_.back().size() > 1) {
    add_level(levels_.back().size(), [&](int64_t i, Node& node, int lane) {
      const Node& child = levels_.back()[i];
      const Mask used = lanes_of(child.present), valid = used & bounds_meet(child.bounds, child.bounds);
      const auto least = [&](Floats x) { return min_lanes(select(valid, x, kInfinity)); };
      const auto& [x1, y1, x2, y2] = child.bounds;
      set_lane(node.bounds, lane, Box{least(x1), least(y1), -least(-x2), -least(-y2)});
      set_lane(node.lowest_group, lane, min_lanes(select(used, child.lowest_group, INT32_MAX)));
      set_lane(node.highest_group, lane, max_lanes(select(used, child.highest_group, INT32_MIN)));
    });
  }
}

}  // namespace yf::nms
