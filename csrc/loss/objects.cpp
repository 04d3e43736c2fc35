#include "loss/objects.h"

namespace yf {

Groups group_by_image(Device& device, const Objects& objects, const ImageCounts& image_counts) {
  // An image whose rows are consecutive, as is usual, keeps their places, and a whole block copies them. For
  // any other, one team gathers its rows into the second half.
  const int64_t total = 2 * int64_t{objects.count};
  int32_t* memory = device.scratch<int32_t>(5 * total + image_counts.batch);
  const Groups groups{{image_counts.words, memory + 5 * total, 0, total, reinterpret_cast<float*>(memory)},
                      memory + 4 * total};
  device.blocks(
      image_counts.batch, 20 + 2 * total / max(image_counts.batch, 1), YF_TASK(int64_t task) {
        const auto image = static_cast<int32_t>(task);
        const int32_t first = objects.count - image_counts.rows_from_first()[image],
                      end = image_counts.row_ends()[image];
        const int32_t count = groups.counts[image];
        const bool consecutive = count == end - first;
        const int teams = consecutive ? kBlockTeams : 1;
        if (team_index() >= teams) return;
        int32_t next =
            consecutive ? first : objects.count + BoxLists::reserve(image_counts.places_given(), count);
        if (team_index() == 0 && is_leader()) groups.begins[image] = next;
        for (int32_t row = first + team_index() * kLanes; row < end; row += teams * kLanes) {
          if (consecutive) next = row;
          const Mask mask = first_lanes(end - row), ours = mask & (load(objects.image + row, mask) == image);
          const uint32_t bits = lane_bits(ours);
          if (!bits) continue;
          groups.write(next, ours, objects.boxes(lane_index() + row, ours));
          each_lane(ours,
                    [&](int lane) { groups.rows[next + BoxLists::count_below(bits, lane)] = row + lane; });
          next += count_bits(bits);
        }
      });
  return groups;
}

}  // namespace yf
