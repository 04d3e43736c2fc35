// The loss of YOLOv1. The first row to reach a cell keeps it. One pass over the cells picks each object's
// responsible box by IoU and emits all three terms, so no dense target or mask is built. Four lanes hold one
// box's x, y, w and h.
#include "heads/v1/head.h"
#include "loss/encoding_checks.h"
#include "loss/terms.h"

namespace yf {
namespace {

constexpr float kLinearBelow = 1e-3f;

YF_INLINE Mask size_lanes() { return lane_index() >= 2; }

YF_INLINE Floats grid_lanes(const V1& head) {
  const Level& level = head.levels[0];
  return to_float(select(size_lanes(), 1, select(lane_index() == 0, level.columns, splat(level.rows))));
}

YF_INLINE Place cell_of(const Level& level, const Object& object) {
  return {object.image, 0, 0, nearest_cell(object.y * to_float(level.rows), level.rows),
          nearest_cell(object.x * to_float(level.columns), level.columns)};
}

struct CellObjects {
  Objects objects;
  const int32_t* firsts;  // by the number of a cell's box 0: how far from the end its first row is, or 0

  YF_INLINE int32_t row(int32_t first) const { return objects.count - first; }

  // What a perfect prediction holds for a row's box.
  YF_INLINE Floats code(const V1& head, int32_t row) const {
    const Place cell = cell_of(head.levels[0], objects.at(row));
    const Floats box = load(objects.box + 4 * int64_t{row}, first_lanes(4));
    const Floats corner = to_float(select(lane_index() == 0, cell.column, splat(cell.row)));
    return select(size_lanes(), head.predicts_sqrt ? sqrt(box) : box, box * grid_lanes(head) - corner);
  }
};

CellObjects claim_cells(Device& device, const V1& head, const Tensor& rows) {
  const auto memory = zeroed(device, int{kStatusSize}, int64_t{head.batch} * head.boxes);
  int32_t* firsts = memory[1];
  const Objects objects = read_objects(
      device, head, rows, memory[0], 0, YF_TASK(const Objects& all, int32_t row, const Object& object) {
        int32_t* first = firsts + head.box_in_batch(cell_of(head.levels[0], object));
        if (atomic_max(first, all.count - row)) atomic_add(all.status + kDropped, 1);
      });
  return {objects, firsts};
}

// Offsets, and roots of sizes. The root is signed, and linear near 0, where its grad would be infinite.
YF_INLINE ValueAndGrad regressed(const V1& head, Floats code) {
  if (head.predicts_sqrt) return {code, splat(1.0f)};
  const Floats inverse = select(size_lanes(), 1.0f / sqrt(max(abs(code), kLinearBelow)), 1.0f);
  return {code * inverse, select(size_lanes() & (abs(code) >= kLinearBelow), 0.5f * inverse, inverse)};
}

// In units of the image, from the cell's corner.
YF_INLINE Floats in_image_units(const V1& head, Floats code) {
  return select(size_lanes(), head.size(code), code / grid_lanes(head));
}

YF_INLINE Rectangle<float> by_corners(Floats box) {
  const Extent<float> x = centred(at_lane(box, 0), at_lane(box, 2)),
                      y = centred(at_lane(box, 1), at_lane(box, 3));
  return {cornered(x.low, x.high), cornered(y.low, y.high)};
}

struct Choice {
  int box;
  float iou;
};

// The first box of highest IoU, or the first nearest if all are 0. A NaN wins.
YF_INLINE Choice responsible(const V1& head, const Cursor& boxes, int lane, Floats wanted) {
  const Floats truth = in_image_units(head, wanted);
  const Rectangle<float> true_box = by_corners(truth);
  Choice best{0, 0.0f};
  int nearest = 0;
  float least = kInfinity;
  for (int j = 0; j < head.levels[0].anchors; ++j) {
    const Floats box = in_image_units(head, boxes.anchors_on(j).turned(lane).load(0, first_lanes(4)));
    const float iou = overlap(by_corners(box), true_box).iou;
    const Floats misses = square(box - truth);
    const float distance = at_lane(misses, 0) + at_lane(misses, 1) + at_lane(misses, 2) + at_lane(misses, 3);
    if (is_nan(iou)) return {j, iou};
    best = {iou > best.iou ? j : best.box, max(best.iou, iou)};
    nearest = distance < least ? j : nearest;
    least = min(least, distance);
  }
  return {best.iou > 0.0f ? best.box : nearest, best.iou};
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
    const Cells cells = cells_from(head, place, lane_index() + i);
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

struct V1Terms {
  V1 head;
  bool is_encoded;
  Views pred, encoded;
  Spans spans;
  CellObjects cells;

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const Span span = spans.at(head, task);
    const InOut boxes = acc.at(head, pred, Part::kBox, span.place);
    const InOut confidences = acc.at(head, pred, Part::kObjectness, span.place);
    const InOut classes = acc.at(head, pred, Part::kClasses, span.place);
    const auto stored = [&](Part part, int32_t i) { return encoded.at(head, part, span.place).moved(i); };
    const Mask four = first_lanes(4);
    const int64_t per_cell = head.levels[0].anchors;
    if (head.darknet_layout) {
      acc.clear(boxes, span.count, 4 * per_cell);
      acc.clear(classes, span.count, head.num_classes);
    } else {
      acc.clear(boxes, span.count, 5 * per_cell + head.num_classes);
    }

    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Mask mask = first_lanes(span.count - i);
      confidences.in.moved(i).look_ahead(1);
      const Ints firsts = is_encoded ? splat(0) : load(cells.firsts + span.box + i, mask);
      Floats wanted = is_encoded ? stored(Part::kObjectness, i).load(0, mask) : to_float(min(firsts, 1));
      if (kChecksEncoding<Acc> && is_encoded && !is_own_encoding(head, encoded, span.place, i, mask, wanted))
        wanted = select(mask, kNaN, wanted);
      Ints chosen = splat(-1);
      for (const int lane : SetLanes(wanted != 0.0f)) {
        const int32_t row = cells.row(at_lane(firsts, lane)),
                      label = is_encoded ? 0 : cells.objects.label[row];
        const Floats code =
            is_encoded ? stored(Part::kBox, i).turned(lane).load(0, four) : cells.code(head, row);
        const Choice choice = responsible(head, boxes.in.moved(i), lane, code);
        chosen = select(lane_index() == lane, choice.box, chosen);
        if (head.rescore) wanted = select(lane_index() == lane, wanted * choice.iou, wanted);

        const InOut box = boxes.anchors_on(choice.box).turned(i + lane);
        const ValueAndGrad output = regressed(head, box.load(0, four));
        const ValueAndGrad error =
            head.lambda_coord * squared_error(output.value, regressed(head, code).value);
        emit(acc, V1::kBox, box, 0, four, {error.value, error.grad * output.grad});
        emit_classes(acc, V1::kClass, classes.turned(i + lane), head.num_classes,
                     [&](Floats score, int32_t first, Mask in_range) {
                       const Floats target =
                           is_encoded ? stored(Part::kClasses, i).turned(lane).load(first, in_range)
                                      : one_hot(first, label);
                       return head.lambda_class * squared_error(score, target);
                     });
      }
      for (int j = 0; j < head.levels[0].anchors; ++j) {
        const InOut confidence = confidences.anchors_on(j).moved(i);
        const Floats weight = select(chosen == j, head.lambda_obj, splat(head.lambda_noobj));
        const ValueAndGrad error = squared_error(confidence.load(0, mask), select(chosen == j, wanted, 0.0f));
        emit(acc, V1::kObjectness, confidence, 0, mask, weight * error);
      }
    }
  }
};

}  // namespace

template <class Pass>
void V1::loss(Pass& pass) const {
  const Views encoded = pass.encoded ? view(pass.targets) : pass.pred;
  const CellObjects cells = pass.encoded ? CellObjects{} : claim_cells(pass.device, *this, pass.targets[0]);
  pass.status = cells.objects.status;
  const Spans spans(*this, {&pass.pred, &encoded, pass.grads}, true);
  const int64_t objects_each = pass.encoded ? 2 : min(spans.share_of(cells.objects.count), int64_t{boxes});
  pass.reserve(spans.count());
  pass.run(spans.count(), spans.cost(cost_in<Pass>(1, 3)) + objects_each * (80 + num_classes / 4),
           V1Terms{*this, pass.encoded, pass.pred, encoded, spans, cells});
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
        if (cells.row(cells.firsts[head.box_in_batch(cell)]) != row) return;
        encoded.at(head, Part::kBox, cell).turned(0).store(0, first_lanes(4), cells.code(head, row));
        encoded.at(head, Part::kObjectness, cell).store(0, first_lanes(1), splat(1.0f));
        encoded.at(head, Part::kClasses, cell).store(object.label, first_lanes(1), splat(1.0f));
      });
  return cells.objects.status;
}

}  // namespace yf
