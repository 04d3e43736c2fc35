// Everything here is in pixels. A candidate is a point near some object's centre.
#include "assign/simota.h"

#include "assign/points.h"

namespace yf {
namespace {

constexpr float kFarCost = 1e6f, kLeastLog = -100.0f, kLeastIou = 1e-8f;

template <class F>
YF_INLINE auto is_near(const Head& head, float stride, F column, F row, F x, F y) {
  const float radius = head.center_radius * stride;
  return (abs(point_centre(column, stride) - x) < radius) & (abs(point_centre(row, stride) - y) < radius);
}

YF_INLINE Rectangle<float> around(const Head& head, const Object& object, float radius) {
  return {centred(object.x * head.width, 2 * radius), centred(object.y * head.height, 2 * radius)};
}

YF_INLINE void mark_candidates(const Head& head, const Object& object, int32_t* marks) {
  for (int i = 0; i < head.level_count; ++i) {
    const Level& level = head.levels[i];
    const Rectangle<float> region = around(head, object, head.center_radius * level.stride);
    const CellRange columns = cells_covering(region.x, level.stride, level.columns);
    const CellRange rows = cells_covering(region.y, level.stride, level.rows);
    for (int32_t row = rows.first; row <= rows.last; ++row) {
      for (int32_t column = columns.first; column <= columns.last; ++column) {
        if (is_near(head, level.stride, to_float(column), to_float(row), object.x * head.width,
                    object.y * head.height)) {
          atomic_exchange(marks + box_number(head, {object.image, i, 0, row, column}), 1);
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
YF_INLINE Floats background_cost(const Head& head, const Cursor& point, Mask mask) {
  const Floats objectness = sigmoid(point.load(4, mask));
  Floats cost = splat(0.0f);
  for (int32_t first = 0; first < head.num_classes; first += 4) {
    Floats product = splat(1.0f);
    if (first + 32 < head.num_classes) point.moved(0, 5 + first + 32).prefetch(kLanes, 4);
    for (int32_t label = first; label < min(first + 4, head.num_classes); ++label) {
      const Floats rest = 1.0f - score_of(point.load(5 + label, mask), objectness);
      product *= select(rest == 0.0f, 1.0f, rest);
      cost -= select(rest == 0.0f, kLeastLog, splat(0.0f));
    }
    cost -= log(product);
  }
  return cost;
}

// Minus the cost of a point for an object.
YF_INLINE Floats merit_of(const Head& head, const Centred& predicted, const Centred& truth, Floats background,
                          Floats score, Mask near) {
  const Floats class_cost = background + (max(log(1.0f - score), kLeastLog) - max(log(score), kLeastLog));
  const Floats iou = overlap(to_rectangles(predicted), to_rectangles(truth)).iou;
  return -(class_cost - head.iou_cost * log(iou + kLeastIou) + select(near, 0.0f, splat(kFarCost)));
}

struct Matcher {
  Head head;
  Views pred;
  Spans spans;
  Objects objects;
  Groups groups;
  BoxLists candidates;
  const int32_t* marks;  // by point: whether it is a candidate
  float* backgrounds;    // by point
  int32_t* owners;       // by point; claims at first
  bool near_wins;        // whether every near point is cheaper than every far one

  YF_INLINE void list_candidates(const Span& span) const {
    pred.at(head, Part::kBox, span.place).prefetch_marked(marks + span.box, span.count, 5 + head.num_classes);
    const Level& level = head.levels[span.place.level];
    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Mask marked = load(marks + span.box + i, first_lanes(span.count - i)) != 0;
      if (!any(marked)) continue;
      const Cursor point = pred.at(head, Part::kBox, span.place).moved(i);
      candidates.append(span.place.image, marked,
                        yolox_box(level.stride, cells_from(level, span.cell + i), load_code(point, marked)));
      store(backgrounds + span.box + i, marked, background_cost(head, point, marked));
    }
  }

  // As many points as the best IoUs add up to. They are added in sorted order, whatever the list's.
  YF_INLINE int32_t quota(int32_t image, const Rectangles& truth) const {
    float sum = 0.0f;
    const auto scan = [&](Best& best) {
      for (int32_t first = 0, count = candidates.counts[image]; first < count; first += kLanes) {
        const Mask mask = first_lanes(count - first);
        const Floats iou =
            overlap(to_rectangles(candidates.boxes(candidates.begin(image) + first, mask)), truth).iou;
        const Mask counts = mask & (iou >= best.floor().merit) & (iou > 0.0f);
        if (any(counts)) best.offer(counts, iou, lane_index() + first);
      }
    };
    choose_best(head.top_k, 0.0f, scan,
                [&](Mask mask, Floats ious, Ints) { sum += sum_lanes(select(mask, ious, 0.0f)); });
    return truncate(clamp(sum, 1.0f, to_float(head.top_k)));
  }

  YF_INLINE void take_cheapest(int32_t row) const {
    const Object object = objects.at(row);
    if (object.image < 0) return;
    const Centred truth = in_pixels(head, in_every_lane(object));
    const int32_t wanted = quota(object.image, to_rectangles(truth));
    const int64_t image_first = int64_t{object.image} * head.boxes;
    const auto each_strip = [&](bool near_only, auto visit) {
      for (int level = 0; level < head.level_count; ++level) {
        const float stride = head.levels[level].stride;
        const Rectangle<float> region =
            around(head, object, near_only ? head.center_radius * stride : kInfinity);
        scan_region(head, object.image, level, region,
                    [&](Place place, const Cells& cells, Mask mask, int32_t point) {
                      const Mask near =
                          mask & is_near(head, stride, cells.column, cells.row, truth.x, truth.y);
                      mask = near_only ? near : load(marks + image_first + point, mask) != 0;
                      if (any(mask)) visit(place, cells, mask, near, point);
                    });
      }
    };
    int32_t near_count = 0;
    each_strip(true, [&](Place, const Cells&, Mask mask, Mask, int32_t) {
      near_count += count_bits(lane_bits(mask));
    });

    const auto scan = [&](Best& best) {
      each_strip(near_wins && near_count >= wanted, [&](Place place, const Cells& cells, Mask mask, Mask near,
                                                        int32_t point) {
        const Cursor output = pred.at(head, Part::kBox, place);
        const Centred predicted = yolox_box(head.levels[place.level].stride, cells, load_code(output, mask));
        const Floats score = score_of(output.load(5 + object.label, mask), sigmoid(output.load(4, mask)));
        const Floats background = load(backgrounds + image_first + point, mask);
        best.offer(mask, merit_of(head, predicted, truth, background, score, near), lane_index() + point);
      });
    };
    choose_best(wanted, -kInfinity, scan,
                [&](Mask mask, Floats, Ints taken) { take_points(owners + image_first, row, mask, taken); });
  }

  YF_INLINE void settle(const Span& span) const {
    const Level& level = head.levels[span.place.level];
    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Ints claims = load(owners + span.box + i, first_lanes(span.count - i));
      const Mask contested = claims == kContested;
      if (!any(contested)) continue;
      const Cursor points = pred.at(head, Part::kBox, span.place).moved(i);
      const Cells cells = cells_from(level, span.cell + i);
      const Centred boxes = yolox_box(level.stride, cells, load_code(points, contested));
      const Floats objectness = sigmoid(points.load(4, contested)),
                   background = load(backgrounds + span.box + i, contested);
      const Ints settled = settle_claims(claims, groups, span.place.image, [&](int lane) {
        const auto of_lane = [=](Floats x) { return splat(at_lane(x, lane)); };
        return [this, stride = level.stride, classes = points.moved(0, 5).pinned(lane),
                box = Centred{of_lane(boxes.x), of_lane(boxes.y), of_lane(boxes.w), of_lane(boxes.h)},
                cell = Cells{of_lane(cells.column), of_lane(cells.row)}, own_objectness = of_lane(objectness),
                own_background = of_lane(background)](int64_t first, Mask mask) {
          const Centred truth = in_pixels(head, groups.boxes(first, mask));
          const Mask near = mask & is_near(head, stride, cell.column, cell.row, truth.x, truth.y);
          if (near_wins) mask = near;
          if (!any(mask)) return splat(-kInfinity);
          const Floats score =
              score_of(classes.load_picked(load(groups.labels + first, mask), mask), own_objectness);
          return select(mask, merit_of(head, box, truth, own_background, score, near), -kInfinity);
        };
      });
      store(owners + span.box + i, contested, settled);
    }
  }
};

}  // namespace

Objects assign_simota(Device& device, const Head& head, const Views& pred, const Tensor& rows,
                      int32_t* owners) {
  const int64_t points = int64_t{head.batch} * head.boxes;
  const auto memory = zeroed(device, int{kStatusSize}, points, head.batch, Census::size(head));
  device.fill(owners, 0, points * sizeof(int32_t));
  int32_t* marks = memory[1];
  const Census census{memory[3], head.batch};
  const Objects objects = read_objects(
      device, head, rows, memory[0], 200, YF_TASK(const Objects& all, int32_t row, const Object& object) {
        census.note(all, row, object);
        mark_candidates(head, object, marks);
      });
  if (objects.count == 0) return objects;

  const Spans spans(head, {&pred});
  const bool near_wins = -kLeastLog * head.num_classes - head.iou_cost * std::log(kLeastIou) < kFarCost / 2;
  const Matcher matcher{head,
                        pred,
                        spans,
                        objects,
                        group_by_image(device, objects, census),
                        lists_with_room(device, head, memory[2]),
                        marks,
                        device.scratch<float>(points),
                        owners,
                        near_wins};
  const int64_t objects_each = ceil_div(objects.count, max(spans.count(), int64_t{1}));
  device.teams(
      spans.count(), min(objects_each, int64_t{10}) * 100 * head.num_classes,
      YF_TASK(int64_t task) { matcher.list_candidates(matcher.spans.at(matcher.head, task)); });
  device.teams(
      objects.count, 1500, YF_TASK(int64_t row) { matcher.take_cheapest(static_cast<int32_t>(row)); });
  device.teams(
      spans.count(), spans.cost(0.2) + 200 * objects_each,
      YF_TASK(int64_t task) { matcher.settle(matcher.spans.at(matcher.head, task)); });
  return objects;
}

}  // namespace yf
