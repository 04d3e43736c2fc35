#include "loss/slots.h"

#include "loss/passes.h"

namespace yf {

Slots claim_slots(Device& device, const Head& head, const Tensor& rows, Groups* groups) {
  const auto memory = zeroed(device, int{kStatusSize}, int64_t{head.batch} * head.boxes, Census::size(head));
  const Census census{groups ? memory[2] : nullptr, head.batch};
  int32_t *chains = memory[1], *nexts = device.scratch<int32_t>(head.level_count * rows.size[0]);
  const Objects objects = read_objects(
      device, head, rows, memory[0], 0, YF_TASK(const Objects& all, int32_t row, const Object& object) {
        Slots{all, chains, nexts}.claim(head, row, object);
        if (census.tallies) census.note(all, row, object);
      });
  if (groups) *groups = group_by_image(device, objects, census);
  return {objects, chains, nexts, device.upload<Node>(head.table, head.num_classes)};
}

const int32_t* anchored_encode(Device& device, const Head& head, const Tensor& rows, const Views& encoded) {
  const Slots slots = claim_slots(device, head, rows, nullptr);
  const Spans spans(head, {&encoded});
  const int64_t objects_each = slots.objects.count / max(spans.count(), int64_t{1});
  device.teams(
      spans.count(), spans.cost(0.2) + 100 * objects_each, YF_TASK(int64_t task) {
        const Span span = spans.at(head, task);
        const int level = span.place.level;
        for (int32_t i = 0; i < span.count; i += kLanes) {
          const Ints chains = load(slots.chains + span.box + i, first_lanes(span.count - i));
          const Mask positive = chains > 0;
          if (!any(positive)) continue;
          const Ints winners = slots.winners(level, chains);
          const Cells cells = cells_from(head.levels[level], span.cell + i);
          const Code code =
              anchored_code(head, span.place, cells, slots.objects.boxes(winners - 1, positive));
          const Cursor slot = encoded.at(head, Part::kBox, span.place).moved(i);
          const Floats values[] = {code.x, code.y, code.w, code.h, splat(1.0f)};
          for (int64_t channel = 0; channel < 5; ++channel) slot.store(channel, positive, values[channel]);
          each_lane(positive, [&](int lane) {
            slots.each_label(head, level, own(chains, lane), own(winners, lane), [&](int32_t label) {
              put(slot.data, slot.moved(lane, 5 + label).offset, 1.0f);
            });
          });
        }
      });
  return slots.objects.status;
}

}  // namespace yf
