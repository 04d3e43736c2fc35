// The Rule of task_aligned.h for upright boxes: the overlap is CIoU, or 0 if that is negative. Every Rule has
// these members. Rows and boxes come one per lane, and everything is in pixels.
#pragma once

#include "assign/needed_vectors.h"
#include "geometry/ciou.h"
#include "heads/v8/head.h"

namespace yf {

// CIoU adds its epsilon to the height of a box that is given by corners.
YF_INLINE BoxWithAngle by_corners(Floats left, Floats top, Floats right, Floats bottom) {
  return with_angle({cornered(left, right), {top, bottom, bottom - top + kEpsilon}});
}

// `box` is in pixels, and the result in units of so many.
YF_INLINE BoxWithAngle true_box(const Centred& box, float unit) {
  const Rectangles edges = to_rectangles(box);
  return by_corners(edges.x.low / unit, edges.y.low / unit, edges.x.high / unit, edges.y.high / unit);
}

// An object looks for points as if a short side were longer.
YF_INLINE Floats widened(const V8& head, Floats side) {
  return select(side < head.widen_below, head.widen_to, side);
}

// A few floats for each point of the batch, which a Rule decodes once for all objects.
struct PointFields {
  float* values;
  int64_t points;

  YF_INLINE float* at(int field, int64_t point) const { return values + field * points + point; }

  // With a `step` of 0, one point in every lane.
  YF_INLINE Floats load(int field, int64_t point, int step, Mask mask) const {
    return step ? yf::load(at(field, point), mask) : splat(*at(field, point));
  }
};

struct BoxRule {
  // So many blocks must fit a multiprocessor, which bounds their registers.
  static constexpr int kResidentBlocks = 4;
  static constexpr int kFields = 5;  // the edges, and the angle of the diagonal

  V8 head;
  Views pred;
  Objects objects;
  PointFields fields;

  // Fills the fields. One side at a time, so that few rows of logits are read at once.
  YF_INLINE void decode(const Span& span, const NeededVectors& needed) const {
    decode_sides(span, needed, [&](int side, int32_t i, Floats distance) {
      return V8::edge(cells_from(head, span.place, lane_index() + i), side, distance) *
             head.levels[span.place.level].stride;
    });
    needed.each([&](int32_t i, Mask mask, NeededVectors::Ahead) {
      const auto edge = [&](int side) { return fields.load(side, span.box + i, 1, mask); };
      store(fields.at(4, span.box + i), mask, by_corners(edge(0), edge(1), edge(2), edge(3)).angle);
    });
  }

  // Stores value(side, i, distance) in the first four fields.
  template <class Value>
  YF_INLINE void decode_sides(const Span& span, const NeededVectors& needed, Value value) const {
    const Cursor bins = pred.at(head, Part::kBox, span.place);
    YF_NO_UNROLL
    for (int side = 0; side < 4; ++side) {
      needed.each([&](int32_t i, Mask mask, NeededVectors::Ahead ahead) YF_INLINE_LAMBDA {
        bins.moved(ahead.first, int64_t{side + ahead.walks} * head.reg_max).prefetch_vector(head.reg_max);
        store(fields.at(side, span.box + i), mask, value(side, i, head.distance(bins.moved(i), side, mask)));
      });
    }
  }

  // An upright box around `region` that takes little work.
  YF_INLINE Rectangles reach(const Centred& box) const { return region(Ints{}, box, Mask{}); }

  // Where an object looks for points; an upright box around that; and which of some cells' points lie in it.
  YF_INLINE Rectangles region(Ints, const Centred& box, Mask) const {
    return to_rectangles({box.x, box.y, widened(head, box.w), widened(head, box.h)});
  }
  YF_INLINE Rectangles bounds(const Rectangles& region) const { return region; }
  YF_INLINE Mask contains(const Rectangles& region, int level, const Cells& cells) const {
    constexpr float kMargin = 1e-9f;
    const float stride = head.levels[level].stride;
    const Floats x = point_centre(cells.column, stride), y = point_centre(cells.row, stride);
    return (x - region.x.low > kMargin) & (region.x.high - x > kMargin) & (y - region.y.low > kMargin) &
           (region.y.high - y > kMargin);
  }

  // What `overlap` needs of an object, and of a strip's points or, with a `step` of 0, its first.
  YF_INLINE BoxWithAngle truth(Ints, const Centred& box, Mask) const { return true_box(box, 1.0f); }
  YF_INLINE BoxWithAngle predicted(const Strip& strip, int step, Mask mask) const {
    const int64_t point = int64_t{strip.place.image} * head.boxes + strip.point;
    const auto field = [&](int i) { return fields.load(i, point, step, mask); };
    const Floats top = field(1), bottom = field(3);
    return {{cornered(field(0), field(2)), {top, bottom, bottom - top + kEpsilon}}, field(4)};
  }

  YF_INLINE Floats overlap(const BoxWithAngle& predicted, const BoxWithAngle& truth, Mask) const {
    return max(ciou_with_grad(predicted, truth).value, 0.0f);
  }

  // A cheap bound, which spares most points the rest.
  YF_INLINE Floats overlap_at_most(const BoxWithAngle& predicted, const BoxWithAngle& truth) const {
    return yf::overlap(predicted, truth, kEpsilon).iou;
  }
};

// A Rule whose fields are filled at least for the points that are inside an object.
template <class Rule>
Rule decoded(Device& device, Rule rule, const Groups& groups) {
  const int64_t points = int64_t{rule.head.batch} * rule.head.boxes;
  rule.fields = {device.scratch<float>(Rule::kFields * points), points};
  const Spans spans(rule.head, {&rule.pred});
  device.teams(
      spans.count(), spans.cost(5 + 2 * rule.head.reg_max), YF_TASK(int64_t task) {
        const Span span = spans.at(rule.head, task);
        if (groups.counts[span.place.image] == 0) return;
        rule.decode(span, {rule.head, groups, span, [&](const Centred& box) { return rule.reach(box); }});
      });
  return rule;
}

}  // namespace yf
