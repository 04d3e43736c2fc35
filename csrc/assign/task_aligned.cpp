// Everything here is in pixels. An object ranks only the points inside it.
#include "assign/task_aligned.h"

#include "assign/points.h"

namespace yf {
namespace {

constexpr float kMargin = 1e-9f;

// Where an object looks for points.
template <class F>
YF_INLINE Rectangle<F> region_of(const Head& head, F x, F y, F w, F h) {
  return {centred(x, select(w < head.widen_below, head.widen_to, w)),
          centred(y, select(h < head.widen_below, head.widen_to, h))};
}

template <class F>
YF_INLINE Mask is_inside(const Rectangle<F>& region, Floats x, Floats y) {
  return (x - region.x.low > kMargin) & (region.x.high - x > kMargin) & (y - region.y.low > kMargin) &
         (region.y.high - y > kMargin);
}

YF_INLINE Floats overlap_of(const Outline& predicted, const Outline& truth) {
  return max(ciou_fit(predicted, truth).value, 0.0f);
}

YF_INLINE Floats metric_of(const Head& head, Floats logit, Floats overlap) {
  return power(sigmoid(logit), head.alpha) * power(overlap, head.beta);
}

struct Aligner {
  Head head;
  Views pred;
  Spans spans;
  Objects objects;
  Groups groups;
  Assignment assignment;  // owners start as claims, and weights as metrics
  int64_t points;
  float* fields;  // [5][points]: the predicted edges and angle. Once a point is settled, [0] has its overlap.
  int32_t* chains;  // by row: the object's points, as the point's number in its image plus 1
  int32_t* nexts;   // by point

  YF_INLINE Outline predicted(int64_t point, Mask mask) const {
    const auto field = [&](int i) { return load(fields + i * points + point, mask); };
    return {by_corners(field(0), field(1), field(2), field(3)), field(4)};
  }

  // One side at a time, so that few rows of logits are read at once.
  YF_INLINE void decode(const Span& span) const {
    const Level& level = head.levels[span.place.level];
    const Cursor bins = pred.at(head, Part::kBox, span.place);
    for (int field = 0; field < 5 && groups.counts[span.place.image] > 0; ++field) {
      for (int32_t i = 0; i < span.count; i += kLanes) {
        const Mask mask = first_lanes(span.count - i);
        Floats value;
        if (field < 4) {
          bins.moved(i, int64_t{field} * head.reg_max).look_ahead(head.reg_max);
          const Floats distance = v8_distance(head, bins.moved(i), field, mask).mean;
          value = v8_edge(cells_from(level, span.cell + i), field, distance) * level.stride;
        } else {
          value = outline(predicted(span.box + i, mask)).angle;
        }
        store(fields + field * points + span.box + i, mask, value);
      }
    }
  }

  YF_INLINE void take_best(int32_t row) const {
    const Object object = objects.at(row);
    if (object.image < 0) return;
    const Centred box = in_pixels(head, in_every_lane(object));
    const Outline truth = true_outline(box, 1.0f);
    const Rectangle<float> region =
        region_of(head, at_lane(box.x, 0), at_lane(box.y, 0), at_lane(box.w, 0), at_lane(box.h, 0));
    const int64_t image_first = int64_t{object.image} * head.boxes;
    const auto scan = [&](Best& best) {
      for (int level = head.level_count - 1; level >= 0; --level) {  // coarse levels raise the floor cheaply
        const float stride = head.levels[level].stride;
        scan_region(head, object.image, level, region,
                    [&](Place place, const Cells& cells, Mask mask, int32_t point) {
                      mask = mask & is_inside(region, point_centre(cells.column, stride),
                                              point_centre(cells.row, stride));
                      const Outline ours = predicted(image_first + point, mask);
                      const Floats iou =
                          overlap(ours, truth, kEpsilon).iou;  // the metric is at most its power
                      mask = mask & (iou != 0.0f) & !(power(iou, head.beta) < best.floor().merit);
                      if (!any(mask)) return;
                      const Floats logit = pred.at(head, Part::kClasses, place).load(object.label, mask);
                      best.offer(mask, metric_of(head, logit, overlap_of(ours, truth)), lane_index() + point);
                    });
      }
    };
    choose_best(head.top_k, 0.0f, scan, [&](Mask mask, Floats, Ints taken) {
      take_points(assignment.owners + image_first, row, mask, taken);
    });
  }

  YF_INLINE void settle(const Span& span) const {
    const Level& level = head.levels[span.place.level];
    for (int32_t i = 0; i < span.count; i += kLanes) {
      const int64_t point = span.box + i;
      const Ints claims = load(assignment.owners + point, first_lanes(span.count - i));
      const Mask owned = claims > 0;
      if (!any(owned)) continue;
      const Cells cells = cells_from(level, span.cell + i);
      const Outline ours = predicted(point, owned);
      const Ints owners = settle_claims(claims, groups, span.place.image, [&](int lane) {
        const Outline one{in_every_lane(ours, lane), splat(at_lane(ours.angle, lane))};
        const Floats x = point_centre(splat(at_lane(cells.column, lane)), level.stride);
        const Floats y = point_centre(splat(at_lane(cells.row, lane)), level.stride);
        return [this, one, x, y](int64_t first, Mask mask) {
          const Centred box = in_pixels(head, groups.boxes(first, mask));
          mask = mask & is_inside(region_of(head, box.x, box.y, box.w, box.h), x, y);
          return any(mask) ? select(mask, overlap_of(one, true_outline(box, 1.0f)), 0.0f) : splat(0.0f);
        };
      });
      const Floats overlaps =
          overlap_of(ours, true_outline(in_pixels(head, objects.boxes(owners - 1, owned)), 1.0f));
      const Floats logits = pred.at(head, Part::kClasses, span.place)
                                .moved(i)
                                .load_picked(gather(objects.label, owners - 1, owned), owned);
      store(assignment.owners + point, owned, owners);
      store(assignment.weights + point, owned, metric_of(head, logits, overlaps));
      store(fields + point, owned, overlaps);
      each_lane(owned, [&](int lane) {
        nexts[point + lane] =
            atomic_exchange(chains + own(owners, lane) - 1, level.first_box + span.cell + i + lane + 1);
      });
    }
  }

  // On one lane: applies top_k2 to an object's points, and turns their metrics into weights.
  YF_INLINE void weigh(int32_t row) const {
    if (!chains[row]) return;
    const int64_t image_first = int64_t{objects.image[row]} * head.boxes;
    float* weights = assignment.weights + image_first;
    const auto each_point = [&](auto visit) {
      for (int32_t link = chains[row]; link; link = nexts[image_first + link - 1]) {
        visit(Rank{with_nan_first(weights[link - 1]), link - 1});
      }
    };
    const auto before = [](Rank a, Rank b) { return comes_before(a.merit, a.point, b.merit, b.point); };

    Rank last{-1.0f, 0};  // of the points that stay
    if (head.top_k2 > 0 && head.top_k2 != head.top_k) {
      last = {kInfinity, -1};
      for (int32_t kept = 0; kept < head.top_k2; ++kept) {
        Rank next{0.0f, -1};
        each_point([&](Rank rank) { next = before(last, rank) && before(rank, next) ? rank : next; });
        if (next.point < 0) break;
        last = next;
      }
    }
    float best_overlap = 0.0f, best_metric = 0.0f;
    each_point([&](Rank rank) {
      if (before(last, rank)) return;
      best_overlap = max(best_overlap, fields[image_first + rank.point]);
      best_metric = max(best_metric, rank.merit);
    });
    each_point([&](Rank rank) {
      const bool released = before(last, rank);
      weights[rank.point] = released ? 0.0f : weights[rank.point] * (best_overlap / (best_metric + kMargin));
      if (released) assignment.owners[image_first + rank.point] = 0;
    });
  }
};

}  // namespace

Objects assign_aligned(Device& device, const Head& head, const Views& pred, const Tensor& rows,
                       Assignment assignment) {
  const int64_t points = int64_t{head.batch} * head.boxes;
  const auto memory = zeroed(device, int{kStatusSize}, rows.size[0], Census::size(head));
  device.fill(assignment.owners, 0, 2 * points * sizeof(int32_t));  // and the weights, which follow them
  const Census census{memory[2], head.batch};
  const Objects objects = read_objects(
      device, head, rows, memory[0], 0,
      YF_TASK(const Objects& all, int32_t row, const Object& object) { census.note(all, row, object); });
  if (objects.count == 0) return objects;

  float* fields = device.scratch<float>(6 * points);
  const Spans spans(head, {&pred});
  const Aligner aligner{
      head,       pred,   spans,  objects,   group_by_image(device, objects, census),
      assignment, points, fields, memory[1], reinterpret_cast<int32_t*>(fields + 5 * points)};
  device.teams(
      spans.count(), spans.cost(5 + 2 * head.reg_max),
      YF_TASK(int64_t task) { aligner.decode(aligner.spans.at(aligner.head, task)); });
  device.teams(
      objects.count, 500 + head.boxes / 4,
      YF_TASK(int64_t row) { aligner.take_best(static_cast<int32_t>(row)); });
  device.teams(
      spans.count(), spans.cost(0.2) + 1000 * int64_t{objects.count} / max(spans.count(), int64_t{1}),
      YF_TASK(int64_t task) { aligner.settle(aligner.spans.at(aligner.head, task)); });
  device.each(
      objects.count, 100, YF_TASK(int64_t row) { aligner.weigh(static_cast<int32_t>(row)); });
  return objects;
}

}  // namespace yf
