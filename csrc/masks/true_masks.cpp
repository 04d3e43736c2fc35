#include "masks/true_masks.h"

namespace yf {

TrueMasks read_masks(Device& device, const Head& head, const Tensors& targets) {
  const Tensor& rows = targets[0];
  const auto [status, counts] = zeroed(device, int{kStatusSize}, ImageCounts::size(head));
  const auto [objects, groups] = read_groups(device, head, rows, status, counts);
  const TrueMasks masks{objects, groups, Planes::of(targets.at(1)), nullptr};
  if (targets[1].dims == 3) return masks;

  // A dropped row keeps its number in the map, and is in no group. Only then must the rows be read again.
  int32_t* keys = device.scratch<int32_t>(objects.count + 1);
  const Data data = rows.data;
  const int64_t stride = rows.stride[0];
  device.teams(
      head.batch, 20 + objects.count / max(head.batch, 1), YF_TASK(int64_t task) {
        const auto image = static_cast<int32_t>(task);
        if (masks.objects.status[kDropped] == 0) {
          const int32_t count = masks.groups.counts[image];
          for (int32_t i = 0; i < count; i += kLanes) {
            const int32_t* members = masks.groups.rows + masks.groups.begin(image) + i;
            each_lane(first_lanes(count - i), [&](int lane) { keys[members[lane]] = i + lane + 1; });
          }
          return;
        }
        for (int32_t row = 0, key = 1; row < masks.objects.count; row += kLanes) {
          const Mask mask = first_lanes(masks.objects.count - row);
          const Mask ours = mask & (load(data, row * stride, stride, mask) == to_float(image));
          const uint32_t bits = lane_bits(ours);
          each_lane(ours, [&](int lane) { keys[row + lane] = key + BoxLists::count_below(bits, lane); });
          key += count_bits(bits);
        }
      });
  return {objects, groups, masks.planes, keys};
}

TrueMasks at_size_of(Device& device, TrueMasks masks, const Planes& like) {
  const Planes from = masks.planes;
  if (from.has_size_of(like)) return masks;
  const bool is_map = masks.keys != nullptr;
  const Planes to =
      is_map ? Planes::make<float>(device, DType::kFloat32, from.count, 1, like.height, like.width)
             : Planes::make<uint8_t>(device, DType::kUInt8, from.count, 1, like.height, like.width);
  constexpr int32_t kRows = 16;  // of a task, which is one vector wide
  const int64_t across = ceil_div(to.width, kLanes), down = ceil_div(to.height, kRows);
  device.teams(
      to.count * down * across, kRows * kLanes, YF_TASK(int64_t task) {
        const int64_t plane = task / (down * across);
        const auto x = static_cast<int32_t>(task % across) * kLanes,
                   top = static_cast<int32_t>(task / across % down) * kRows;
        const Mask mask = first_lanes(to.width - x);
        const Ints columns = (lane_index() + x) * from.width / to.width;
        for (int32_t y = top; y < min(top + kRows, to.height); ++y) {
          const int64_t line = from.at(plane, 0, y * from.height / to.height), offset = to.at(plane, 0, y, x);
          const Floats values = gather_numbers(
              from.data, mask, [&](int lane) { return line + own(columns, lane) * from.column; });
          if (is_map) {
            store(static_cast<float*>(to.data.address) + offset, mask, values);
          } else {
            store_bytes(static_cast<uint8_t*>(to.data.address) + offset, mask, values != 0.0f);
          }
        }
      });
  masks.planes = to;
  return masks;
}

const int32_t* count_pixels(Device& device, const TrueMasks& masks) {
  int32_t* areas = zeroed(device, masks.objects.count)[0];
  const Planes planes = masks.planes.flattened();
  const Pieces pieces(planes);
  device.teams(
      int64_t{masks.objects.count} * pieces.count, 20 + pieces.pixels_each() / 8, YF_TASK(int64_t task) {
        const auto row = static_cast<int32_t>(task / pieces.count);
        if (masks.objects.image[row] < 0) return;
        const MaskSource source = masks.source(row);
        Ints counts = splat(0);
        pieces.walk(static_cast<int32_t>(task % pieces.count), [&](int32_t y, int32_t x, Mask mask) {
          const Floats values =
              load_numbers(planes.data, planes.at(source.plane, 0, y, x), planes.column, mask);
          counts += select(source.holds(values), 1, splat(0));  // an idle lane reads 0, which no mask holds
        });
        const int32_t count = sum_lanes(counts);
        if (count && is_leader()) atomic_add(areas + row, count);
      });
  return areas;
}

}  // namespace yf
