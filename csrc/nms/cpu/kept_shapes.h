// Kept's twin for the rules other than the IoU of upright boxes. A candidate runs down the bounds of the
// newest kept boxes a SIMD register at a time, and the rule is asked only where they meet. Older ones are in
// trees of falling size, which merge as the digits of a binary counter carry.
#pragma once

#include <vector>

#include "nms/cpu/indexed_list.h"

namespace yf::nms {

template <class Rule>
class KeptShapes {
 public:
  KeptShapes(const Context&, const Rule& rule, bool, int64_t capacity)
      : rule_(rule), may_need_trees_(capacity > 2 * kLongList) {}

  // Takes the next candidates, after which about `coming` more follow, and gives those that are kept.
  uint64_t feed(const Candidates<InputOf<Rule>>& block, int64_t coming) {
    uint64_t kept = 0;
    for (int i = 0; i < block.size; ++i) {
      const ShapeOf<Rule> shape = rule_.shape(block.boxes[i]);
      const Box bounds = rule_.bounds(shape);
      if (bounds_meet(bounds, bounds)) {
        if (is_suppressed(spread(shape), spread(bounds), block.groups[i])) continue;
        if (!trees_.empty() && trees_suppress(block.boxes[i], shape, block.groups[i])) continue;
        append(shape, bounds, block.groups[i]);
        if (may_need_trees_) boxes_.push_back(block.boxes[i]), groups_.push_back(block.groups[i]);
      }
      kept |= uint64_t{1} << i;
    }
    if (may_need_trees_ && size_ >= kLongList && coming > kLongList) plant_tree();
    return kept;
  }

 private:
  static constexpr int kLongList = 512;

  struct Tree {
    IndexedList<Rule> list;
    int64_t size;
  };

  struct Chunk {
    Corners<Floats> bounds = spread(Box{kNaN, kNaN, kNaN, kNaN});
    Ints groups{};
    ShapeOf<Rule, Floats> shapes{};
  };

  YF_INLINE bool is_suppressed(const ShapeOf<Rule, Floats>& shape, const Corners<Floats>& bounds,
                               int32_t group) const {
    for (const Chunk& chunk : chunks_) {
      const Mask near = bounds_meet(chunk.bounds, bounds) & (chunk.groups == group);
      if (any(near) && any(near & rule_.suppresses(chunk.shapes, shape))) return true;
    }
    return false;
  }

  __attribute__((noinline)) bool trees_suppress(const InputOf<Rule>& box, const ShapeOf<Rule>& shape,
                                                int32_t group) const {
    Needle<float> axis{};
    if constexpr (kIsRotated<Rule>) axis = needle(box);
    const auto outline = Outline<float>::of(rule_, shape);
    bool hit = false;
    for (size_t i = 0; i < trees_.size() && !hit; ++i) {
      const IndexedList<Rule>& list = trees_[i].list;
      list.tree.search(outline, &axis, group, [&](uint32_t leaf, uint32_t lanes) {
        hit = hit || lanes & lane_bits(rule_.suppresses(list.leaf(leaf), spread(shape)));
      });
    }
    return hit;
  }

  // Moves the newest boxes into a tree, with those of the trees that are not much larger.
  __attribute__((noinline)) void plant_tree() {
    int64_t size = std::exchange(size_, 0);
    chunks_.clear();
    for (; !trees_.empty() && 2 * trees_.back().size < 3 * size; trees_.pop_back())
      size += trees_.back().size;
    constexpr int64_t kColumns = sizeof(InputOf<Rule>) / sizeof(float);
    const Tensor boxes{{&boxes_.end()[-size], DType::kFloat32}, 2, {size, kColumns}, {kColumns, 1}};
    const Tensor groups{{&groups_.end()[-size], DType::kInt32}, 1, {size}, {1}};
    Device one_thread{Context{}};
    trees_.push_back({{one_thread, boxes, groups, rule_}, size});
  }

  YF_INLINE void append(const ShapeOf<Rule>& shape, const Box& bounds, int32_t group) {
    const int lane = size_++ % kLanes;
    if (lane == 0) chunks_.emplace_back();
    set_lane(chunks_.back().bounds, lane, bounds);
    set_lane(chunks_.back().groups, lane, group);
    set_lane(chunks_.back().shapes, lane, shape);
  }

  Rule rule_;
  bool may_need_trees_;
  int64_t size_ = 0;  // of the boxes in chunks
  std::vector<Chunk> chunks_;
  std::vector<Tree> trees_;
  std::vector<InputOf<Rule>> boxes_;  // all of them, to make trees from
  std::vector<int32_t> groups_;
};

}  // namespace yf::nms
