// nms and batched_nms: sort, then feed the boxes to Kept.
#include "nms/cpu/kept.h"
#include "nms/cpu/sort.h"

namespace yf::nms {
namespace {

constexpr int64_t kCachedBoxes = 1 << 15;

// The groups, or other numbers that are equal exactly where those are, and that fit 32 bits.
Tensor narrow_groups(Device& device, const Tensor groups) {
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

}  // namespace

int64_t keep_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, float iou_threshold, const Tensor& keep) {
  const int64_t count = scores.size[0];
  Device device(context);
  int64_t* keys = keep.as<int64_t>();  // indices are written over the keys that are done with
  Device::prepare(keys, count * sizeof(Key));
  make_keys(device, scores, keys);
  sort_keys(device, keys, count);
  const Tensor narrow = groups ? narrow_groups(device, *groups) : Tensor{};

  const auto gather = [=, data = boxes.data, row = boxes.stride[0], stride = boxes.stride[1]](Block& block,
                                                                                              int64_t first) {
    const int size = block.size = clamp(count - first, int64_t{0}, int64_t{Block::kSize});
    const bool looks_ahead = count > kCachedBoxes && first + 2 * Block::kSize <= count;
    for (int i = 0; i < size; ++i) {
      const int32_t index = id_of(keys[first + i]);
      block.set(i, read_box(data, index * row, stride), narrow.dims ? read_group(narrow, index) : 0);
      if (!looks_ahead) continue;
      const int32_t later = id_of(keys[first + i + Block::kSize]);
      prefetch(data, later * row, 1, 1);
      if (narrow.dims) prefetch(narrow.data, later * narrow.stride[0], 1, 1);
    }
  };

  Kept kept(context, iou_threshold, groups.has_value(), count);
  Block blocks[2], *block = blocks, *next = blocks + 1;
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

}  // namespace yf::nms
