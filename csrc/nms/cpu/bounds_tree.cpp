#include "nms/cpu/bounds_tree.h"

#include <numeric>

#include "nms/cpu/sort.h"

namespace yf::nms {
namespace {

constexpr int kUnordered = 4 * kLanes;  // so few boxes are searched sooner than ordered

// A box's centre, and its half sides or its needle's tip.
typedef float Point __attribute__((vector_size(16)));

// Orders the boxes with the ids of keys[begin, end) as a k-d tree would: by the coordinate that varies most,
// and then each quarter in turn. The cuts fall between nodes.
void order_by_position(Device& device, const Point* points, Key* keys, int64_t begin, int64_t end) {
  if (begin / kLanes == (end - 1) / kLanes) return;
  Point low = Point{} + kInfinity, high = -low;
  for (int64_t i = begin; i < end; i += 1 + (end - begin) / 16)
    low = min(low, points[id_of(keys[i])]), high = max(high, points[id_of(keys[i])]);
  int axis = 0;
  for (int k = 1; k < 4; ++k) axis = (high - low)[k] > (high - low)[axis] ? k : axis;
  for (int64_t i = begin; i < end; ++i) keys[i] = make_key(points[id_of(keys[i])][axis], id_of(keys[i]));
  sort_keys(device, keys + begin, end - begin);
  int64_t part = kLanes;
  while (4 * part < end - begin) part *= 4;
  for (int64_t first = begin & -part; first < end; first += part)
    order_by_position(device, points, keys, max(begin, first), min(end, first + part));
}

// The boxes by group, then by size, then by position. Any order would give the same results.
std::vector<int32_t> in_spatial_order(Device& device, const Outline<float>* outlines,
                                      const std::vector<Needle<float>>& needles, const Tensor& groups,
                                      int32_t count) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (count <= kUnordered) return order;

  // A large box among small ones would stretch every node above it, so sizes are kept apart, in steps of 8
  // from 4 times the typical one. A float's bits are nearly its logarithm.
  const auto log_size = [&](int32_t i) {
    return int64_t{to_bits(abs((outlines[i].bounds.x2 - outlines[i].bounds.x1) +
                               (outlines[i].bounds.y2 - outlines[i].bounds.y1)))};
  };
  int64_t total = 0, finite = 0;
  for (int32_t i = 0; i < count; ++i) {
    if (log_size(i) < to_bits(kInfinity)) total += log_size(i), ++finite;
  }
  const int64_t typical = total / max(finite, int64_t{1}), kOctave = 1 << 23;
  std::vector<Key> keys(count);
  std::vector<Point> points(count);
  for (int32_t i = 0; i < count; ++i) {
    const int64_t size = clamp((log_size(i) - typical + kOctave) / (3 * kOctave), 0, 3);
    keys[i] = ((groups.dims ? read_group(groups, i) & 0xfffffff : 0) * 4 + size) << 32 | i;
    if (needles.empty()) {
      const auto& [x1, y1, x2, y2] = outlines[i].bounds;
      points[i] = Point{x1 + x2, y1 + y2, x2 - x1, y2 - y1};
    } else {
      const Needle<float>& own = needles[i];
      points[i] = Point{own.x, own.y, own.cos * own.half_length, own.sin * own.half_length};
    }
  }
  if (!std::is_sorted(keys.begin(), keys.end())) sort_keys(device, keys.data(), count);
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    while (end < count && keys[end] >> 32 == keys[begin] >> 32) ++end;
    order_by_position(device, points.data(), keys.data(), begin, end);
  }
  std::transform(keys.begin(), keys.end(), order.begin(), [](Key key) { return id_of(key); });
  return order;
}

// Sets a lane of `range` to cover these lanes of `parts`.
void cover(PointRange& range, int lane, const PointRange& parts, Mask chosen) {
  const auto along = [&](Floats middles, Floats radii, Floats& middle, Floats& radius) {
    const float low = min_lanes(select(chosen, middles - radii, kInfinity));
    const float high = max_lanes(select(chosen, middles + radii, -kInfinity));
    const bool known = !any(chosen & is_nan(middles + radii));
    set_lane(middle, lane, known ? 0.5f * (low + high) : kNaN);
    set_lane(radius, lane, 0.5f * (high - low) + 3e-7f * (abs(low) + abs(high)));
  };
  along(parts.x, parts.x_radius, range.x, range.x_radius);
  along(parts.y, parts.y_radius, range.y, range.y_radius);
}

}  // namespace

BoundsTree::BoundsTree(Device& device, const Outline<float>* outlines, std::vector<Needle<float>> needles,
                       Leeway leeway, const Tensor& groups, int32_t count)
    : needles_(std::move(needles)),
      leeway_(leeway),
      boxes_(in_spatial_order(device, outlines, needles_, groups, count)) {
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
    set_lane(leaf.outline, lane, outlines[boxes_[slot]]);
    set_lane(leaf.lowest_group, lane, group), set_lane(leaf.highest_group, lane, group);
  });
  while (levels_.back().size() > 1) {
    add_level(levels_.back().size(), [&](int64_t i, Node& node, int lane) {
      const Node& child = levels_.back()[i];
      const Mask used = lanes_of(child.present),
                 valid = used & bounds_meet(child.outline.bounds, child.outline.bounds);
      const auto least = [&](Floats x) { return min_lanes(select(valid, x, kInfinity)); };
      const auto around = [&](const Corners<Floats>& all) {
        return Box{least(all.x1), least(all.y1), -least(-all.x2), -least(-all.y2)};
      };
      set_lane(node.outline, lane, Outline<float>{around(child.outline.bounds), around(child.outline.sizes)});
      set_lane(node.lowest_group, lane, min_lanes(select(used, child.lowest_group, INT32_MAX)));
      set_lane(node.highest_group, lane, max_lanes(select(used, child.highest_group, INT32_MIN)));
    });
  }
  if (!needles_.empty()) add_needle_ranges();
}

void BoundsTree::add_needle_ranges() {
  for (const auto& level : levels_) needle_ranges_.emplace_back(level.size());
  for (size_t slot = 0; slot < boxes_.size(); ++slot) {
    const Needle<float>& own = needles_[boxes_[slot]];
    const int lane = slot % kLanes;
    const float known = is_bounded(lane_of(levels_[0][slot / kLanes].outline.bounds, lane)) ? 1.0f : kNaN;
    auto& [centres, tips] = needle_ranges_[0][slot / kLanes];
    set_lane(centres.x, lane, known * own.x), set_lane(centres.y, lane, own.y);
    set_lane(tips.x, lane, known * own.cos * own.half_length),
        set_lane(tips.y, lane, own.sin * own.half_length);
  }
  for (size_t level = 1; level < levels_.size(); ++level) {
    for (size_t i = 0; i < levels_[level - 1].size(); ++i) {
      const Node& child = levels_[level - 1][i];
      const Mask valid = lanes_of(child.present) & bounds_meet(child.outline.bounds, child.outline.bounds);
      auto& [centres, tips] = needle_ranges_[level][i / kLanes];
      cover(centres, i % kLanes, needle_ranges_[level - 1][i].centres, valid);
      cover(tips, i % kLanes, needle_ranges_[level - 1][i].tips, valid);
    }
  }
}

}  // namespace yf::nms
