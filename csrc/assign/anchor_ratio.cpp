#include "assign/anchor_ratio.h"

namespace yf {
namespace {

// Whether a centre this many cells from an edge of the grid also counts for the next cell towards that edge.
YF_INLINE Mask reaches_neighbour(Floats from_edge) {
  return (from_edge > 1.0f) & (from_edge - to_float(truncate(from_edge)) < 0.5f);
}

// One team chains all of an image's entries for one anchor, an object per lane, which fixes their order.
YF_INLINE void chain_entries(const V5& head, const Entries& entries, const Groups& groups, Place place) {
  const Level& level = head.levels[place.level];
  const Size anchor = anchor_in_cells(head, place);
  int32_t *chains = entries.chains + head.box_in_batch(place), *next = entries.next(place);
  const int64_t begin = groups.begin(place.image);
  int32_t found = 0;
  for (int32_t first = 0, count = groups.counts[place.image]; first < count; first += kLanes) {
    const Mask present = first_lanes(count - first);
    const Ints rows = load(groups.rows + begin + first, present);
    const Centred box = in_cells(level, groups.boxes(begin + first, present));
    const Floats ratio =
        max(max(box.w / anchor.w, anchor.w / box.w), max(box.h / anchor.h, anchor.h / box.h));
    const Mask fits = present & (ratio < head.anchor_threshold);
    if (!any(fits)) continue;
    const auto add = [&](int step, Mask mask, Floats x, Floats y) {
      const Ints cell = nearest_cell(y, level.rows) * level.columns + nearest_cell(x, level.columns);
      const Ints entry = rows * Entries::kSteps + step,
                 earlier = exchange_in_order(chains, cell, mask, entry + 1);
      each_lane(mask, [&](int lane) { next[own(entry, lane)] = own(earlier, lane); });
      found += count_bits(lane_bits(mask));
    };
    add(0, fits, box.x, box.y);
    add(1, fits & reaches_neighbour(box.x), box.x - 0.5f, box.y);
    add(2, fits & reaches_neighbour(box.y), box.x, box.y - 0.5f);
    add(3, fits & reaches_neighbour(to_float(level.columns) - box.x), box.x + 0.5f, box.y);
    add(4, fits & reaches_neighbour(to_float(level.rows) - box.y), box.x, box.y + 0.5f);
  }
  if (found && is_leader()) atomic_add(entries.counts + place.level, found);
}

}  // namespace

Entries find_entries(Device& device, const V5& head, const Tensor& rows) {
  const auto memory =
      zeroed(device, int{kStatusSize}, ImageCounts::size(head), int64_t{head.batch} * head.boxes, kMaxLevels);
  const auto read = read_groups(device, head, rows, memory[0], memory[1]);
  const Groups groups = read.second;

  Entries entries{read.first, memory[2], memory[3], nullptr, {}};
  for (int i = 0; i < head.level_count; ++i)
    entries.first_anchor[i + 1] = entries.first_anchor[i] + head.levels[i].anchors;
  const int64_t anchors = entries.first_anchor[head.level_count], count = entries.objects.count;
  entries.nexts = device.scratch<int32_t>(anchors * Entries::kSteps * count);
  device.teams(
      head.batch * anchors, 20 + 10 * count / max(head.batch, 1), YF_TASK(int64_t task) {
        const auto image = static_cast<int32_t>(task / anchors),
                   anchor = static_cast<int32_t>(task - image * anchors);
        int level = 0;
        while (anchor >= entries.first_anchor[level + 1]) ++level;
        chain_entries(head, entries, groups, {image, level, anchor - entries.first_anchor[level], 0, 0});
      });
  return entries;
}

}  // namespace yf
