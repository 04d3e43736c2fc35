// nms and batched_nms: sort, then feed the boxes to Kept.
#include "nms_kept.h"
#include "nms_sort.h"

namespace yf::nms {
namespace {

// 32-bit numbers that are equal exactly where the groups are.
const int32_t* narrow_groups(Device& device, const Tensor& groups) {
  const int64_t count = groups.size[0];
  int32_t* narrow = device.scratch<int32_t>(count);
  bool fits = true;
  for (int64_t i = 0; i < count; ++i) {
    narrow[i] = static_cast<int32_t>(read_group(groups, i));
    fits &= narrow[i] == read_group(groups, i);
  }
  if (fits) return narrow;

  int64_t* sorted = device.scratch<int64_t>(count);
  for (int64_t i = 0; i < count; ++i) sorted[i] = read_group(groups, i);
  std::sort(sorted, sorted + count);
  for (int64_t i = 0; i < count; ++i) {
    narrow[i] = std::lower_bound(sorted, sorted + count, read_group(groups, i)) - sorted;
  }
  return narrow;
}

void make_keys(const Tensor& scores, Key* keys) {
  const Data data = scores.data;
  const int64_t count = scores.size[0], stride = scores.stride[0];
  for (int64_t i = 0; i < count; ++i) keys[i] = make_key(get(data, i * stride), i);
}

}  // namespace

int64_t keep_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, float iou_threshold, const Tensor& keep) {
  const int64_t count = scores.size[0];
  Device device(context);
  int64_t* keys = keep.as<int64_t>();  // indices are written over the keys that are done with
  Device::prepare(keys, count * sizeof(Key));
  make_keys(scores, keys);
  sort_keys(device, keys, count);
  const int32_t* narrow = groups ? narrow_groups(device, *groups) : nullptr;

  Kept kept(iou_threshold, groups.has_value());
  kept.expect(count, count);
  const Data data = boxes.data;
  const int64_t row_stride = boxes.stride[0], stride = boxes.stride[1];
  int64_t total = 0;
  for (int64_t first = 0; first < count; first += Kept::kBlock) {
    const int size = min(count - first, int64_t{Kept::kBlock});
    Box block[Kept::kBlock];
    int32_t block_groups[Kept::kBlock];
    for (int i = 0; i < size; ++i) {
      const int32_t index = id_of(keys[first + i]);
      block[i] = read_box(data, index * row_stride, stride);
      if (narrow) block_groups[i] = narrow[index];
    }
    for (uint64_t bits = kept.feed(block, block_groups, size); bits; bits &= bits - 1) {
      keys[total++] = id_of(keys[first + __builtin_ctzll(bits)]);
    }
  }
  return total;
}

}  // namespace yf::nms
