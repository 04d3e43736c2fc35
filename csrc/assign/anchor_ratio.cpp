#include "assign/anchor_ratio.h"

namespace yf {

Entries prepare_entries(Device& device, const V5& head, const Tensor& rows) {
  const auto [status, image_counts, chains, counts] =
      zeroed(device, int{kStatusSize}, ImageCounts::size(head), int64_t{head.batch} * head.boxes, kMaxLevels);
  const auto [objects, groups] = read_groups(device, head, rows, status, image_counts);
  Entries entries{objects, groups, chains, counts, nullptr, {}, 0};
  for (int i = 0; i < head.level_count; ++i)
    entries.first_anchor[i + 1] = entries.anchors += head.levels[i].anchors;
  entries.nexts = device.scratch<int32_t>(int64_t{entries.anchors} * Entries::kSteps * objects.count);
  return entries;
}

void chain_all_entries(Device& device, const V5& head, const Entries& entries) {
  device.teams(
      int64_t{head.batch} * entries.anchors, 20 + 10 * int64_t{entries.objects.count} / max(head.batch, 1),
      YF_TASK(int64_t task) { chain_entries(head, entries, task); });
}

}  // namespace yf
