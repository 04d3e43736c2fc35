#include "masks/semantic.h"

namespace yf {
namespace {

// The class of the object with this number in an image's map, or -1.
YF_INLINE int32_t label_in_map(const TrueMasks& masks, int32_t image, float key) {
  if (!(key >= 1.0f)) return -1;
  const int64_t begin = masks.groups.begin(image);
  // The keys rise, and are the places plus 1 unless rows were dropped.
  for (int32_t i = truncate(min(key, to_float(masks.groups.counts[image]))) - 1; i >= 0; --i) {
    const int32_t row = masks.groups.rows[begin + i];
    const float found = to_float(masks.keys[row]);
    if (found <= key) return found == key ? masks.objects.label[row] : -1;
  }
  return -1;
}

// The class of the smallest object at each of some pixels, or -1. Of equal objects the first wins.
YF_INLINE Ints label_of_smallest(const TrueMasks& masks, const int32_t* areas, int32_t image, int32_t y,
                                 int32_t x, Mask mask) {
  const Planes& planes = masks.planes;
  Ints labels = splat(-1), least = splat(INT32_MAX);
  for (int32_t i = 0; i < masks.groups.counts[image]; ++i) {
    const int32_t row = masks.groups.rows[masks.groups.begin(image) + i];
    const Floats values = load_numbers(planes.data, planes.at(row, 0, y, x), planes.column, mask);
    const Mask wins = (values != 0.0f) & (areas[row] < least);
    labels = select(wins, masks.objects.label[row], labels), least = select(wins, areas[row], least);
  }
  return labels;
}

}  // namespace

const int32_t* label_pixels(Device& device, const TrueMasks& given, const Planes& logits) {
  const int32_t* areas = given.keys ? nullptr : count_pixels(device, given);
  const TrueMasks masks = at_size_of(device, given, logits);
  int32_t* labels = device.scratch<int32_t>(int64_t{logits.count} * logits.pixels());
  const int64_t across = ceil_div(logits.width, kLanes);
  const int64_t cost = 50 + (areas ? 3 * masks.objects.count / max(logits.count, 1) : 0);
  device.teams(
      logits.count * across * logits.height, cost, YF_TASK(int64_t task) {
        const Planes& planes = masks.planes;
        const int64_t line = task / across;
        const auto image = static_cast<int32_t>(line / planes.height),
                   y = static_cast<int32_t>(line % planes.height);
        const auto x = static_cast<int32_t>(task - line * across) * kLanes;
        const Mask mask = first_lanes(planes.width - x);
        int32_t* to = labels + line * planes.width + x;
        if (!masks.keys) return store(to, mask, label_of_smallest(masks, areas, image, y, x, mask));
        const Floats keys = load_numbers(planes.data, planes.at(image, 0, y, x), planes.column, mask);
        each_lane(mask, [&](int lane) { to[lane] = label_in_map(masks, image, own(keys, lane)); });
      });
  return labels;
}

Semantic read_semantic(Device& device, const TrueMasks& masks, Planes logits, Planes* grad,
                       bool needs_entropy, float gain, const int32_t* matched) {
  const int32_t* labels = label_pixels(device, masks, logits);
  if (logits.flattened().height == 1 && (!grad || grad->flattened().height == 1)) {
    logits = logits.flattened();
    if (grad) *grad = grad->flattened();
  }
  const Pieces pieces(logits);
  const int64_t tasks = int64_t{logits.count} * logits.channels * pieces.count;
  Semantic::Sums* sums = device.scratch<Semantic::Sums>(tasks);
  const Semantic term{logits, pieces, labels, sums, gain, matched};
  device.teams(
      tasks, 20 + pieces.pixels_each() / 2, YF_TASK(int64_t task) {
        Floats entropy = splat(0.0f), shared = splat(0.0f), total = splat(0.0f);
        term.walk(task, [&](int32_t, int32_t, Mask mask, Floats logit, Mask yes) {
          const Floats p = select(mask, sigmoid(logit), 0.0f);
          if (needs_entropy) entropy += select(mask, softplus(select(yes, -logit, logit)), 0.0f);
          shared += select(yes, p, 0.0f);
          total += select(yes, p + 1.0f, p);
        });
        const Semantic::Sums ours{sum_lanes(entropy), sum_lanes(shared), sum_lanes(total)};
        if (is_leader()) sums[task] = ours;
      });
  return term;
}

}  // namespace yf
