// NMS on one list: sort the keys, and suppress in their order. Reading a box, testing it and writing its
// index are one pass, and a spatial index finds the pairs, so time and memory are linear in the boxes.
#include "nms/cpu/indexed_list.h"
#include "nms/cpu/kept.h"
#include "nms/cpu/sort.h"

namespace yf::nms {
namespace {

constexpr int64_t kCachedBoxes = 1 << 15;

void make_keys(Device& device, const Tensor& scores, Key* keys) {
  constexpr int64_t kPiece = 1024;
  const int64_t count = scores.size[0], stride = scores.stride[0];
  device.each(ceil_div(count, kPiece), kPiece / 4, [=, data = scores.data](int64_t piece) {
    const int64_t first = piece * kPiece, size = min(count - first, kPiece);
    float values[kPiece];
    for (int64_t i = 0; i < size; i += kLanes) {
      store(values + i, splat(-1), load(data, (first + i) * stride, stride, first_lanes(size - i)));
    }
    for (int64_t i = 0; i < size; ++i) keys[first + i] = make_key(values[i], first + i);
  });
}

// Each of these writes the kept indices over the sorted keys that it is done with, and gives their number.

// The boxes are fed to Kept, a block at a time, and tested against those kept before.
int64_t suppress_upright(const Context& context, const Tensor& boxes, const std::optional<Tensor>& groups,
                         const IouRule& rule, Key* keys) {
  const int64_t count = boxes.size[0];
  Device device(context);
  const Tensor narrow = narrow_groups(device, groups);
  const auto gather = [=, data = boxes.data, row = boxes.stride[0], stride = boxes.stride[1]](
                          Candidates<Box>& block, int64_t first) {
    const int size = clamp(count - first, int64_t{0}, int64_t{Block::kSize});
    const auto index = [&](int i) { return id_of(keys[first + i]); };
    block.resize(size);
    for (int i = 0; i < size; ++i) block.boxes[i] = read_box(data, index(i) * row, stride);
    if (narrow.dims) {
      for (int i = 0; i < size; ++i) block.groups[i] = read_group(narrow, index(i));
    } else {
      memset(block.groups, 0, sizeof block.groups);
    }
    if (count <= kCachedBoxes || first + 2 * Block::kSize > count) return;
    for (int i = Block::kSize; i < 2 * Block::kSize; ++i) {
      prefetch(data, index(i) * row, 1, 1);
      if (narrow.dims) prefetch(narrow.data, index(i) * narrow.stride[0], 1, 1);
    }
  };

  Kept kept(context, rule, groups.has_value(), count);
  Candidates<Box> blocks[2], *block = blocks, *next = blocks + 1;
  int64_t total = 0;
  gather(*block, 0);
  for (int64_t first = 0; first < count; first += Block::kSize, std::swap(block, next)) {
    gather(*next, first + Block::kSize);
    for (uint64_t bits = kept.feed(*block, count - first - block->size, next); bits; bits &= bits - 1) {
      keys[total++] = id_of(keys[first + __builtin_ctzll(bits)]);
    }
  }
  return total;
}

// All boxes go into a tree, and each in turn removes from it those that it suppresses.
template <class Rule>
int64_t suppress_rotated(Device& device, const Tensor& boxes, const std::optional<Tensor>& groups,
                         const Rule& rule, bool greedy, Key* keys) {
  const int32_t count = boxes.size[0];
  IndexedList list(device, boxes, groups, rule);
  BoundsTree& tree = list.tree;
  std::vector<uint32_t> slots(count);
  for (int32_t slot = 0; slot < count; ++slot) slots[tree.box_in(slot)] = slot;

  int64_t total = 0;
  for (int32_t rank = 0; rank < count; ++rank) {
    const int32_t index = id_of(keys[rank]);
    const uint32_t slot = slots[index], lane = 1u << slot % kLanes;
    if (tree.present(slot / kLanes) & lane) {
      keys[total++] = index;
      tree.remove(slot / kLanes, lane);
    } else if (greedy) {
      continue;
    }
    const auto shape = list.in_every_lane(slot);
    tree.search(slot, [&](uint32_t leaf, uint32_t lanes) {
      tree.remove(leaf, lanes & lane_bits(rule.suppresses(shape, list.leaf(leaf))));
    });
  }
  return total;
}

}  // namespace

Tensor narrow_groups(Device& device, const std::optional<Tensor>& given) {
  if (!given) return {};
  const Tensor groups = *given;
  const int64_t count = groups.size[0];
  uint64_t spread = 0;
  for (int64_t i = 0; i < count; ++i) spread |= read_group(groups, i) + (uint64_t{1} << 31);
  if (spread >> 32 == 0) return groups;

  int64_t* sorted = device.scratch<int64_t>(count);
  for (int64_t i = 0; i < count; ++i) sorted[i] = read_group(groups, i);
  std::sort(sorted, sorted + count);
  int32_t* places = device.scratch<int32_t>(count);
  for (int64_t i = 0; i < count; ++i) {
    places[i] = std::lower_bound(sorted, sorted + count, read_group(groups, i)) - sorted;
  }
  return {{places, DType::kInt32}, 1, {count}, {1}};
}

int64_t keep_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, const RuleOptions& options, bool greedy,
                  const Tensor& keep) {
  const int64_t count = scores.size[0];
  if (count == 0) return 0;
  Device device(context);
  Key* keys = keep.as<Key>();
  Device::prepare(keys, count * sizeof(Key));
  make_keys(device, scores, keys);
  sort_keys(device, keys, count);
  if (!is_rotated(boxes)) return suppress_upright(context, boxes, groups, IouRule{options.threshold}, keys);
  return with_rule<Rotated>(
      options, [&](const auto& rule) { return suppress_rotated(device, boxes, groups, rule, greedy, keys); });
}

}  // namespace yf::nms
