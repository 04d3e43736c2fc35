// The terms of the YOLOv8 family's matched points. Few points are matched, so they are packed into full
// vectors, four lanes to a point: each lane takes the softmax of one side, and the four then swap distances.
#pragma once

#include "assign/overlap_rule.h"
#include "assign/task_aligned.h"
#include "loss/background.h"
#include "loss/terms.h"

namespace yf {

// Matched points, each in four neighbouring lanes: its left, top, right and bottom side.
struct MatchedPoints {
  Place first;  // of their span
  Ints places;  // in their span
  Mask mask;
  Ints rows;
  Floats weight;
  Cells cells;
  Centred truth;  // in pixels

  YF_INLINE static Ints side() { return lane_index() & 3; }

  // One lane of each point, for what counts once.
  YF_INLINE Mask once() const { return mask & (side() == 0); }

  // What the point's four lanes hold.
  YF_INLINE static Sides all_sides(Floats x) {
    const auto of_side = [&](int side) { return permute_lanes(x, (lane_index() & ~3) | side); };
    return {of_side(0), of_side(1), of_side(2), of_side(3)};
  }

  // Each lane takes its own.
  YF_INLINE static Floats by_side(const Sides& x) {
    return select(side() < 2, select(side() == 0, x.left, x.top), select(side() == 2, x.right, x.bottom));
  }
};

// What a box term tells each side's lane, in cells.
struct SideTarget {
  Floats wanted;  // the true distance
  Floats grad;    // of the box term by the predicted distance, scaled
};

// The box term of upright boxes: 1 - CIoU.
struct UprightBoxTerm {
  // A box term with outputs of its own clears their gradient here.
  template <class Acc>
  YF_INLINE void clear(const V8&, const Views&, Acc&, const Span&) const {}

  template <class Acc>
  YF_INLINE SideTarget operator()(const V8& head, const Views&, Acc& acc, const MatchedPoints& points,
                                  Floats distance) const {
    const BoxWithAngle truth = true_box(points.truth, head.levels[points.first.level].stride);
    const Sides edges = points.all_sides(V8::edge(points.cells, points.side(), distance));
    const IouWithGrad fit =
        ciou_with_grad(by_corners(edges.left, edges.top, edges.right, edges.bottom), truth);
    const Floats weight = head.lambda_box * points.weight;
    acc.add(V8::kBox, points.once(), weight * (1.0f - fit.value));
    const Floats x = points.cells.column + 0.5f, y = points.cells.row + 0.5f;
    return {points.by_side({x - truth.x.low, y - truth.y.low, truth.x.high - x, truth.y.high - y}),
            acc.scaled(V8::kBox, weight * points.by_side({fit.x.by_low(), fit.y.by_low(), -fit.x.by_high(),
                                                          -fit.y.by_high()}))};
  }
};

template <class AHead, class BoxTerm>
struct Foreground {
  AHead head;
  Views pred;
  Spans spans;
  Objects objects;
  Matches matches;
  const float* class_weights;
  BoxTerm box_term;

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const Span span = spans.at(head, task);
    const InOut box = acc.at(head, pred, Part::kBox, span.place);
    const int32_t* links = matches.matched_gt + span.box;
    const InOut scores = acc.at(head, pred, Part::kClasses, span.place);
    prefetch_matched(scores.in, objects, links, span.count);
    if (Acc::kBackward) prefetch_matched(scores.out, objects, links, span.count);
    acc.clear(box, span.count, 4 * int64_t{head.reg_max});
    box_term.clear(head, pred, acc, span);
    box.in.prefetch_marked(links, span.count, 4 * int64_t{head.reg_max});
    pack_marked<4>(links, span.count, [&](Ints places, Mask mask) {
      const Ints rows = objects.checked(gather(links, places, mask)) - 1;
      mask = rows >= 0;
      const PickedInOut sides = box.picked(places, MatchedPoints::side() * head.reg_max);
      const Channels<PickedCursor> bins(sides.in, head.reg_max == 1 ? 0 : head.reg_max, mask);
      float* weights = matches.weights + span.box;
      const MatchedPoints points{span.place,
                                 places,
                                 mask,
                                 rows,
                                 matches.weight(gather(weights, places, mask), rows, mask),
                                 cells_from(head, span.place, places),
                                 in_pixels(head, objects.boxes(rows, mask))};
      if constexpr (Acc::kForward) {  // saved for backward
        sync_lanes();
        each_lane(points.once(), [&](int lane) { weights[own(places, lane)] = own(points.weight, lane); });
      }
      acc.add_to_normalizer(points.once(), points.weight);
      emit_class(acc, points);
      const BinSoftmax<PickedCursor> softmax(bins);
      const Floats distance = head.reg_max == 1 ? sides.load(0, mask) : softmax.mean;
      const SideTarget target = box_term(head, pred, acc, points, distance);
      if (head.reg_max == 1) {
        emit_l1(acc, points, sides, distance, target);
      } else {
        emit_dfl(acc, points, sides, bins, softmax, target);
      }
    });
  }

  // Background has counted this score with a target of 0. A target t changes the cross-entropy of z by -z t.
  template <class Acc>
  YF_INLINE void emit_class(Acc& acc, const MatchedPoints& points) const {
    const Mask mask = points.once();
    const Ints labels = gather(objects.label, points.rows, mask);
    const PickedInOut score = acc.at(head, pred, Part::kClasses, points.first).picked(points.places, labels);
    const Floats logit = score.load(0, mask);
    const Floats gain =
        head.lambda_class * (class_weights ? gather(class_weights, labels, mask) : splat(1.0f));
    emit(acc, AHead::kClass, score, 0, mask,
         gain * ValueAndGrad{-logit * points.weight, sigmoid(logit) - points.weight});
  }

  YF_INLINE Floats side_weight(const MatchedPoints& points) const {
    return 0.25f * head.lambda_distance * points.weight;
  }

  // In units of the image.
  template <class Acc>
  YF_INLINE void emit_l1(Acc& acc, const MatchedPoints& points, const PickedInOut& sides, Floats distance,
                         const SideTarget& target) const {
    const Floats unit = head.levels[points.first.level].stride /
                        select((points.side() & 1) != 0, head.height, splat(head.width));
    const ValueAndGrad error = side_weight(points) * unit * absolute_error(distance, target.wanted);
    acc.add(AHead::kDistance, points.mask, error.value);
    acc.store(sides, 0, points.mask, target.grad + acc.scaled(AHead::kDistance, error.grad));
  }

  // The distribution focal loss: the cross-entropy against the two bins around the true distance. The mean's
  // derivative by a bin's logit is p (bin - mean).
  template <class Acc>
  YF_INLINE void emit_dfl(Acc& acc, const MatchedPoints& points, const PickedInOut& sides,
                          const Channels<PickedCursor>& bins, const BinSoftmax<PickedCursor>& softmax,
                          const SideTarget& target) const {
    const Floats wanted = clamp(target.wanted, 0.0f, static_cast<float>(head.reg_max - 1.01));
    const Floats weight = side_weight(points), per_total = 1.0f / softmax.total;
    const auto label = [&](int32_t bin) { return max(1.0f - abs(wanted - to_float(bin)), 0.0f); };
    if constexpr (Acc::kForward) {
      Floats entropy = log(softmax.total);
      bins.each([&](int32_t bin, Floats logit) { entropy += weighted(label(bin), softmax.peak - logit); });
      acc.add(AHead::kDistance, points.mask, weight * entropy);
    }
    if constexpr (Acc::kBackward) {
      softmax.weights.each([&](int32_t bin, Floats of_bin) {
        const Floats p = of_bin * per_total;
        acc.store(sides, bin, points.mask,
                  target.grad * p * (to_float(bin) - softmax.mean) +
                      acc.scaled(AHead::kDistance, weight * (p - label(bin))));
      });
    }
  }
};

// What Foreground adds to the normalizer, in the same lanes and order.
struct WeightSum {
  Head head;
  Spans spans;
  Matches matches;

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const Span span = spans.at(head, task);
    const int32_t* links = matches.matched_gt + span.box;
    pack_marked<4>(links, span.count, [&](Ints places, Mask mask) {
      mask = mask & (MatchedPoints::side() == 0);
      acc.add_to_normalizer(mask, matches.weight(gather(matches.weights + span.box, places, mask),
                                                 gather(links, places, mask) - 1, mask));
    });
  }
};

// assign_task_aligned with the plain Rule.
std::pair<Objects, Matches> match_by_boxes(Device& device, const V8& head, const Views& pred,
                                           const Tensor& rows, int32_t* memory);

// The matches that a pass works with. Forward finds and saves them with assign(memory); backward reads them.
template <class Pass, class Assign, class More = NothingMore>
std::pair<Objects, Matches> matches_of(Pass& pass, const Head& head, Assign assign, const More& more = {}) {
  const auto found = Pass::kForward ? assign(pass.saved + 1)
                                    : std::pair{read_objects(pass.device, head, pass.targets[0], more),
                                                Matches::in(pass.saved + 1, head)};
  pass.status = found.first.status;
  return found;
}

// Runs the terms that the whole family has. `more_tasks` reserves room for a head's own runs.
template <class Pass, class AHead, class BoxTerm>
void run_detection_terms(Pass& pass, const AHead& head, const Objects& objects, const Matches& matches,
                         BoxTerm box_term, int64_t more_tasks = 0) {
  const float* weights = pass.device.upload(head.class_weights, head.num_classes);
  const Background<AHead::kClass> background(head, pass.pred, pass.grads, head.lambda_class, weights);
  const Spans spans(head, {&pass.pred});
  const int64_t matched_each = min(spans.share_of(int64_t{head.top_k} * objects.count), int64_t{kTaskBoxes});
  pass.normalized_terms = AHead::kWeightedTerms;
  pass.foresee_normalizer(spans.count(), spans.cost(0.2) + 5 * matched_each, WeightSum{head, spans, matches});
  pass.reserve(background.tasks() + spans.count() + more_tasks);
  pass.run(background.tasks(), background.cost(), background);
  pass.run(spans.count(),
           spans.cost(cost_in<Pass>(0.2, head.reg_max)) + matched_each * (50 + 20 * head.reg_max),
           Foreground<AHead, BoxTerm>{head, pass.pred, spans, objects, matches, weights, box_term});
}

}  // namespace yf
