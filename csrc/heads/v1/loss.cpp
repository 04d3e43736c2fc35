// The loss of YOLOv1. The first row to reach a cell keeps it. One pass over the cells emits every confidence
// as background, and packs the cells that have an object into full vectors. Those pick their responsible box
// by IoU and emit the other terms, so no dense target or mask is built.
#include "heads/v1/head.h"
#include "loss/encoding_checks.h"
#include "loss/terms.h"

namespace yf {
namespace {

constexpr float kLinearBelow = 1e-3f;

YF_INLINE Place cell_of(const Level& level, const Object& object) {
  return {object.image, 0, 0, nearest_cell(object.y * to_float(level.rows), level.rows),
          nearest_cell(object.x * to_float(level.columns), level.columns)};
}

YF_INLINE int64_t cell_in_batch(const Level& level, Place place) {
  return (int64_t{place.image} * level.rows + place.row) * level.columns + place.column;
}

// What a perfect prediction holds for a box.
YF_INLINE Code code_of(const V1& head, const Centred& box) {
  const auto offset = [](Floats position, int32_t cells) {
    return position * to_float(cells) - to_float(nearest_cell(position * to_float(cells), cells));
  };
  const auto size = [&](Floats side) { return head.predicts_sqrt ? sqrt(side) : side; };
  return {offset(box.x, head.levels[0].columns), offset(box.y, head.levels[0].rows), size(box.w),
          size(box.h)};
}

struct CellObjects {
  Objects objects;
  const int32_t* firsts;  // by cell of the batch: how far from the end its first row is, or 0
};

CellObjects claim_cells(Device& device, const V1& head, const Tensor& rows) {
  const Level level = head.levels[0];
  const auto memory = zeroed(device, int{kStatusSize}, int64_t{head.batch} * level.rows * level.columns);
  int32_t* firsts = memory[1];
  const Objects objects = read_objects(
      device, head, rows, memory[0], 10, YF_TASK(const Objects& all, int32_t row, const Object& object) {
        int32_t* first = firsts + cell_in_batch(level, cell_of(level, object));
        if (atomic_max(first, all.count - row)) atomic_add(all.status + kDropped, 1);
      });
  return {objects, firsts};
}

// The root of a size. It is signed, and linear near 0, where its gradient would be infinite.
YF_INLINE ValueAndGrad root_of(const V1& head, Floats size) {
  if (head.predicts_sqrt) return {size, splat(1.0f)};
  const Floats inverse = 1.0f / sqrt(max(abs(size), kLinearBelow));
  return {size * inverse, select(abs(size) >= kLinearBelow, 0.5f * inverse, inverse)};
}

// In units of the image, from the cell's corner.
YF_INLINE Centred in_image_units(const V1& head, const Code& code) {
  const Level& level = head.levels[0];
  return {code.x / to_float(level.columns), code.y / to_float(level.rows), head.size(code.w),
          head.size(code.h)};
}

YF_INLINE Rectangles by_corners(const Centred& box) {
  const Rectangles edges = to_rectangles(box);
  return {cornered(edges.x.low, edges.x.high), cornered(edges.y.low, edges.y.high)};
}

struct Choice {
  Ints box;
  Floats iou;
};

// The first box of highest IoU, or the first nearest if all are 0. A NaN wins.
YF_INLINE Choice responsible(const V1& head, const PickedCursor& boxes, Mask mask, const Code& wanted) {
  const Centred truth = in_image_units(head, wanted);
  Choice best{splat(0), splat(0.0f)};
  Ints nearest = splat(0);
  Floats least = splat(kInfinity);
  for (int32_t j = 0; j < head.levels[0].anchors; ++j) {
    const Centred box = in_image_units(head, load_code(boxes, mask, int64_t{j} * head.box_step()));
    const Floats iou = overlap(by_corners(box), by_corners(truth)).iou;
    const Floats distance =
        square(box.x - truth.x) + square(box.y - truth.y) + square(box.w - truth.w) + square(box.h - truth.h);
    const Mask wins = with_nan_first(iou) > with_nan_first(best.iou);
    best = {select(wins, j, best.box), select(wins, iou, best.iou)};
    nearest = select(distance < least, j, nearest);
    least = min(least, distance);
  }
  return {select(best.iou != 0.0f, best.box, nearest), best.iou};
}

// Whether the cells from `place`'s i-th on, whose first boxes have this confidence, are in this head's
// layout.
YF_INLINE bool is_own_encoding(const V1& head, const Views& encoded, Place place, int32_t i, Mask mask,
                               Floats confidence) {
  const auto stored = [&](Part part) { return encoded.at(head, part, place).moved(i); };
  const Cursor boxes = stored(Part::kBox), confidences = stored(Part::kObjectness),
               classes = stored(Part::kClasses);
  const Level& level = head.levels[0];
  const Mask has_object = confidence != 0.0f;
  Floats in_empty = splat(0.0f);
  for (const int lane : SetLanes(mask & !has_object)) {
    if (head.darknet_layout) {
      in_empty = highest_of(boxes.turned(lane), 4 * level.anchors, in_empty);
      in_empty = highest_of(confidences.turned(lane), level.anchors, in_empty);
      in_empty = highest_of(classes.turned(lane), head.num_classes, in_empty);
    } else {
      in_empty = highest_of(boxes.turned(lane), 5 * level.anchors + head.num_classes, in_empty);
    }
  }
  bool fits = !any(in_empty > kEmptyAtMost);
  if (any(has_object)) {
    Cells cells = cells_from(head, place, lane_index() + i);
    cells.row = to_float(truncate(cells.row) % level.rows);  // a span may run on into other images
    const Floats x = boxes.load(0, has_object), y = boxes.load(1, has_object);
    const Floats w = boxes.load(2, has_object), h = boxes.load(3, has_object);
    const auto in_cell = [](Floats offset, Floats cell, int32_t count) {
      return ((offset >= 0.0f) | (cell == 0.0f)) & ((offset <= 1.0f) | (cell == to_float(count - 1)));
    };
    const Mask is_box = in_cell(x, cells.column, level.columns) & in_cell(y, cells.row, level.rows) &
                        (min(w, h) > 0.0f) & (max(w, h) <= 2.0f);
    fits &= !any(has_object & !(is_box & is_objectness(confidence, x)));
    for (const int lane : SetLanes(has_object)) fits &= has_a_class(classes.turned(lane), head.num_classes);
  }
  return fits;
}

// An image has few cells, and fewer objects. Where the tensors allow it, the batch counts as one tall image,
// so that a span has enough of both to fill vectors.
Head stacked(V1 head, std::initializer_list<const Views*> all_views) {
  Level& level = head.levels[0];
  bool can = !head.darknet_layout && level.rows > 1 && level.columns > 1 && head.batch > 1 &&
             int64_t{head.batch} * head.boxes < 1 << 24;
  for (const Views* views : all_views) {
    if (!views) continue;
    const View& view = views->of_part(Part::kBox);
    can &= views->is_flat(head, 0) && view.image == level.rows * view.row;
  }
  if (can) level.rows *= head.batch, head.boxes *= head.batch, head.batch = 1;
  return head;
}

struct V1Terms {
  V1 head;
  Head grid;  // that the spans are of
  bool is_encoded;
  Views pred, encoded;
  Spans spans;
  CellObjects cells;

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const Span span = spans.at(grid, task);
    const InOut boxes = acc.at(head, pred, Part::kBox, span.place);
    const int64_t per_cell = head.levels[0].anchors;
    if (head.darknet_layout) {
      acc.clear(boxes, span.count, 4 * per_cell);
      acc.clear(acc.at(head, pred, Part::kClasses, span.place), span.count, head.num_classes);
    } else {
      acc.clear(boxes, span.count, 5 * per_cell + head.num_classes);
    }
    each_passing(
        span.count,
        [&](int32_t i, Mask mask) YF_INLINE_LAMBDA { return emit_background(acc, span.place, i, mask); },
        [&](Ints places, Mask mask) YF_INLINE_LAMBDA { emit_objects(acc, span.place, places, mask); });
  }

  YF_INLINE const int32_t* firsts_from(Place place) const {
    return cells.firsts + cell_in_batch(head.levels[0], place);
  }

  // Of the cells from `first`'s i-th on. Gives those that have an object, whose values it leaves out.
  template <class Acc>
  YF_INLINE Mask emit_background(Acc& acc, Place first, int32_t i, Mask mask) const {
    const InOut confidences = acc.at(head, pred, Part::kObjectness, first).moved(i);
    confidences.in.look_ahead(1);
    const Floats wanted = is_encoded ? encoded.at(head, Part::kObjectness, first).moved(i).load(0, mask)
                                     : to_float(load(firsts_from(first) + i, mask));
    const bool is_foreign =
        kChecksEncoding<Acc> && is_encoded && !is_own_encoding(head, encoded, first, i, mask, wanted);
    const Mask has_object = select(is_foreign, splat(0.0f), wanted) != 0.0f;
    for (int j = 0; j < head.levels[0].anchors; ++j) {
      const InOut confidence = confidences.anchors_on(j);
      const ValueAndGrad error =
          head.lambda_noobj * squared_error(confidence.load(0, mask), splat(is_foreign ? kNaN : 0.0f));
      acc.add(V1::kObjectness, mask & !has_object, error.value);
      acc.store(confidence, 0, mask, acc.scaled(V1::kObjectness, error.grad));
    }
    return has_object;
  }

  template <class Acc>
  YF_INLINE void emit_objects(Acc& acc, Place first, Ints places, Mask mask) const {
    const auto part = [&](Part which) { return acc.at(head, pred, which, first); };
    const auto stored = [&](Part which) { return encoded.at(head, which, first); };
    const Ints rows = is_encoded ? splat(0) : cells.objects.count - gather(firsts_from(first), places, mask);
    const Code code = is_encoded ? load_code(stored(Part::kBox).picked(places), mask)
                                 : code_of(head, cells.objects.boxes(select(mask, rows, 0), mask));
    const Choice choice = responsible(head, part(Part::kBox).in.picked(places), mask, code);

    const PickedInOut box = part(Part::kBox).picked(places, choice.box * head.box_step());
    const Code output = load_code(box.in, mask);
    emit(acc, V1::kBox, box, 0, mask, head.lambda_coord * squared_error(output.x, code.x));
    emit(acc, V1::kBox, box, 1, mask, head.lambda_coord * squared_error(output.y, code.y));
    const auto emit_size = [&](int64_t channel, Floats size, Floats true_size) {
      const ValueAndGrad root = root_of(head, size);
      const ValueAndGrad error =
          head.lambda_coord * squared_error(root.value, root_of(head, true_size).value);
      emit(acc, V1::kBox, box, channel, mask, {error.value, error.grad * root.grad});
    };
    emit_size(2, output.w, code.w), emit_size(3, output.h, code.h);

    Floats wanted = is_encoded ? stored(Part::kObjectness).picked(places).load(0, mask) : splat(1.0f);
    if (head.rescore) wanted *= choice.iou;
    const PickedInOut confidences = part(Part::kObjectness).picked(places);
    for (int32_t j = 0; j < head.levels[0].anchors; ++j) {
      const Mask chosen = choice.box == j;
      const int64_t at = int64_t{j} * head.confidence_step();
      emit(acc, V1::kObjectness, confidences, at, mask,
           select(chosen, head.lambda_obj, splat(head.lambda_noobj)) *
               squared_error(confidences.load(at, mask), select(chosen, wanted, 0.0f)));
    }

    const Ints labels = is_encoded ? splat(0) : gather(cells.objects.label, rows, mask);
    const InOut classes = part(Part::kClasses);
    for (const int lane : SetLanes(mask)) {
      const int32_t place = at_lane(places, lane), label = at_lane(labels, lane);
      emit_classes(acc, V1::kClass, classes.turned(place), head.num_classes,
                   [&](Floats score, int32_t from, Mask in_range) {
                     const Floats target = is_encoded
                                               ? stored(Part::kClasses).turned(place).load(from, in_range)
                                               : one_hot(from, label);
                     return head.lambda_class * squared_error(score, target);
                   });
    }
  }
};

}  // namespace

template <class Pass>
void V1::loss(Pass& pass) const {
  const Views encoded = pass.encoded ? view(pass.targets) : pass.pred;
  const CellObjects cells = pass.encoded ? CellObjects{} : claim_cells(pass.device, *this, pass.targets[0]);
  pass.status = cells.objects.status;
  const Head grid = stacked(*this, {&pass.pred, &encoded, pass.grads});
  const Spans spans(grid, {&pass.pred, &encoded, pass.grads}, true, max(kTaskBoxes / 2, kLanes));
  const int64_t objects_each =
      pass.encoded ? spans.cost(0.03) : min(spans.share_of(cells.objects.count), int64_t{kTaskBoxes});
  pass.reserve(spans.count());
  pass.run(spans.count(), spans.cost(cost_in<Pass>(0.5, 1)) + objects_each * (25 + num_classes / 4),
           V1Terms{*this, grid, pass.encoded, pass.pred, encoded, spans, cells});
}

YF_DEFINE_PASSES(V1);

const int32_t* V1::encode(Device& device, const Tensor& rows, const Tensors& tensors) const {
  const V1& head = *this;
  const Views encoded = view(tensors);
  const CellObjects cells = claim_cells(device, head, rows);
  device.teams(
      cells.objects.count, 20, YF_TASK(int64_t task) {
        const auto row = static_cast<int32_t>(task);
        const Object object = cells.objects.at(row);
        if (object.image < 0) return;
        const Place cell = cell_of(head.levels[0], object);
        if (cells.firsts[cell_in_batch(head.levels[0], cell)] != cells.objects.count - row) return;
        const Code code = code_of(head, in_every_lane(object));
        const Floats by_lane = select(lane_index() < 2, select(lane_index() == 0, code.x, code.y),
                                      select(lane_index() == 2, code.w, code.h));
        encoded.at(head, Part::kBox, cell).turned(0).store(0, first_lanes(4), by_lane);
        encoded.at(head, Part::kObjectness, cell).store(0, first_lanes(1), splat(1.0f));
        encoded.at(head, Part::kClasses, cell).store(object.label, first_lanes(1), splat(1.0f));
      });
  return cells.objects.status;
}

}  // namespace yf
