#include "masks/packs.h"

namespace yf {
namespace {

// Lane i gets the sum of the lanes up to i.
YF_INLINE Ints running_sum(Ints x) {
  for (int step = 1; step < kLanes; step *= 2) {
    x += select(lane_index() >= step, permute_lanes(x, (lane_index() - step) & (kLanes - 1)), 0);
  }
  return x;
}

template <class I>
YF_INLINE I packs_for(I points) {
  return (points + (kPackPoints - 1)) / kPackPoints;
}

struct Packer {
  Head head;
  TrueMasks masks;
  Planes coefficients;
  Packs packs;
  const int32_t* links;

  // Each object's points form a chain, in no stated order. A link is a point's number in its image plus 1.
  int32_t *chains, *lengths;  // by row
  int32_t* nexts;             // by point of the batch
  int32_t* first_packs;       // by row, counted within the image
  int32_t* unsorted;          // like packs.points
  int32_t* reserved;          // packs, with those that did not fit

  YF_INLINE void chain_points(int32_t image, int32_t begin) const {
    const int32_t end = min(head.boxes, begin + kTaskBoxes);
    for (int32_t point = begin; point < end; point += kLanes) {
      const int64_t first = int64_t{image} * head.boxes + point;
      const Ints rows = masks.objects.checked(load(links + first, first_lanes(end - point))) - 1;
      each_lane(rows >= 0, [&](int lane) {
        const int32_t row = own(rows, lane);
        if (masks.objects.image[row] != image) return;
        nexts[first + lane] = atomic_exchange(chains + row, point + lane + 1);
        atomic_add(lengths + row, 1);
      });
    }
  }

  YF_INLINE void place_objects(int32_t image) const {
    const int32_t objects = masks.groups.counts[image];
    int32_t count = 0;
    Ints matched = splat(0);
    for (int32_t i = 0; i < objects; i += kLanes) {
      const Mask mask = first_lanes(objects - i);
      const Ints rows = load(masks.groups.rows + masks.groups.begin(image) + i, mask);
      const Ints points = gather(lengths, rows, mask), sizes = packs_for(points),
                 ends = running_sum(sizes) + count;
      each_lane(mask, [&](int lane) { first_packs[own(rows, lane)] = own(ends - sizes, lane); });
      count = at_lane(ends, kLanes - 1);
      matched += points;
    }
    const int32_t points = sum_lanes(matched);
    if (!is_leader()) return;
    const int32_t begin = atomic_add(reserved, count);
    const bool fits = begin >= 0 && int64_t{begin} + count <= packs.capacity;  // true matches always do
    packs.begins[image] = fits ? begin : 0, packs.counts[image] = fits ? count : 0;
    if (fits) atomic_add(packs.total, count), atomic_add(packs.matched, points);
  }

  YF_INLINE Pack describe(int32_t row, const Object& object) const {
    const Planes& planes = masks.planes;
    const auto across = centred(object.x * head.width, object.w * head.width);
    const auto down = centred(object.y * head.height, object.h * head.height);
    const float left = across.low / head.width, right = across.high / head.width;
    const float top = down.low / head.height, bottom = down.high / head.height;
    const float width = to_float(planes.width), height = to_float(planes.height);
    return {crop_to(left * width, top * height, right * width, bottom * height, planes.height, planes.width),
            masks.source(row), 1.0f / ((right - left) * (bottom - top) * to_float(planes.pixels())), 0};
  }

  YF_INLINE void fill_packs(int32_t row) const {
    const int32_t length = lengths[row];
    if (length == 0) return;
    const Object object = masks.objects.at(row);
    if (packs.counts[object.image] == 0) return;
    const int64_t first = packs.begins[object.image] + first_packs[row];
    int32_t *found = unsorted + first * kPackPoints, *sorted = packs.points + first * kPackPoints;
    if (is_leader()) {
      const int32_t* next = nexts + int64_t{object.image} * head.boxes;
      for (int32_t link = chains[row], i = 0; link; link = next[link - 1]) found[i++] = link - 1;
    }
    sync_lanes();
    for (int32_t i = 0; i < length; i += kLanes) {
      const Mask mask = first_lanes(length - i);
      const Ints points = load(found + i, mask);
      Ints ranks = splat(0);
      for (int32_t other = 0; other < length; ++other) ranks += select(found[other] < points, 1, splat(0));
      each_lane(mask, [&](int lane) { sorted[own(ranks, lane)] = own(points, lane); });
    }
    sync_lanes();

    Pack pack = describe(row, object);
    for (int32_t i = 0; i < packs_for(length); ++i) {
      const int64_t at = first + i;
      pack.count = min(length - i * kPackPoints, kPackPoints);
      for (int m = 0; m < pack.count; ++m) {
        copy_coefficients(coefficients, object.image, sorted[i * kPackPoints + m],
                          packs.coefficients_of(at) + m, kPackPoints);
      }
      if (!is_leader()) continue;
      packs.packs[at] = pack, packs.images[at] = object.image;
      int32_t* edge = packs.edges + at;
      const int64_t next = packs.capacity;
      edge[0] = pack.crop.left, edge[next] = pack.crop.top;
      edge[2 * next] = pack.crop.right, edge[3 * next] = pack.crop.bottom;
    }
  }
};

}  // namespace

Packs make_packs(Device& device, const Head& head, const TrueMasks& masks, const int32_t* links,
                 int32_t top_k, const Planes& coefficients) {
  const int64_t rows = masks.objects.count, points = int64_t{head.batch} * head.boxes;
  const int64_t matched = min(points, rows * top_k);
  if (matched > INT32_MAX / kPackPoints) throw std::length_error("too many points could be matched");
  const int64_t capacity = (matched + min(rows, matched) * (kPackPoints - 1)) / kPackPoints;
  const auto [counters, chains, lengths] = zeroed(device, 3, rows, rows);
  const auto words = [&](int64_t count) { return device.scratch<int32_t>(count); };
  const int32_t slabs = slabs_of(coefficients.channels);
  const Packs packs{static_cast<int32_t>(capacity),
                    slabs,
                    counters,
                    counters + 1,
                    words(head.batch),
                    words(head.batch),
                    device.scratch<Pack>(capacity),
                    words(capacity),
                    words(4 * capacity),
                    words(capacity * kPackPoints),
                    device.scratch<Coefficients>(capacity * slabs * kPackPoints)};
  const Packer packer{head,        masks,   coefficients,  packs,       links,
                      chains,      lengths, words(points), words(rows), words(capacity * kPackPoints),
                      counters + 2};
  const int64_t pieces = ceil_div(head.boxes, kTaskBoxes);
  device.teams(
      head.batch * pieces, 200, YF_TASK(int64_t task) {
        packer.chain_points(static_cast<int32_t>(task / pieces),
                            static_cast<int32_t>(task % pieces) * kTaskBoxes);
      });
  device.teams(
      head.batch, 20 + 2 * rows / max(head.batch, 1),
      YF_TASK(int64_t image) { packer.place_objects(static_cast<int32_t>(image)); });
  device.teams(
      rows, 2000, YF_TASK(int64_t row) { packer.fill_packs(static_cast<int32_t>(row)); });
  return packs;
}

}  // namespace yf
