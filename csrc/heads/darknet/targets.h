// The two kinds of target that a darknet loss takes, rows and a dense encoding, behind one interface:
//
//   at(head, span, i, mask, verdicts)             the Wanted of the span's slots from the i-th on
//   check(head, mask, wanted)                     makes the objectness NaN where a slot is not this head's
//   boxes(head, place, cells, positive, wanted)   the boxes of the positive slots
//   emit_labels(head, acc, classes, ...)          the class term of one positive slot
#pragma once

#include "assign/best_anchor.h"
#include "loss/encoding_checks.h"
#include "loss/terms.h"

namespace yf {

struct TrueBoxes {
  Code code;
  Centred box;  // in units of the image
};

// The classes that share a softmax with this one.
YF_INLINE Node softmax_group(const Darknet& head, const Node* tree, int32_t label) {
  return tree ? tree[label] : Node{-1, 0, head.num_classes};
}

struct RowTargets {
  Slots slots;

  struct Wanted {
    Floats objectness;
    Ints chains, overlapped,
        winners;  // links: the slot's claims, the object past truth_threshold, the last claim
  };

  YF_INLINE void prefetch(const Cursor& slot, const Span& span, int64_t channels) const {
    slot.prefetch_marked(slots.chains + span.box, span.count, channels);
  }

  YF_INLINE Wanted at(const Darknet&, const Span& span, int32_t i, Mask mask, Ints verdicts) const {
    const Ints chains = load(slots.chains + span.box + i, mask), overlapped = slots.objects.checked(verdicts);
    return {to_float(min(chains | overlapped, 1)), chains, overlapped, splat(0)};
  }

  YF_INLINE void check(const Darknet&, Mask, Wanted&) const {}

  YF_INLINE TrueBoxes boxes(const Darknet& head, Place place, const Cells& cells, Mask positive,
                            Wanted& wanted) const {
    wanted.winners = slots.winners(place.level, wanted.chains);
    const Centred box =
        slots.objects.boxes(select(wanted.winners > 0, wanted.winners, wanted.overlapped) - 1, positive);
    return {head.from_box(place, cells, box), box};
  }

  template <class Acc>
  YF_INLINE void emit_labels(const Darknet& head, Acc& acc, const InOut& classes, float weight, int level,
                             const Wanted& wanted, int lane) const {
    const int32_t chain = at_lane(wanted.chains, lane), winner = at_lane(wanted.winners, lane);
    if (head.softmax) {
      return slots.each_label(head, level, chain, winner, [&](int32_t label) {
        const Node group = softmax_group(head, slots.tree, label);
        emit_softmax(acc, Darknet::kClass, classes, group.begin, group.end, weight, 1.0f,
                     [&](int32_t first, Mask) { return one_hot(first, label); });
      });
    }
    const int32_t link = at_lane(wanted.overlapped, lane),
                  overlapped = link ? slots.objects.label[link - 1] : -1;
    emit_classes(acc, Darknet::kClass, classes, head.num_classes, [&](Floats logit, int32_t first, Mask) {
      Floats labels = one_hot(first, overlapped);
      slots.each_label(head, level, chain, winner,
                       [&](int32_t label) { labels = max(labels, one_hot(first, label)); });
      return weight * cross_entropy(Logistic(logit), labels);
    });
  }
};

struct DenseTargets {
  Views encoded;
  const Node* tree;

  struct Wanted {
    Floats objectness;
    Cursor stored;
  };

  YF_INLINE void prefetch(const Cursor&, const Span&, int64_t) const {}

  YF_INLINE Wanted at(const Darknet& head, const Span& span, int32_t i, Mask mask, Ints) const {
    const Cursor stored = encoded.at(head, Part::kBox, span.place).moved(i);
    stored.moved(0, 4).look_ahead(1);
    return {stored.load(4, mask), stored};
  }

  YF_INLINE void check(const Darknet& head, Mask mask, Wanted& wanted) const {
    const Cursor& stored = wanted.stored;
    const Mask positive = wanted.objectness != 0.0f, empty = mask & !positive;
    stored.moved(0, head.num_classes).look_ahead(1);
    Mask fails =
        max(stored.load(head.num_classes, empty), stored.load(head.num_classes + 4, empty)) > kEmptyAtMost;
    if (any(positive)) {
      const Floats x = stored.load(0, positive), y = stored.load(1, positive);
      fails = fails |
              (positive & !(is_objectness(wanted.objectness, x) & (min(x, y) >= 0.0f) & (max(x, y) <= 1.0f)));
      for (const int lane : SetLanes(positive)) {
        if (!has_a_class(stored.moved(0, 5).turned(lane), head.num_classes))
          fails = fails | (lane_index() == lane);
      }
    }
    wanted.objectness = select(fails, kNaN, wanted.objectness);
  }

  YF_INLINE TrueBoxes boxes(const Darknet& head, Place place, const Cells& cells, Mask positive,
                            const Wanted& wanted) const {
    const auto channel = [&](int i) {
      return wanted.stored.load(i, positive);
    };  // load_code takes no float64
    const Code code{channel(0), channel(1), channel(2), channel(3)};
    return {code, head.to_box(place, cells, code)};
  }

  template <class Acc>
  YF_INLINE void emit_labels(const Darknet& head, Acc& acc, const InOut& classes, float weight, int,
                             const Wanted& wanted, int lane) const {
    const Cursor stored = wanted.stored.moved(0, 5).turned(lane);
    const auto labels_from = [&](int32_t first, Mask mask) { return stored.load(first, mask); };
    if (!head.softmax) {
      return emit_classes(acc, Darknet::kClass, classes, head.num_classes,
                          [&](Floats logit, int32_t first, Mask mask) {
                            return weight * cross_entropy(Logistic(logit), labels_from(first, mask));
                          });
    }
    for (int32_t begin = 0, end; begin < head.num_classes; begin = end) {
      end = softmax_group(head, tree, begin).end;
      Floats sums = splat(0.0f), sizes = splat(0.0f);
      for (int32_t first = begin; first < end; first += kLanes) {
        const Floats labels = labels_from(first, first_lanes(end - first));
        sums += labels, sizes += abs(labels);
      }
      if (any(sizes != 0.0f))
        emit_softmax(acc, Darknet::kClass, classes, begin, end, weight, sum_lanes(sums), labels_from);
    }
  }
};

}  // namespace yf
