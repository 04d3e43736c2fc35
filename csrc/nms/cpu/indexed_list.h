// A list's boxes as a rule's shapes, laid out in the slots of a BoundsTree.
#pragma once

#include "nms/cpu/bounds_tree.h"

namespace yf::nms {

// The groups, or other numbers that are equal exactly where those are, and that fit 32 bits. Without groups,
// a tensor of no dimensions.
Tensor narrow_groups(Device& device, const std::optional<Tensor>& groups);

template <class Rule>
constexpr bool kIsRotated = std::is_same_v<InputOf<Rule>, Rotated>;

template <class Rule>
class IndexedList {
 public:
  // There is one box at least.
  IndexedList(Device& device, const Tensor& boxes, const std::optional<Tensor>& groups, const Rule& rule)
      : tree(index(device, boxes, groups, rule)), leaves_(tree.leaves()) {
    for (int32_t leaf = 0; leaf < tree.leaves(); ++leaf) {
      leaves_[leaf] = rule.shape(read(boxes, leaf * kLanes, [&](int32_t slot) { return tree.box_in(slot); }));
    }
  }

  BoundsTree tree;

  YF_INLINE const ShapeOf<Rule, Floats>& leaf(int32_t number) const { return leaves_[number]; }
  YF_INLINE ShapeOf<Rule, Floats> in_every_lane(uint32_t slot) const {
    return spread(lane_of(leaves_[slot / kLanes], slot % kLanes));
  }

 private:
  // Rows row_of(first), row_of(first + 1) and so on.
  template <class RowOf>
  YF_INLINE static InputOf<Rule, Floats> read(const Tensor& boxes, int32_t first, RowOf row_of) {
    InputOf<Rule, Floats> inputs{};
    for (int lane = 0; lane < min(boxes.size[0] - first, int64_t{kLanes}); ++lane) {
      set_lane(inputs, lane,
               read_box<InputOf<Rule>>(boxes.data, row_of(first + lane) * boxes.stride[0], boxes.stride[1]));
    }
    return inputs;
  }

  static BoundsTree index(Device& device, const Tensor& boxes, const std::optional<Tensor>& groups,
                          const Rule& rule) {
    const int64_t count = boxes.size[0];
    const auto in_order = [](int32_t row) { return row; };
    std::vector<Outline<float>> outlines(count + kLanes);
    int64_t thin = 0;
    for (int64_t first = 0; first < count; first += kLanes) {
      const auto inputs = read(boxes, first, in_order);
      const auto some = Outline<Floats>::of(rule, rule.shape(inputs));
      for (int lane = 0; lane < kLanes; ++lane) outlines[first + lane] = lane_of(some, lane);
      if constexpr (kIsRotated<Rule>)
        thin += count_bits(lane_bits(max(inputs.w, inputs.h) > 8.0f * min(inputs.w, inputs.h)));
    }
    std::vector<Needle<float>> needles;
    Leeway reach{};
    if constexpr (kIsRotated<Rule>) {
      // Needles pay once the pairs of thin boxes far outnumber the boxes.
      if (thin * thin > 64 * count) needles.resize(count + kLanes), reach = leeway(rule);
      for (int64_t first = 0; first < count && !needles.empty(); first += kLanes) {
        const Needle<Floats> some = needle(read(boxes, first, in_order));
        for (int lane = 0; lane < kLanes; ++lane) needles[first + lane] = lane_of(some, lane);
      }
    }
    return BoundsTree(device, outlines.data(), std::move(needles), reach, narrow_groups(device, groups),
                      count);
  }

  std::vector<ShapeOf<Rule, Floats>> leaves_;
};

}  // namespace yf::nms
