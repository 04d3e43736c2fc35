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
    const auto also = [&](Floats from_edge) -> Mask { return fits & reaches_neighbour(from_edge); };
    const Mask has_entry[] = {fits, also(box.x), also(box.y), also(to_float(level.columns) - box.x),
                              also(to_float(level.rows) - box.y)};
    const Ints entry = rows * Entries::kSteps;
    Ints earlier[Entries::kSteps];
    YF_UNROLL
    for (int step = 0; step < Entries::kSteps; ++step) {
      earlier[step] =
          exchange_in_order(chains, Entries::cell(level, box, step), has_entry[step], entry + step + 1);
    }
    YF_UNROLL
    for (int step = 0; step < Entries::kSteps; ++step) {  // a loop of its own, so that a GPU waits only once
      each_lane(has_entry[step], [&](int lane) { next[own(entry, lane) + step] = own(earlier[step], lane); });
      found += count_bits(lane_bits(has_entry[step]));
    }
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
        chain_entries(head, entries, groups, entries.place_of(image, anchor));
      });
  return entries;
}

}  // namespace yf
