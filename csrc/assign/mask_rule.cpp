#include "assign/mask_rule.h"

#include "masks/tile.h"

namespace yf {
namespace {

// A team counts pixels for so many of an object's candidates, whose crops and counts it keeps one per lane.
constexpr int kChunk = kLanes / kPointsAtOnce * kPointsAtOnce;

struct Finder {
  BoxRule rule;
  Planes from, prototypes;
  TrueMasks masks;  // at the prototypes' size
  Candidates candidates;
  int32_t* counts;             // by row
  int32_t* points;             // by candidate
  Coefficients* coefficients;  // by candidate and slab; `padded` places for each row

  YF_SHARED int32_t chunks() const { return (candidates.per_row + kChunk - 1) / kChunk; }
  YF_SHARED int32_t padded() const {
    return (candidates.per_row + kPointsAtOnce - 1) / kPointsAtOnce * kPointsAtOnce;
  }
  YF_INLINE Coefficients* coefficients_of(int64_t row) const {
    return coefficients + row * slabs_of(from.channels) * padded();
  }

  // The whole block calls this.
  YF_INLINE void choose(int32_t row) const {
    const Object object = rule.objects.at(row);
    if (object.image < 0) return;
    const int32_t first = row * candidates.per_row;
    int32_t count = 0;
    const auto take = [&](Mask mask, Floats, Ints chosen) {
      each_lane(mask, [&](int lane) {
        if (team_index() > 0) return;
        const int32_t candidate = first + count + lane, point = own(chosen, lane);
        points[candidate] = point;
        candidates.nexts[candidate] = atomic_exchange(
            candidates.chains + int64_t{object.image} * rule.head.boxes + point, candidate + 1);
      });
      count += count_bits(lane_bits(mask));
    };
    choose_aligned(rule, row, object, candidates.per_row, take, 1e-9f);
    if (team_index() == 0 && is_leader()) counts[row] = count;
    sync_teams();
    for (int32_t i = team_index(); i < padded(); i += kBlockTeams) {
      copy_coefficients(from, object.image, i < count ? points[first + i] : -1, coefficients_of(row) + i,
                        padded());
    }
  }

  // Over every `step`-th tile from the `part`-th on. The counts are integers, so atomics leave them
  // deterministic.
  YF_INLINE void count_pixels(int32_t row, int32_t chunk, int32_t part, int32_t step) const {
    const int32_t begin = chunk * kChunk, count = min(counts[row] - begin, kChunk);
    if (count <= 0) return;
    const int32_t image = rule.objects.image[row], first = row * candidates.per_row + begin;
    const Mask present = first_lanes(count);
    const Ints chosen = load(points + first, present);
    const float scale = to_float(prototypes.height) / rule.head.height;  // for both axes
    const auto edge = [&](int side) {
      return gather(rule.fields.at(side, int64_t{image} * rule.head.boxes), chosen, present) * scale;
    };
    const Crops crops = crop_to(edge(0), edge(1), edge(2), edge(3), prototypes.height, prototypes.width);
    const auto least = [&](Ints edges) { return min_lanes(select(crops.is_empty(), INT32_MAX, edges)); };
    const Crop bounds{least(crops.left), least(crops.top), max_lanes(crops.right), max_lanes(crops.bottom)};
    const MaskSource source = masks.source(row);

    Ints predicted = splat(0), shared = splat(0);
    each_tile(bounds, part, step, [&](Tile tile) {
      const uint32_t touching = lane_bits(crops.touches(tile.bounds()));
      if (!touching) return;
      const HeldPrototypes held(prototypes, image, 0, tile);
      TileFloats values;
      tile.load(masks.planes, masks.planes.at(source.plane, 0, 0), values);
      uint32_t truth[kTileVectors];
      for (int v = 0; v < kTileVectors; ++v) truth[v] = lane_bits(source.holds(values[v]));
      YF_NO_UNROLL
      for (int32_t i = 0; i < count; i += kPointsAtOnce) {
        if (!(touching >> i & ((1u << kPointsAtOnce) - 1))) continue;
        Logits<kPointsAtOnce> z;
        const Coefficients* group = coefficients_of(row) + begin + i;
        held.multiply(group, group, padded(), z);
        each_logit<kPointsAtOnce>([&](int m, int v) {
          const uint32_t ours = lane_bits(tile.within(at_lane(crops, i + m), v) & (z[m][v] > 0.0f));
          predicted += select(lane_index() == i + m, count_bits(ours), splat(0));
          shared += select(lane_index() == i + m, count_bits(ours & truth[v]), splat(0));
        });
      }
    });
    each_lane(predicted > 0, [&](int lane) {
      atomic_add(candidates.predicted + first + lane, own(predicted, lane));
      atomic_add(candidates.shared + first + lane, own(shared, lane));
    });
  }
};

}  // namespace

Candidates find_candidates(Device& device, const BoxRule& rule, const Planes& coefficients,
                           const Planes& prototypes, const TrueMasks& given) {
  const V8& head = rule.head;
  const int64_t rows = rule.objects.count, per_row = min(3 * int64_t{head.top_k}, int64_t{head.boxes});
  if ((rows + 1) * per_row >= INT32_MAX) throw std::length_error("too many points could be candidates");
  const TrueMasks masks = at_size_of(device, given, prototypes);
  const auto [chains, counts, predicted, shared] =
      zeroed(device, int64_t{head.batch} * head.boxes, rows, rows * per_row, rows * per_row);
  const Candidates candidates{
      static_cast<int32_t>(per_row), chains, device.scratch<int32_t>(rows * per_row), predicted, shared,
      count_pixels(device, masks)};
  Finder finder{
      rule,   coefficients, prototypes, masks, candidates, counts, device.scratch<int32_t>(rows * per_row),
      nullptr};
  finder.coefficients =
      device.scratch<Coefficients>(rows * slabs_of(coefficients.channels) * finder.padded());
  device.blocks<2>(
      rows, 5000 + head.boxes / 2, YF_TASK(int64_t row) { finder.choose(static_cast<int32_t>(row)); });

  // With few objects a GPU has warps to spare, and a large one should not take long.
  const int64_t most = ceil_div(prototypes.pixels(), 4 * kTileWidth * kTileHeight);
  const auto parts = static_cast<int32_t>(kOnGpu ? min(max(65536 / rows, int64_t{32}), most) : 1);
  device.teams(
      rows * finder.chunks() * parts, 10000, YF_TASK(int64_t task) {
        const int64_t chunk = task / parts;
        finder.count_pixels(static_cast<int32_t>(chunk / finder.chunks()),
                            static_cast<int32_t>(chunk % finder.chunks()), static_cast<int32_t>(task % parts),
                            parts);
      });
  return candidates;
}

std::pair<Objects, Matches> match_by_masks(Device& device, const V8& head, const Views& pred,
                                           const Tensor& rows, const Planes& coefficients,
                                           const Planes& prototypes, const TrueMasks& masks,
                                           int32_t* memory) {
  return assign_task_aligned(
      device, head, pred, rows, memory, [&](const Objects& objects, const Groups& groups) {
        const BoxRule by_boxes = decoded(device, BoxRule{head, pred, objects, {}}, groups);
        return MaskRule{by_boxes, find_candidates(device, by_boxes, coefficients, prototypes, masks)};
      });
}

}  // namespace yf
