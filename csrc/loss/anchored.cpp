// The losses of YOLOv2, YOLO9000 and YOLOv3. Forward saves a verdict on each slot's overlap with the objects.
#include "assign/slots.h"
#include "loss/errors.h"

namespace yf {
namespace {

// A verdict is 0, this, or the link of an object that the slot overlaps by more than truth_threshold.
constexpr int32_t kIgnored = -1;

YF_INLINE bool has_truth_threshold(const Head& head) {
  return head.kind == Kind::kV3 && head.truth_threshold < 1.0f;
}

YF_INLINE Ints judge(const Head& head, const Groups& groups, int32_t image, const Rectangles& predicted,
                     Mask mask) {
  const float least =
      has_truth_threshold(head) ? min(head.truth_threshold, head.ignore_threshold) : head.ignore_threshold;
  // The lanes' hull and range of areas rule out most objects, many at a time. An IoU is at most the shared
  // area over the larger one; the margin covers rounding.
  mask = mask & !is_nan(predicted.x.low + predicted.y.low);
  const auto lowest = [&](Floats x) { return splat(min_lanes(select(mask, x, kInfinity))); };
  const auto highest = [&](Floats x) { return splat(max_lanes(select(mask, x, -kInfinity))); };
  const Extent<Floats> hull_x = cornered(lowest(predicted.x.low), highest(predicted.x.high));
  const Extent<Floats> hull_y = cornered(lowest(predicted.y.low), highest(predicted.y.high));
  const Floats smallest = lowest(area(predicted)), largest = highest(area(predicted));

  Floats best = splat(0.0f);
  Ints place = splat(0);
  const int64_t begin = groups.begin(image);
  for (int32_t first = 0, count = groups.counts[image]; first < count; first += kLanes) {
    const Rectangles objects = to_rectangles(groups.boxes(begin + first, first_lanes(count - first)));
    const Floats shared = shared_length(objects.x, hull_x) * shared_length(objects.y, hull_y);
    for (const int lane : SetLanes(min(shared, largest) > 0.99f * least * max(area(objects), smallest))) {
      const Floats iou = overlap(predicted, to_rectangles(groups.in_every_lane(begin + first + lane))).iou;
      place = select(iou > best, first + lane, place);
      best = max(best, iou);
    }
  }
  const Ints verdict = select(best > head.ignore_threshold, kIgnored, splat(0));
  if (!has_truth_threshold(head)) return verdict;
  const Mask positive = mask & (best > head.truth_threshold);
  return select(positive, gather(groups.rows + begin, place, positive) + 1, verdict);
}

// What the lanes' slots should predict.
struct Wanted {
  Mask positive;
  Floats objectness;
  Ints chains, winners, verdicts;  // of rows
};

struct AnchoredTerms {
  Head head;
  Views pred, encoded;
  Spans spans;
  Slots slots;
  Groups groups;
  const int64_t* seen;
  int32_t* verdicts;

  template <class Tally>
  YF_INLINE void operator()(int64_t task, Tally& tally) const {
    const Span span = spans.at(head, task);
    const Place place = span.place;
    const Port first = tally.port(head, pred, Part::kBox, place);
    const bool v2 = head.kind == Kind::kV2, with_prior = v2 && seen && *seen < head.prior_images;
    tally.clear(first, span.count, 5 + head.num_classes);
    if (!head.encoded) first.in.prefetch_marked(slots.chains + span.box, span.count, 5 + head.num_classes);

    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Mask mask = first_lanes(span.count - i);
      const Port slot = first.moved(i);
      Tally::kForward ? slot.in.look_ahead(5) : slot.in.moved(0, 4).look_ahead(1);
      const Cursor stored = encoded.at(head, Part::kBox, place).moved(i);
      const auto cells = [&] { return cells_from(head.levels[place.level], span.cell + i); };

      Ints verdict = splat(0);
      if constexpr (Tally::kForward) {
        if (groups.counts[place.image] > 0) {
          const Centred box = anchored_box(head, place, cells(), with_offsets(load_code(slot.in, mask)));
          verdict = judge(head, groups, place.image, to_rectangles(box), mask);
        }
        store(verdicts + span.box + i, mask, verdict);
      } else {
        verdict = load(verdicts + span.box + i, mask);
      }

      Wanted wanted{};
      if (head.encoded) {
        stored.moved(0, 4).look_ahead(1);
        wanted.objectness = stored.load(4, mask);
      } else {
        wanted.chains = load(slots.chains + span.box + i, mask);
        wanted.verdicts = slots.objects.checked(verdict);
        wanted.objectness = to_float(min(wanted.chains | wanted.verdicts, 1));
      }
      wanted.positive = wanted.objectness != 0.0f;
      if (any(wanted.positive)) emit_positives(tally, slot, stored, place, cells(), wanted);

      const Logistic objectness(slot.load(4, mask));
      const Floats weight = select(wanted.positive, 0.5f * head.lambda_obj, splat(0.5f * head.lambda_noobj));
      const Error error = v2 ? weight * squared_error(objectness, wanted.objectness)
                             : cross_entropy(objectness, wanted.objectness);
      emit(tally, kObjectnessTerm, slot, 4, mask & (wanted.positive | (verdict != kIgnored)), error);
      if (with_prior) {
        const Mask rest = mask & !wanted.positive;
        const Code anchor{splat(0.5f), splat(0.5f), splat(0.0f), splat(0.0f)};
        emit_box(tally, slot, rest, load_code(slot.in, rest), anchor, splat(head.lambda_prior));
      }
    }
  }

  template <class Tally>
  YF_INLINE void emit_positives(Tally& tally, const Port& slot, const Cursor& stored, Place place,
                                const Cells& cells, Wanted& wanted) const {
    const Mask positive = wanted.positive;
    Code code;
    Centred truth;
    if (head.encoded) {
      code = load_code(stored, positive);
      truth = anchored_box(head, place, cells, code);
    } else {
      wanted.winners = slots.winners(place.level, wanted.chains);
      truth = slots.objects.boxes(select(wanted.winners > 0, wanted.winners, wanted.verdicts) - 1, positive);
      code = anchored_code(head, place, cells, truth);
    }
    const Code logits = load_code(slot.in, positive);
    const Floats size_weight = 2.0f - min(truth.w, 1.0f) * min(truth.h, 1.0f);
    emit_box(tally, slot, positive, logits, code,
             head.kind == Kind::kV2 ? head.lambda_coord * size_weight : size_weight);
    if (head.rescore) {
      const Rectangles predicted = to_rectangles(anchored_box(head, place, cells, with_offsets(logits)));
      wanted.objectness *= select(positive, overlap(predicted, to_rectangles(truth)).iou, 0.0f);
    }
    for (const int lane : SetLanes(positive)) {
      emit_label(tally, slot.moved(0, 5).turned(lane), stored.moved(0, 5).turned(lane), place.level,
                 at_lane(wanted.chains, lane), at_lane(wanted.winners, lane), at_lane(wanted.verdicts, lane));
    }
  }

  template <class Tally>
  YF_INLINE void emit_box(Tally& tally, const Port& slot, Mask mask, const Code& logits, const Code& code,
                          Floats weight) const {
    const auto offset_error = [&](Floats logit, Floats target) {
      return head.kind == Kind::kV2 ? 0.5f * squared_error(Logistic(logit), target)
                                    : divergence(Logistic(logit), target);
    };
    emit(tally, kBoxTerm, slot, 0, mask, weight * offset_error(logits.x, code.x));
    emit(tally, kBoxTerm, slot, 1, mask, weight * offset_error(logits.y, code.y));
    emit(tally, kBoxTerm, slot, 2, mask, 0.5f * weight * squared_error(logits.w, code.w));
    emit(tally, kBoxTerm, slot, 3, mask, 0.5f * weight * squared_error(logits.h, code.h));
  }

  // The class term of one slot.
  template <class Tally>
  YF_INLINE void emit_label(Tally& tally, const Port& classes, const Cursor& stored, int level, int32_t chain,
                            int32_t winner, int32_t verdict) const {
    const float weight = head.kind == Kind::kV2 ? head.lambda_class : 1.0f;
    const auto stored_labels = [&](int32_t first, Mask mask) { return stored.load(first, mask); };
    const auto group_of = [&](int32_t label) {
      return slots.tree ? slots.tree[label] : Node{-1, 0, head.num_classes};
    };
    if (!head.softmax) {
      const int32_t overlapped = verdict ? slots.objects.label[verdict - 1] : -1;
      emit_classes(tally, classes, head.num_classes, [&](Floats logit, int32_t first, Mask mask) {
        Floats labels = head.encoded ? stored_labels(first, mask) : one_hot(first, overlapped);
        slots.each_label(head, level, chain, winner,
                         [&](int32_t label) { labels = max(labels, one_hot(first, label)); });
        return weight * cross_entropy(Logistic(logit), labels);
      });
    } else if (!head.encoded) {
      slots.each_label(head, level, chain, winner, [&](int32_t label) {
        const Node group = group_of(label);
        emit_softmax(tally, classes, group.begin, group.end, weight, 1.0f,
                     [&](int32_t first, Mask) { return one_hot(first, label); });
      });
    } else {
      for (int32_t begin = 0, end; begin < head.num_classes; begin = end) {
        end = group_of(begin).end;
        Floats sums = splat(0.0f), sizes = splat(0.0f);
        for (int32_t first = begin; first < end; first += kLanes) {
          const Floats labels = stored_labels(first, first_lanes(end - first));
          sums += labels, sizes += abs(labels);
        }
        if (any(sizes != 0.0f))
          emit_softmax(tally, classes, begin, end, weight, sum_lanes(sums), stored_labels);
      }
    }
  }
};

// The boxes that an encoding holds, which form its ignore mask.
BoxLists list_encoded(Device& device, const Head& head, const Views& encoded, const Spans& spans) {
  const BoxLists lists = lists_with_room(device, head, zeroed(device, head.batch)[0]);
  device.teams(
      spans.count(), spans.cost(3), YF_TASK(int64_t task) {
        const Span span = spans.at(head, task);
        for (int32_t i = 0; i < span.count; i += kLanes) {
          const Cursor stored = encoded.at(head, Part::kBox, span.place).moved(i);
          stored.moved(0, 4).look_ahead(1);
          const Mask positive = stored.load(4, first_lanes(span.count - i)) != 0.0f;
          if (!any(positive)) continue;
          const Cells cells = cells_from(head.levels[span.place.level], span.cell + i);
          lists.append(span.place.image, positive,
                       anchored_box(head, span.place, cells, load_code(stored, positive)));
        }
      });
  return lists;
}

}  // namespace

template <class P>
void anchored_loss(P& pass) {
  const Head& head = pass.head;
  const Views encoded = head.encoded ? view_encoding(head, pass.targets) : pass.pred;
  const Spans spans(head, {&pass.pred, &encoded, pass.grads});
  Groups groups;
  Slots slots;
  if (head.encoded) {
    slots.tree = pass.device.template upload<Node>(head.table, head.num_classes);
    if (P::kForward) groups = {list_encoded(pass.device, head, encoded, spans)};
  } else {
    slots = claim_slots(pass.device, head, pass.targets[0], P::kForward ? &groups : nullptr);
  }
  pass.status = slots.objects.status;
  const int64_t objects_each = slots.objects.count / max(spans.count(), int64_t{1});
  pass.reserve(spans.count());
  pass.run(
      spans.count(),
      spans.cost(P::kForward ? 8 : 2 + head.num_classes / 8) + objects_each * (100 + 2 * head.num_classes),
      AnchoredTerms{head, pass.pred, encoded, spans, slots, groups, pass.seen, pass.saved});
}

template void anchored_loss(Forward&);
template void anchored_loss(Backward&);

}  // namespace yf
