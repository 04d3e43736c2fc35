#include "assign/slots.h"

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
  device.teams(
      slots.objects.count, 50, YF_TASK(int64_t row) {
        const Object object = slots.objects.at(row);
        if (object.image < 0) return;
        each_slot_of(head, object, [&](Place place) {
          const int32_t chain = slots.chains[box_number(head, place)];
          if (chain != row + 1) return;  // the row that starts a chain writes for all of it
          const int32_t winner =
              slots.next(place.level)[row] ? at_lane(slots.winners(place.level, splat(chain)), 0) : chain;
          const Cells cell{splat(to_float(place.column)), splat(to_float(place.row))};
          const Code code = anchored_code(head, place, cell, in_every_lane(slots.objects.at(winner - 1)));
          const Ints lane = lane_index();
          const Cursor slot = encoded.at(head, Part::kBox, place).turned(0);
          slot.store(0, first_lanes(4),
                     select(lane < 2, select(lane == 0, code.x, code.y), select(lane == 2, code.w, code.h)));
          const auto set = [&](int64_t channel) { slot.store(channel, first_lanes(1), splat(1.0f)); };
          set(4);
          slots.each_label(head, place.level, chain, winner, [&](int32_t label) { set(5 + label); });
        });
      });
  return slots.objects.status;
}

}  // namespace yf
