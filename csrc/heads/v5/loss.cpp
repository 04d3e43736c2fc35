// The loss of YOLOv5. Every slot has an objectness term; the few that have entries, the positives, are packed
// into full vectors for CIoU, and only their classes are read. No list of targets or dense target is built.
#include "assign/anchor_ratio.h"
#include "geometry/ciou.h"
#include "loss/terms.h"

namespace yf {
namespace {

constexpr int kSteps = Entries::kSteps;

// A CPU does all of a span while it is in cache. On a GPU a span's classes would queue up in one warp, and
// the registers that positives need would slow the clearing of the gradient, so each has tasks of its own.
constexpr bool kSplitsSpans = kBlockTeams > 1;

YF_INLINE ValueAndGrad focal_cross_entropy(const V5& head, const Logistic& output, Floats target,
                                           float positive_weight) {
  const ValueAndGrad plain = cross_entropy(output, target, positive_weight);
  if (head.focal_gamma == 0.0f) return plain;
  const Floats miss = max(output.p * (1.0f - target) + output.q * target, 0x1p-126f);
  const Floats balance = head.focal_alpha * target + (1.0f - head.focal_alpha) * (1.0f - target);
  const Floats log_grad = head.focal_gamma * (1.0f - 2.0f * target) * (output.p * output.q / miss);
  return balance * power(miss, head.focal_gamma) *
         ValueAndGrad{plain.value, plain.grad + plain.value * log_grad};
}

struct V5Terms {
  V5 head;
  Views pred;
  Spans spans;
  Entries entries;
  float* logits;  // saved: the objectness logits, which cost a cache line each where they are

  YF_INLINE ValueAndGrad objectness_term(Place place, Floats logit, Floats target) const {
    const Level& level = head.levels[place.level];
    const float slots = to_float(head.batch) * to_float(level.anchors * level.rows * level.columns);
    return head.lambda_obj * head.level_weights[place.level] / slots *
           focal_cross_entropy(head, Logistic(logit), target, head.obj_pos_weight);
  }

  // Clears a span's gradient, and emits the objectness of its slots that have no entry. Until the entries are
  // `chained` that is all of them, and emit_positives must overwrite the rest.
  template <class Acc>
  YF_INLINE void emit_negatives(Acc& acc, const Span& span, bool chained = true) const {
    const InOut first = acc.at(head, pred, Part::kBox, span.place);
    const int32_t* chains = entries.chains + span.box;
    acc.clear(first, span.count, 5 + head.num_classes);
    first.in.prefetch_marked(chains, span.count, 5 + head.num_classes);
    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Mask mask = first_lanes(span.count - i);
      const InOut slot = first.moved(i);
      const Ints links = chained ? load(chains + i, mask) : splat(0);
      const Floats logit = Acc::kForward ? slot.load(4, mask) : load(logits + span.box + i, mask);
      if constexpr (Acc::kForward) {
        slot.in.moved(0, 4).look_ahead(1);
        store(logits + span.box + i, mask, logit);
      }
      emit(acc, V5::kObjectness, slot, 4, mask & (links == 0),
           objectness_term(span.place, logit, splat(0.0f)));
    }
  }

  template <class Acc>
  YF_INLINE void emit_positives(Acc& acc, const Span& span) const {
    const int32_t* chains = entries.chains + span.box;
    pack_marked(chains, span.count, [&](Ints picked, Mask mask) {
      const InOut first = acc.at(head, pred, Part::kBox, span.place);
      const PickedInOut slot = first.picked(picked);
      const Ints links = gather(chains, picked, mask);
      const Floats objectness = slot.load(4, mask);
      const Floats target = emit_boxes(acc, slot, span.place, cells_from(head, span.place, picked), links,
                                       head.lambda_box / to_float(entries.counts[span.place.level]));
      emit(acc, V5::kObjectness, slot, 4, mask, objectness_term(span.place, objectness, target));
      if (head.num_classes == 1 || kSplitsSpans) return;
      const Ints labels = gather(entries.objects.label, (links - 1) / kSteps, mask);
      const Ints others = gather(entries.next(span.place), links - 1, mask);
      for (const int lane : SetLanes(mask)) {
        emit_labels(acc, span.place, first.moved(0, 5).turned(at_lane(picked, lane)), at_lane(labels, lane),
                    at_lane(others, lane));
      }
    });
  }

  // Tasks run through rows, anchors and steps. If that entry exists and starts a chain, emits the slot's
  // classes.
  template <class Acc>
  YF_INLINE void emit_labels_of_entry(Acc& acc, int64_t task) const {
    const int64_t pair = task / kSteps, anchors = entries.anchors;
    const auto row = static_cast<int32_t>(pair / anchors), step = static_cast<int32_t>(task % kSteps);
    const Object object = entries.objects.at(row);
    if (object.image < 0) return;
    Place place = entries.place_of(object.image, static_cast<int32_t>(pair - row * anchors));
    const Level& level = head.levels[place.level];
    const int32_t cell = own(Entries::cell(level, in_cells(level, in_every_lane(object)), step), 0),
                  entry = row * kSteps + step;
    if (entries.chains[head.box_in_batch(place) + cell] != entry + 1) return;
    place.row = cell / level.columns, place.column = cell - place.row * level.columns;
    emit_labels(acc, place, acc.at(head, pred, Part::kClasses, place).turned(0), object.label,
                entries.next(place)[entry]);
  }

  // Gives the objectness target, which is that of the last entry by step and then by row.
  template <class Acc>
  YF_INLINE Floats emit_boxes(Acc& acc, const PickedInOut& slot, Place place, const Cells& cells, Ints links,
                              float weight) const {
    const Mask positive = links > 0;
    // Each entry's object and successor are fetched a turn ahead, so that a GPU waits for them only once.
    const auto object_of = [&] { return entries.objects.boxes((links - 1) / kSteps, links > 0); };
    const auto successor = [&] { return gather(entries.next(place), links - 1, links > 0); };
    Centred object = object_of();
    Ints next = successor();
    const Code logits = load_code(slot.in, positive);
    const Centred box = V5::to_box(anchor_in_cells(head, place), logits);
    const BoxWithAngle predicted = with_angle(to_rectangles(box));
    Code sums{};
    Floats target = splat(0.0f);
    Ints last = splat(-1);
    while (any(links > 0)) {
      const Mask mask = links > 0;
      const Ints rows = (links - 1) / kSteps, step = links - 1 - rows * kSteps;
      const Centred truth = in_cells(head.levels[place.level], object);
      links = next;
      if (any(links > 0)) object = object_of(), next = successor();
      const IouWithGrad fit = ciou_with_grad(
          predicted,
          with_angle(to_rectangles({truth.x - cells.column, truth.y - cells.row, truth.w, truth.h})));
      acc.add(V5::kBox, mask, weight * (1.0f - fit.value));
      sums = {sums.x + select(mask, fit.x.by_centre(), 0.0f), sums.y + select(mask, fit.y.by_centre(), 0.0f),
              sums.w + select(mask, fit.x.by_size(), 0.0f), sums.h + select(mask, fit.y.by_size(), 0.0f)};
      const Ints order = step * entries.objects.count + rows;
      const Mask later = mask & (order > last);
      target = select(later, 1.0f - head.iou_ratio + head.iou_ratio * max(fit.value, 0.0f), target);
      last = select(later, order, last);
    }
    const Logistic x(logits.x), y(logits.y), w(logits.w), h(logits.h);
    acc.store(slot, 0, positive, acc.scaled(V5::kBox, -2.0f * weight * sums.x * x.p * x.q));
    acc.store(slot, 1, positive, acc.scaled(V5::kBox, -2.0f * weight * sums.y * y.p * y.q));
    acc.store(slot, 2, positive, acc.scaled(V5::kBox, -2.0f * weight * sums.w * box.w * w.q));
    acc.store(slot, 3, positive, acc.scaled(V5::kBox, -2.0f * weight * sums.h * box.h * h.q));
    return target;
  }

  // A class's term is the same for all entries that have it, and for all that do not. `label` is that of the
  // slot's first entry, and `others` the link of its second.
  template <class Acc>
  YF_INLINE void emit_labels(Acc& acc, Place place, const InOut& classes, int32_t label,
                             int32_t others) const {
    const float weight =
        head.lambda_class / (to_float(entries.counts[place.level]) * to_float(head.num_classes));
    const int32_t* next = entries.next(place);
    const float off = 0.5f * head.label_smoothing, on = 1.0f - off;
    emit_classes(acc, V5::kClass, classes, head.num_classes, [&](Floats logit, int32_t first, Mask) {
      Floats hits = one_hot(first, label), all = splat(1.0f);
      for (int32_t link = others; link; link = next[link - 1]) {
        hits += one_hot(first, entries.objects.label[(link - 1) / kSteps]), all += 1.0f;
      }
      const Logistic output(logit);
      if (head.focal_gamma == 0.0f) {  // then the error is linear in the target
        const Floats targets = off * all + (on - off) * hits;
        return weight * log_loss(output, head.class_pos_weight * targets, all - targets);
      }
      const ValueAndGrad absent =
          (all - hits) * focal_cross_entropy(head, output, splat(off), head.class_pos_weight);
      const ValueAndGrad present = hits * focal_cross_entropy(head, output, splat(on), head.class_pos_weight);
      return weight * ValueAndGrad{absent.value + present.value, absent.grad + present.grad};
    });
  }
};

// First the spans, and then any tasks for emit_labels_of_entry.
template <bool kWithNegatives>
struct V5Tasks : V5Terms {
  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    if (kSplitsSpans && task >= spans.count()) return emit_labels_of_entry(acc, task - spans.count());
    const Span span = spans.at(head, task);
    if (kWithNegatives) emit_negatives(acc, span);
    emit_positives(acc, span);
  }
};

// A GPU's backward pass chains the entries while it streams out the gradient.
struct ChainsAndNegatives : V5Terms {
  YF_SHARED int64_t chain_tasks() const { return int64_t{head.batch} * entries.anchors; }

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    if (task < chain_tasks()) return chain_entries(head, entries, task);
    emit_negatives(acc, spans.at(head, task - chain_tasks()), false);
  }
};

}  // namespace

template <class Pass>
void V5::loss(Pass& pass) const {
  const Entries entries = prepare_entries(pass.device, *this, pass.targets[0]);
  pass.status = entries.objects.status;
  const Spans spans(*this, {&pass.pred, pass.grads});
  float* logits = reinterpret_cast<float*>(pass.saved);
  const int64_t rows = entries.objects.count;
  const int64_t label_tasks = kSplitsSpans && num_classes > 1 ? rows * entries.anchors * kSteps : 0;
  const int64_t cost =
      spans.cost(cost_in<Pass>(6, 2 + num_classes / 8)) + spans.share_of(10 * rows) * (100 + num_classes);
  pass.reserve(spans.count() + label_tasks);
  if constexpr (kSplitsSpans && !Pass::kForward) {
    const ChainsAndNegatives first{{*this, pass.pred, spans, entries, logits}};
    pass.run(first.chain_tasks() + spans.count(), cost, first);
    const Spans longer(*this, {&pass.pred, pass.grads}, false, 4 * kTaskBoxes);  // positives are sparse
    pass.run(longer.count() + label_tasks, cost, V5Tasks<false>{{*this, pass.pred, longer, entries, logits}});
  } else {
    chain_all_entries(pass.device, *this, entries);
    pass.run(spans.count() + label_tasks, cost, V5Tasks<true>{{*this, pass.pred, spans, entries, logits}});
  }
}

YF_DEFINE_PASSES(V5);

}  // namespace yf
