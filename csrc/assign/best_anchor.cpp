#include "assign/best_anchor.h"

namespace yf {

Slots claim_slots(Device& device, const Darknet& head, const Tensor& rows, Groups* groups) {
  const auto memory =
      zeroed(device, int{kStatusSize}, int64_t{head.batch} * head.boxes, ImageCounts::size(head));
  const ImageCounts image_counts{groups ? memory[2] : nullptr, head.batch};
  int32_t *chains = memory[1], *nexts = device.scratch<int32_t>(head.level_count * rows.size[0]);
  const Objects objects = read_objects(
      device, head, rows, memory[0], 0, YF_TASK(const Objects& all, int32_t row, const Object& object) {
        Slots{all, chains, nexts}.claim(head, row, object);
        if (image_counts.words) image_counts.note(all, row, object);
      });
  if (groups) *groups = group_by_image(device, objects, image_counts);
  return {objects, chains, nexts, device.upload(head.tree, head.num_classes)};
}

}  // namespace yf
