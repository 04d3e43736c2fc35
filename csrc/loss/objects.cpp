#include "loss/objects.h"

namespace yf {

Objects read_objects(Device& device, const Head& head, const Tensor& rows) {
  int32_t* status = zeroed(device, int{kStatusSize})[0];
  return read_objects(device, head, rows, status, 0, YF_TASK(const Objects&, int32_t, const Object&){});
}

Groups group_by_image(Device& device, const Objects& objects, const Census& census) {
  const int64_t total = objects.count;
  int32_t* memory = device.scratch<int32_t>(6 * total + census.batch);
  const Groups groups{{census.tallies, memory + 6 * total, 0, total, reinterpret_cast<float*>(memory)},
                      memory + 4 * total,
                      memory + 5 * total};
  device.teams(
      census.batch, 20 + 5 * total / max(census.batch, 1), YF_TASK(int64_t task) {
        const auto image = static_cast<int32_t>(task);
        int32_t next = BoxLists::reserve(census.tally(3), groups.counts[image]);
        if (is_leader()) groups.begins[image] = next;
        const int32_t end = census.tally(2)[image];
        for (int32_t row = objects.count - census.tally(1)[image]; row < end; row += kLanes) {
          const Mask mask = first_lanes(end - row), ours = mask & (load(objects.image + row, mask) == image);
          const uint32_t bits = lane_bits(ours);
          if (!bits) continue;
          groups.write(next, ours, objects.boxes(lane_index() + row, ours));
          each_lane(ours, [&](int lane) {
            const int32_t place = next + BoxLists::count_below(bits, lane);
            groups.rows[place] = row + lane;
            groups.labels[place] = objects.label[row + lane];
          });
          next += count_bits(bits);
        }
      });
  return groups;
}

}  // namespace yf
