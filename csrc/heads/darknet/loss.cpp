// The losses of YOLOv2, YOLO9000 and YOLOv3. One pass over the slots decodes each box, tests it against the
// image's objects for the ignore mask, and emits its terms; class logits are read only at positive slots.
// Forward saves the verdicts, so backward needs no IoU for the mask.
#include "heads/darknet/ignore.h"
#include "heads/darknet/targets.h"

namespace yf {
namespace {

// Where the two differ. YOLOv2 has squared errors, each with a weight.
YF_INLINE float box_gain(const V2& head) { return head.lambda_coord; }
YF_INLINE float class_gain(const V2& head) { return head.lambda_class; }
YF_INLINE ValueAndGrad offset_term(const V2&, Floats logit, Floats target) {
  return 0.5f * squared_error(Logistic(logit), target);
}
YF_INLINE ValueAndGrad objectness_term(const V2& head, Floats logit, Floats target, Mask positive) {
  return select(positive, 0.5f * head.lambda_obj, splat(0.5f * head.lambda_noobj)) *
         squared_error(Logistic(logit), target);
}

// YOLOv3 has cross-entropies.
YF_INLINE float box_gain(const V3&) { return 1.0f; }
YF_INLINE float class_gain(const V3&) { return 1.0f; }
YF_INLINE ValueAndGrad offset_term(const V3&, Floats logit, Floats target) {
  return divergence(Logistic(logit), target);
}
YF_INLINE ValueAndGrad objectness_term(const V3&, Floats logit, Floats target, Mask) {
  return cross_entropy(Logistic(logit), target);
}

// The squared error of a size's logarithm, and its derivative by the logit.
YF_INLINE ValueAndGrad size_term(const LevelCoding& coding, Floats logit, Floats target) {
  const ValueAndGrad error = squared_error(coding.log_size(logit), target);
  return {error.value, error.grad * coding.log_size_grad(logit)};
}

template <class AHead, class Acc>
YF_INLINE void emit_box(const AHead& head, const LevelCoding& coding, Acc& acc, const InOut& slot, Mask mask,
                        const Code& logits, const Code& code, Floats weight) {
  emit(acc, AHead::kBox, slot, 0, mask, weight * offset_term(head, logits.x, coding.sigmoid_for(code.x)));
  emit(acc, AHead::kBox, slot, 1, mask, weight * offset_term(head, logits.y, coding.sigmoid_for(code.y)));
  emit(acc, AHead::kBox, slot, 2, mask, 0.5f * weight * size_term(coding, logits.w, code.w));
  emit(acc, AHead::kBox, slot, 3, mask, 0.5f * weight * size_term(coding, logits.h, code.h));
}

// Early in training, YOLOv2 pulls the boxes without an object to their anchors.
template <class Acc>
YF_INLINE void emit_prior(const V2& head, Acc& acc, const InOut& slot, Mask mask, const int64_t* seen) {
  if (!seen || *seen >= head.prior_images) return;
  const Code anchor{splat(0.5f), splat(0.5f), splat(0.0f), splat(0.0f)};
  emit_box(head, LevelCoding{}, acc, slot, mask, load_code(slot.in, mask), anchor, splat(head.lambda_prior));
}
template <class Acc>
YF_INLINE void emit_prior(const V3&, Acc&, const InOut&, Mask, const int64_t*) {}

template <class AHead, class Targets>
struct DarknetTerms {
  AHead head;
  Views pred;
  Spans spans;
  Targets targets;
  Groups groups;
  const int64_t* seen;
  int32_t* verdicts;

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const Span span = spans.at(head, task);
    const InOut first = acc.at(head, pred, Part::kBox, span.place);
    acc.clear(first, span.count, 5 + head.num_classes);
    targets.prefetch(first.in, span, 5 + head.num_classes);

    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Mask mask = first_lanes(span.count - i);
      const InOut slot = first.moved(i);
      Acc::kForward ? slot.in.look_ahead(5) : slot.in.moved(0, 4).look_ahead(1);
      const Ints verdict =
          Acc::kForward ? judge(span, i, slot.in, mask) : load(verdicts + span.box + i, mask);
      auto wanted = targets.at(head, span, i, mask, verdict);
      if (kChecksEncoding<Acc>) targets.check(head, mask, wanted);
      const Mask positive = wanted.objectness != 0.0f;
      if (any(positive))
        emit_positives(acc, slot, span.place, cells_from(head, span.place, lane_index() + i), positive,
                       wanted);
      emit(acc, AHead::kObjectness, slot, 4, mask & (positive | (verdict != kIgnored)),
           objectness_term(head, slot.load(4, mask), wanted.objectness, positive));
      emit_prior(head, acc, slot, mask & !positive, seen);
    }
  }

  // Finds and saves the verdicts of a span's slots from the i-th on.
  YF_INLINE Ints judge(const Span& span, int32_t i, const Cursor& slot, Mask mask) const {
    Ints verdict = splat(0);
    if (groups.counts[span.place.image] > 0) {
      const Cells cells = cells_from(head, span.place, lane_index() + i);
      const Centred box =
          head.to_box(span.place, cells, head.to_code(span.place.level, load_code(slot, mask)));
      verdict = overlap_verdicts(head, groups, span.place.image, to_rectangles(box), mask);
    }
    store(verdicts + span.box + i, mask, verdict);
    return verdict;
  }

  template <class Acc>
  YF_INLINE void emit_positives(Acc& acc, const InOut& slot, Place place, const Cells& cells, Mask positive,
                                typename Targets::Wanted& wanted) const {
    const Code logits = load_code(slot.in, positive);
    const TrueBoxes truth = targets.boxes(head, place, cells, positive, wanted);
    const Floats size_weight = 2.0f - min(truth.box.w, 1.0f) * min(truth.box.h, 1.0f);
    emit_box(head, head.codings[place.level], acc, slot, positive, logits, truth.code,
             box_gain(head) * size_weight);
    if (head.rescore) {
      const Rectangles predicted =
          to_rectangles(head.to_box(place, cells, head.to_code(place.level, logits)));
      wanted.objectness *= select(positive, overlap(predicted, to_rectangles(truth.box)).iou, 0.0f);
    }
    for (const int lane : SetLanes(positive)) {
      targets.emit_labels(head, acc, slot.moved(0, 5).turned(lane), class_gain(head), place.level, wanted,
                          lane);
    }
  }
};

// The boxes that an encoding holds, which form its ignore mask.
BoxLists list_encoded(Device& device, const Darknet& head, const DenseTargets& targets, const Spans& spans) {
  const BoxLists lists = lists_with_room(device, head, zeroed(device, head.batch)[0]);
  device.teams(
      spans.count(), spans.cost(3), YF_TASK(int64_t task) {
        const Span span = spans.at(head, task);
        for (int32_t i = 0; i < span.count; i += kLanes) {
          const auto wanted = targets.at(head, span, i, first_lanes(span.count - i), splat(0));
          const Mask positive = wanted.objectness != 0.0f;
          if (!any(positive)) continue;
          const Cells cells = cells_from(head, span.place, lane_index() + i);
          lists.append(span.place.image, positive,
                       targets.boxes(head, span.place, cells, positive, wanted).box);
        }
      });
  return lists;
}

template <class AHead, class Pass, class Targets>
void run_terms(const AHead& head, Pass& pass, const Spans& spans, const Targets& targets,
               const Groups& groups, int64_t objects) {
  pass.reserve(spans.count());
  pass.run(spans.count(),
           spans.cost(cost_in<Pass>(8, 2 + head.num_classes / 8)) +
               spans.share_of(objects) * (100 + 2 * head.num_classes),
           DarknetTerms<AHead, Targets>{head, pass.pred, spans, targets, groups, pass.seen, pass.saved});
}

template <class AHead, class Pass>
void darknet_loss(const AHead& head, Pass& pass) {
  Groups groups;  // only forward needs them
  if (pass.encoded) {
    const DenseTargets targets{head.view_encoding(pass.targets),
                               pass.device.upload(head.tree, head.num_classes)};
    const Spans spans(head, {&pass.pred, &targets.encoded, pass.grads});
    if (Pass::kForward) groups = {list_encoded(pass.device, head, targets, spans)};
    return run_terms(head, pass, spans, targets, groups, 0);
  }
  const Slots slots = claim_slots(pass.device, head, pass.targets[0], Pass::kForward ? &groups : nullptr);
  pass.status = slots.objects.status;
  run_terms(head, pass, Spans(head, {&pass.pred, pass.grads}), RowTargets{slots}, groups,
            slots.objects.count);
}

}  // namespace

template <class Pass>
void V2::loss(Pass& pass) const {
  darknet_loss(*this, pass);
}

template <class Pass>
void V3::loss(Pass& pass) const {
  darknet_loss(*this, pass);
}

YF_DEFINE_PASSES(V2);
YF_DEFINE_PASSES(V3);

}  // namespace yf
