// YOLOv5. An entry is an object at one anchor and one of up to five cells; every entry of a slot counts.
#include "geometry/ciou.h"
#include "loss/errors.h"

namespace yf {
namespace {

constexpr int kSteps = 5;  // the object's own cell, then its left, upper, right and lower neighbours

YF_INLINE Size anchor_in_cells(const Head& head, int level, int anchor) {
  const Size size = anchor_size(head, level, anchor);
  return {size.w / head.levels[level].stride, size.h / head.levels[level].stride};
}

YF_INLINE Centred in_cells(const Level& level, const Centred& box) {
  const float columns = to_float(level.columns), rows = to_float(level.rows);
  return {box.x * columns, box.y * rows, box.w * columns, box.h * rows};
}

// Each slot's entries form a chain. An entry's link is row * kSteps + step + 1.
struct Entries {
  Objects objects;
  int32_t* chains;  // by slot
  int32_t* counts;  // by level
  int32_t* nexts;   // by level, anchor and link
  int32_t first_anchor[kMaxLevels + 1];

  YF_INLINE int32_t* next(Place place) const {
    return nexts + int64_t{first_anchor[place.level] + place.anchor} * kSteps * objects.count;
  }

  // One team chains all of an image's entries for one anchor, so their order is the same in every run.
  YF_INLINE void chain(const Head& head, const Groups& groups, Place place) const {
    const Level& level = head.levels[place.level];
    const Size anchor = anchor_in_cells(head, place.level, place.anchor);
    const auto reaches = [](float from_edge) {
      return from_edge > 1.0f && from_edge - to_float(truncate(from_edge)) < 0.5f;
    };
    const int64_t begin = groups.begin(place.image);
    int32_t found = 0;
    for (int32_t first = 0, count = groups.counts[place.image]; first < count; first += kLanes) {
      const Mask mask = first_lanes(count - first);
      const Centred boxes = in_cells(level, groups.boxes(begin + first, mask));
      const Floats ratio =
          max(max(boxes.w / anchor.w, anchor.w / boxes.w), max(boxes.h / anchor.h, anchor.h / boxes.h));
      for (const int lane : SetLanes(mask & (ratio < head.anchor_threshold))) {
        const float x = at_lane(boxes.x, lane), y = at_lane(boxes.y, lane);
        if (!is_leader()) continue;
        const auto add = [&](int step, float at_x, float at_y) {
          place.column = nearest_cell(at_x, level.columns), place.row = nearest_cell(at_y, level.rows);
          const int32_t entry = groups.rows[begin + first + lane] * kSteps + step;
          int32_t& chain = chains[box_number(head, place)];
          next(place)[entry] = chain;
          chain = entry + 1;
          ++found;
        };
        add(0, x, y);
        if (reaches(x)) add(1, x - 0.5f, y);
        if (reaches(y)) add(2, x, y - 0.5f);
        if (reaches(to_float(level.columns) - x)) add(3, x + 0.5f, y);
        if (reaches(to_float(level.rows) - y)) add(4, x, y + 0.5f);
      }
    }
    if (found) atomic_add(counts + place.level, found);
  }
};

Entries find_entries(Device& device, const Head& head, const Tensor& rows) {
  const auto memory =
      zeroed(device, int{kStatusSize}, int64_t{head.batch} * head.boxes, kMaxLevels, Census::size(head));
  const Census census{memory[3], head.batch};
  const Objects objects = read_objects(
      device, head, rows, memory[0], 0,
      YF_TASK(const Objects& all, int32_t row, const Object& object) { census.note(all, row, object); });
  const Groups groups = group_by_image(device, objects, census);

  Entries entries{objects, memory[1], memory[2], nullptr, {}};
  for (int i = 0; i < head.level_count; ++i)
    entries.first_anchor[i + 1] = entries.first_anchor[i] + head.levels[i].anchors;
  const int64_t anchors = entries.first_anchor[head.level_count];
  entries.nexts = device.scratch<int32_t>(anchors * kSteps * objects.count);
  device.teams(
      head.batch * anchors, 20 + 10 * int64_t{objects.count} / max(head.batch, 1), YF_TASK(int64_t task) {
        const auto anchor = static_cast<int32_t>(task % anchors);
        int level = 0;
        while (anchor >= entries.first_anchor[level + 1]) ++level;
        entries.chain(
            head, groups,
            {static_cast<int32_t>(task / anchors), level, anchor - entries.first_anchor[level], 0, 0});
      });
  return entries;
}

YF_INLINE Error focal_cross_entropy(const Head& head, const Logistic& output, Floats target,
                                    float positive_weight) {
  const Error plain = cross_entropy(output, target, positive_weight);
  if (head.focal_gamma == 0.0f) return plain;
  const Floats miss = max(output.p * (1.0f - target) + output.q * target, 0x1p-126f);
  const Floats balance = head.focal_alpha * target + (1.0f - head.focal_alpha) * (1.0f - target);
  const Floats log_slope = head.focal_gamma * (1.0f - 2.0f * target) * (output.p * output.q / miss);
  return balance * power(miss, head.focal_gamma) * Error{plain.value, plain.slope + plain.value * log_slope};
}

struct V5Terms {
  Head head;
  Views pred;
  Spans spans;
  Entries entries;
  float* logits;  // saved: the objectness logits, which cost a cache line each where they are

  template <class Tally>
  YF_INLINE void operator()(int64_t task, Tally& tally) const {
    const Span span = spans.at(head, task);
    const Level& level = head.levels[span.place.level];
    const Port first = tally.port(head, pred, Part::kBox, span.place);
    const float slots = to_float(head.batch) * to_float(level.anchors * level.rows * level.columns);
    const float weight = head.lambda_obj * level.balance / slots;
    const int32_t* chains = entries.chains + span.box;
    tally.clear(first, span.count, 5 + head.num_classes);
    first.in.prefetch_marked(chains, span.count, 5 + head.num_classes);

    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Mask mask = first_lanes(span.count - i);
      const Port slot = first.moved(i);
      if constexpr (Tally::kForward) {
        slot.in.moved(0, 4).look_ahead(1);
        store(logits + span.box + i, mask, slot.load(4, mask));
      }
      const Logistic objectness(load(logits + span.box + i, mask));
      emit(tally, kObjectnessTerm, slot, 4, mask & (load(chains + i, mask) == 0),
           weight * focal_cross_entropy(head, objectness, splat(0.0f), head.obj_pos_weight));
    }

    const float per_entry = 1.0f / to_float(entries.counts[span.place.level]);
    pack_marked(chains, span.count, [&](Ints picked, Mask mask) {
      const Ints links = gather(chains, picked, mask);
      const PickedPort slot{first, picked};
      const Floats target = emit_boxes(tally, slot, span.place, cells_from(level, span.cell, picked), links,
                                       head.lambda_box * per_entry);
      emit(tally, kObjectnessTerm, slot, 4, mask,
           weight * focal_cross_entropy(head, Logistic(slot.load(4, mask)), target, head.obj_pos_weight));
      if (head.num_classes == 1) return;
      for (const int lane : SetLanes(mask)) {
        emit_label(tally, first.moved(0, 5).turned(at_lane(picked, lane)), entries.next(span.place),
                   at_lane(links, lane), head.lambda_class * per_entry / to_float(head.num_classes));
      }
    });
  }

  // Gives the objectness target, which is that of the last entry by step and then by row.
  template <class Tally>
  YF_INLINE Floats emit_boxes(Tally& tally, const PickedPort& slot, Place place, const Cells& cells,
                              Ints links, float weight) const {
    const Mask positive = links > 0;
    const Code logits = load_code(slot, positive);
    const Centred box = v5_box(anchor_in_cells(head, place.level, place.anchor), logits);
    const Outline predicted = outline(to_rectangles(box));
    Code sums{};
    Floats target = splat(0.0f);
    Ints last_step = splat(-1);
    while (any(links > 0)) {
      const Mask mask = links > 0;
      const Ints rows = (links - 1) / kSteps, step = links - 1 - rows * kSteps;
      const Centred truth = in_cells(head.levels[place.level], entries.objects.boxes(rows, mask));
      const Fit fit = ciou_fit(
          predicted, outline(to_rectangles({truth.x - cells.column, truth.y - cells.row, truth.w, truth.h})));
      tally.add(kBoxTerm, mask, weight * (1.0f - fit.value));
      sums = {sums.x + select(mask, fit.x.by_centre(), 0.0f), sums.y + select(mask, fit.y.by_centre(), 0.0f),
              sums.w + select(mask, fit.x.by_size(), 0.0f), sums.h + select(mask, fit.y.by_size(), 0.0f)};
      const Mask later = mask & (step > last_step);  // a chain runs from the last row to the first
      target = select(later, 1.0f - head.iou_ratio + head.iou_ratio * max(fit.value, 0.0f), target);
      last_step = select(later, step, last_step);
      links = gather(entries.next(place), links - 1, mask);
    }
    const Logistic x(logits.x), y(logits.y), w(logits.w), h(logits.h);
    tally.put(kBoxTerm, slot, 0, positive, -2.0f * weight * sums.x * x.p * x.q);
    tally.put(kBoxTerm, slot, 1, positive, -2.0f * weight * sums.y * y.p * y.q);
    tally.put(kBoxTerm, slot, 2, positive, -2.0f * weight * sums.w * box.w * w.q);
    tally.put(kBoxTerm, slot, 3, positive, -2.0f * weight * sums.h * box.h * h.q);
    return target;
  }

  // A class's error is the same for all entries that have it, and for all that do not.
  template <class Tally>
  YF_INLINE void emit_label(Tally& tally, const Port& classes, const int32_t* next, int32_t chain,
                            float weight) const {
    const float off = 0.5f * head.label_smoothing, on = 1.0f - off;
    emit_classes(tally, classes, head.num_classes, [&](Floats logit, int32_t first, Mask) {
      Floats hits = splat(0.0f), all = splat(0.0f);
      for (int32_t link = chain; link; link = next[link - 1]) {
        hits += one_hot(first, entries.objects.label[(link - 1) / kSteps]), all += 1.0f;
      }
      const Logistic output(logit);
      if (head.focal_gamma == 0.0f) {  // then the error is linear in the target
        return weight * all * cross_entropy(output, off + (on - off) * hits / all, head.class_pos_weight);
      }
      const Error absent =
          (all - hits) * focal_cross_entropy(head, output, splat(off), head.class_pos_weight);
      const Error present = hits * focal_cross_entropy(head, output, splat(on), head.class_pos_weight);
      return weight * Error{absent.value + present.value, absent.slope + present.slope};
    });
  }
};

}  // namespace

template <class P>
void v5_loss(P& pass) {
  const Head& head = pass.head;
  const Entries entries = find_entries(pass.device, head, pass.targets[0]);
  pass.status = entries.objects.status;
  const Spans spans(head, {&pass.pred, pass.grads});
  const int64_t entries_each = 10 * int64_t{entries.objects.count} / max(spans.count(), int64_t{1});
  pass.reserve(spans.count());
  pass.run(spans.count(),
           spans.cost(P::kForward ? 6 : 2 + head.num_classes / 8) + entries_each * (100 + head.num_classes),
           V5Terms{head, pass.pred, spans, entries, reinterpret_cast<float*>(pass.saved)});
}

template void v5_loss(Forward&);
template void v5_loss(Backward&);

}  // namespace yf
