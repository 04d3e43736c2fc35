// Dense targets for YOLOv2 and v3. The tensors are already zero, so only the claimed slots are touched.
#include "assign/best_anchor.h"

namespace yf {

const int32_t* Darknet::encode(Device& device, const Tensor& rows, const Tensors& tensors) const {
  const Darknet& head = *this;
  const Views encoded = view_encoding(tensors);
  const Slots slots = claim_slots(device, head, rows, nullptr);
  device.teams(
      slots.objects.count, 50, YF_TASK(int64_t row) {
        const Object object = slots.objects.at(row);
        if (object.image < 0) return;
        each_slot_of(head, object, [&](Place place) {
          const int32_t chain = slots.chains[head.box_in_batch(place)];
          if (chain != row + 1) return;  // the row that starts a chain writes for all of it
          const int32_t winner =
              slots.next(place.level)[row] ? at_lane(slots.winners(place.level, splat(chain)), 0) : chain;
          const Code code =
              head.from_box(place, in_every_lane(place), in_every_lane(slots.objects.at(winner - 1)));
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
