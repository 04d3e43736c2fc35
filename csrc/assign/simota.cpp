// Everything here is in pixels.
#include "assign/simota.h"

#include "assign/points.h"

namespace yf {
namespace {

constexpr float kFarCost = 1e6f, kLeastLog = -100.0f, kLeastIou = 1e-8f;

// Along one axis.
template <class F>
YF_INLINE auto is_near(const Yolox& head, float stride, F cell, F centre) {
  return abs(point_centre(cell, stride) - centre) < head.center_radius * stride;
}

YF_INLINE Mask is_near(const Yolox& head, int level, const Cells& cells, const Centred& truth) {
  const float stride = head.levels[level].stride;
  return is_near(head, stride, cells.column, truth.x) & is_near(head, stride, cells.row, truth.y);
}

YF_INLINE Rectangle<float> around(const Yolox& head, const Object& object, float radius) {
  return {centred(object.x * head.width, 2 * radius), centred(object.y * head.height, 2 * radius)};
}

YF_INLINE void mark_candidates(const Yolox& head, const Object& object, int32_t* marks) {
  for (int i = 0; i < head.level_count; ++i) {
    const Level& level = head.levels[i];
    const Rectangle<float> region = around(head, object, head.center_radius * level.stride);
    const CellRange columns = cells_covering(region.x, level.stride, level.columns);
    const CellRange rows = cells_covering(region.y, level.stride, level.rows);
    int32_t* of_level = marks + head.box_in_batch({object.image, i, 0, 0, 0});
    for (int32_t row = rows.first; row <= rows.last; ++row) {
      if (!is_near(head, level.stride, to_float(row), object.y * head.height)) continue;
      for (int32_t column = columns.first; column <= columns.last; ++column) {
        if (is_near(head, level.stride, to_float(column), object.x * head.width)) {
          atomic_exchange(of_level + row * level.columns + column, 1);
        }
      }
    }
  }
}

YF_INLINE Floats score_of(Floats class_logit, Floats objectness) {
  return sqrt(sigmoid(class_logit) * objectness);
}

// The cross-entropy of a point's scores against no class. One logarithm serves four classes, whose product
// cannot underflow: 1 - score is 0 or at least 2^-24.
YF_INLINE Floats background_cost(const Yolox& head, const Cursor& point, Mask mask) {
  constexpr int kBatch = Channels<Cursor>::kHeld;
  const Floats objectness = sigmoid(point.load(4, mask));
  Floats cost = splat(0.0f), product = splat(1.0f);
  for (int32_t first = 0; first < head.num_classes; first += kBatch) {
    const Cursor classes = point.moved(0, 5 + first);
    if (first + 2 * kBatch < head.num_classes) classes.moved(0, 2 * kBatch).prefetch(kLanes, kBatch);
    Channels<Cursor>(classes, min(head.num_classes - first, kBatch), mask).each([&](int32_t i, Floats logit) {
      const Floats rest = 1.0f - score_of(logit, objectness);
      product *= select(rest == 0.0f, 1.0f, rest);
      cost -= select(rest == 0.0f, kLeastLog, splat(0.0f));
      if (i % 4 == 3) cost -= log(product), product = splat(1.0f);
    });
  }
  return cost - log(product);
}

// Minus the cost of a point for an object, so that the best is the highest.
YF_INLINE Floats minus_cost(const Yolox& head, const Centred& predicted, const Centred& truth,
                            Floats background, Floats score, Mask near) {
  const Floats class_cost = background + (max(log(1.0f - score), kLeastLog) - max(log(score), kLeastLog));
  const Floats iou = overlap(to_rectangles(predicted), to_rectangles(truth)).iou;
  return -(class_cost - head.iou_cost * log(iou + kLeastIou) + select(near, 0.0f, splat(kFarCost)));
}

struct SimOta {
  Yolox head;
  Views pred;
  Spans spans;
  Objects objects;
  Groups groups;
  BoxLists candidates;
  const int32_t* marks;  // by point: whether it is a candidate
  float* backgrounds;    // by point
  Claims claims;
  bool near_wins;  // whether every near point is cheaper than every far one

  YF_INLINE void list_candidates(const Span& span) const {
    pred.at(head, Part::kBox, span.place).prefetch_marked(marks + span.box, span.count, 5 + head.num_classes);
    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Mask marked = load(marks + span.box + i, first_lanes(span.count - i)) != 0;
      if (!any(marked)) continue;
      const Cursor point = pred.at(head, Part::kBox, span.place).moved(i);
      candidates.append(span.place.image, marked,
                        head.to_box(span.place.level, cells_from(head, span.place, lane_index() + i),
                                    load_code(point, marked)));
      store(backgrounds + span.box + i, marked, background_cost(head, point, marked));
    }
  }

  // As many points as the best IoUs add up to. They are added in sorted order, whatever the list's.
  YF_INLINE int32_t dynamic_k(int32_t image, const Rectangles& truth) const {
    float sum = 0.0f;
    const auto scan = [&](TopK& top) {
      const int32_t count = candidates.counts[image];
      for (int32_t first = team_index() * kLanes; first < count; first += kBlockTeams * kLanes) {
        const Mask mask = first_lanes(count - first);
        const Floats iou =
            overlap(to_rectangles(candidates.boxes(candidates.begin(image) + first, mask)), truth).iou;
        const Mask counts = mask & (iou >= top.floor().value) & (iou > 0.0f);
        if (!top.can_skip(counts)) top.offer(counts, iou, lane_index() + first);
      }
    };
    choose_top_k(head.top_k, 0.0f, scan,
                 [&](Mask mask, Floats ious, Ints) { sum += sum_lanes(select(mask, ious, 0.0f)); });
    return truncate(clamp(sum, 1.0f, to_float(head.top_k)));
  }

  YF_INLINE void claim_cheapest(int32_t row) const {
    const Object object = objects.at(row);
    if (object.image < 0) return;
    const Centred truth = in_pixels(head, in_every_lane(object));
    const int32_t wanted = dynamic_k(object.image, to_rectangles(truth));
    const int64_t image_first = int64_t{object.image} * head.boxes;
    const auto region = [&](int level, bool near_only) {
      return around(head, object, near_only ? head.center_radius * head.levels[level].stride : kInfinity);
    };
    int32_t near_count = 0;
    for (int level = 0; level < head.level_count && near_count < wanted; ++level) {
      scan_region<1>(head, object.image, level, region(level, true), [&](const Strip& strip, Mask mask) {
        near_count += count_bits(lane_bits(mask & is_near(head, level, strip.cells, truth)));
      });
    }
    const bool near_only = near_wins && near_count >= wanted;

    const auto scan = [&](TopK& top) {
      for (int level = 0; level < head.level_count; ++level) {
        scan_region(head, object.image, level, region(level, near_only), [&](const Strip& strip, Mask mask) {
          const Mask near = mask & is_near(head, level, strip.cells, truth);
          mask = near_only ? near : load(marks + image_first + strip.point, mask) != 0;
          if (!any(mask)) return;
          const Cursor output = pred.at(head, Part::kBox, strip.place);
          const Floats logit = output.load(5 + object.label, mask), objectness = output.load(4, mask);
          const Floats background = load(backgrounds + image_first + strip.point, mask);
          const Centred predicted = head.to_box(level, strip.cells, load_code(output, mask));
          top.offer(
              mask,
              minus_cost(head, predicted, truth, background, score_of(logit, sigmoid(objectness)), near),
              lane_index() + strip.point);
        });
      }
    };
    choose_top_k(wanted, -kInfinity, scan,
                 [&](Mask mask, Floats, Ints points) { claims.claim(object.image, row, mask, points); });
  }

  // For Claims::resolve: a point's value is minus its cost.
  static constexpr float kLeastValue = -kInfinity;

  YF_INLINE Mask may_win(Place place, const Centred& truth) const {
    return near_wins ? is_near(head, place.level, in_every_lane(place), truth) : first_lanes(kLanes);
  }

  YF_INLINE auto values_at(Place place) const {
    const OneCell point{pred.at(head, Part::kBox, place)};
    return
        [this, place, point, box = head.to_box(place.level, in_every_lane(place), load_code(point, Mask{})),
         objectness = sigmoid(point.load(4, Mask{})),
         background = splat(backgrounds[head.box_in_batch(place)])](Ints rows, const Centred& truth,
                                                                    Mask mask, float) {
          const Floats logits = point.at.picked(splat(0), gather(objects.label, rows, mask)).load(5, mask);
          return minus_cost(head, box, truth, background, score_of(logits, objectness),
                            is_near(head, place.level, in_every_lane(place), truth));
        };
  }
};

}  // namespace

Objects assign_simota(Device& device, const Yolox& head, const Views& pred, const Tensor& rows,
                      int32_t* matched_gt) {
  const int64_t points = int64_t{head.batch} * head.boxes;
  const auto memory = zeroed(device, int{kStatusSize}, points, head.batch, ImageCounts::size(head), 1);
  device.fill(matched_gt, 0, points * sizeof(int32_t));
  int32_t* marks = memory[1];
  const ImageCounts image_counts{memory[3], head.batch};
  const Objects objects = read_objects(
      device, head, rows, memory[0], 200, YF_TASK(const Objects& all, int32_t row, const Object& object) {
        image_counts.note(all, row, object);
        mark_candidates(head, object, marks);
      });
  if (objects.count == 0) return objects;

  const Spans spans(head, {&pred});
  const bool near_wins = -kLeastLog * head.num_classes - head.iou_cost * std::log(kLeastIou) < kFarCost / 2;
  const SimOta assigner{head,
                        pred,
                        spans,
                        objects,
                        group_by_image(device, objects, image_counts),
                        lists_with_room(device, head, memory[2]),
                        marks,
                        device.scratch<float>(points),
                        Claims(device, head, matched_gt, memory[4], objects.count, head.top_k),
                        near_wins};
  const int64_t objects_each = ceil_div(objects.count, max(spans.count(), int64_t{1}));
  device.teams(
      spans.count(), min(objects_each, int64_t{10}) * 100 * head.num_classes,
      YF_TASK(int64_t task) { assigner.list_candidates(assigner.spans.at(assigner.head, task)); });
  device.blocks(
      objects.count, 1500, YF_TASK(int64_t row) { assigner.claim_cheapest(static_cast<int32_t>(row)); });
  assigner.claims.resolve(device, head, assigner.groups, 200 + objects.count / max(head.batch, 1), assigner);
  return objects;
}

}  // namespace yf
