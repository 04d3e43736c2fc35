// The loss of oriented boxes: YOLOv8's, with ProbIoU in place of CIoU in the assignment and in the box term,
// and a term for the angle. Each point's Gaussian is found once, and an object scans only the points around
// it.
#include "heads/v8/obb.h"

#include "geometry/probiou.h"
#include "heads/v8/foreground.h"

namespace yf {
namespace {

constexpr int kAngleColumn = 6;

// Keeps each row's angle, and drops the objects with a side under min_side.
struct ReadAngles {
  Tensor rows;
  Size image;
  float min_side;
  float* angles;

  ReadAngles(Device& device, const V8Obb& head, const Tensor& rows)
      : rows(rows),
        image{head.width, head.height},
        min_side(head.min_side),
        angles(device.scratch<float>(rows.size[0])) {}

  YF_INLINE RowState operator()(int64_t row, const Object& object) const {
    const float angle = angles[row] = get(rows.data, row * rows.stride[0] + kAngleColumn * rows.stride[1]);
    if (!(abs(angle) < kInfinity)) return RowState::kBad;
    return object.w * image.w < min_side || object.h * image.h < min_side ? RowState::kDropped
                                                                          : RowState::kKept;
  }
};

// From a box's centre to a point, along the box's width and along its height.
struct Offset {
  Floats along, across;

  YF_INLINE Offset(Floats dx, Floats dy, Direction<Floats> u)
      : along(dx * u.cos + dy * u.sin), across(dy * u.cos - dx * u.sin) {}
};

struct RotatedRule : BoxRule {  // its five fields are a Gaussian
  const float* angles;

  YF_INLINE void decode(const Span& span, const NeededVectors& needed) const {
    decode_sides(span, needed, [](int, int32_t, Floats distance) { return distance; });
    needed.each([&](int32_t i, Mask mask, NeededVectors::Ahead) {
      const Floats angle = pred.at(head, Part::kExtra, span.place).moved(i).load(0, mask);
      const auto side = [&](int field) { return fields.load(field, span.box + i, 1, mask); };
      const Gaussian<Floats> box = gaussian(V8Obb::to_pixel_box(
          head.levels[span.place.level].stride, cells_from(head, span.place, lane_index() + i),
          {side(0), side(1), side(2), side(3)}, angle));
      const auto keep = [&](int field, Floats x) { store(fields.at(field, span.box + i), mask, x); };
      keep(0, box.x), keep(1, box.y), keep(2, box.xx), keep(3, box.yy), keep(4, box.xy);
    });
  }

  // Whatever the angle. The margin is for rounding.
  YF_INLINE Rectangles reach(const Centred& box) const {
    const Floats diagonal = sqrt(square(widened(head, box.w)) + square(widened(head, box.h)));
    const Floats side = 1.001f * diagonal + 0.001f * (head.width + head.height);
    return to_rectangles({box.x, box.y, side, side});
  }

  YF_INLINE OrientedBox<Floats> region(Ints rows, const Centred& box, Mask mask) const {
    return oriented<Floats>(
        {box.x, box.y, widened(head, box.w), widened(head, box.h), gather(angles, rows, mask)});
  }
  YF_INLINE Rectangles bounds(const OrientedBox<Floats>& box) const {
    const Floats cos = 2.0f * abs(box.cos), sin = 2.0f * abs(box.sin);
    return to_rectangles(
        {box.x, box.y, box.half_w * cos + box.half_h * sin, box.half_w * sin + box.half_h * cos});
  }
  // Edges count.
  YF_INLINE Mask contains(const OrientedBox<Floats>& box, int level, const Cells& cells) const {
    const float stride = head.levels[level].stride;
    const Offset offset(point_centre(cells.column, stride) - box.x, point_centre(cells.row, stride) - box.y,
                        {box.cos, box.sin});
    return (abs(offset.along) <= box.half_w) & (abs(offset.across) <= box.half_h);
  }

  YF_INLINE Gaussian<Floats> truth(Ints rows, const Centred& box, Mask mask) const {
    return gaussian<Floats>({box.x, box.y, box.w, box.h, gather(angles, rows, mask)});
  }
  YF_INLINE Gaussian<Floats> predicted(const Strip& strip, int step, Mask mask) const {
    const int64_t point = int64_t{strip.place.image} * head.boxes + strip.point;
    const auto field = [&](int i) { return fields.load(i, point, step, mask); };
    return {field(0), field(1), field(2), field(3), field(4)};
  }

  YF_INLINE Floats overlap(const Gaussian<Floats>& predicted, const Gaussian<Floats>& truth, Mask) const {
    return overlap_at_most(predicted, truth);
  }
  YF_INLINE Floats overlap_at_most(const Gaussian<Floats>& predicted, const Gaussian<Floats>& truth) const {
    return max(probiou(truth, predicted), 0.0f);
  }
};

// 1 - ProbIoU, and the angle term. In cells.
struct RotatedBoxTerm {
  static constexpr float kFloor = 0.01f;  // of a variance: it keeps a thin box's gradient finite

  const float* angles;

  template <class Acc>
  YF_INLINE void clear(const V8Obb& head, const Views& pred, Acc& acc, const Span& span) const {
    acc.clear(acc.at(head, pred, Part::kExtra, span.place), span.count, 1);
  }

  template <class Acc>
  YF_INLINE SideTarget operator()(const V8Obb& head, const Views& pred, Acc& acc, const MatchedPoints& points,
                                  Floats distance) const {
    const PickedInOut angle = acc.at(head, pred, Part::kExtra, points.first).picked(points.places);
    const float stride = head.levels[points.first.level].stride;
    const RotatedBox<Floats> truth{points.truth.x / stride, points.truth.y / stride, points.truth.w / stride,
                                   points.truth.h / stride, gather(angles, points.rows, points.mask)};
    const RotatedBox<Floats> box =
        V8Obb::to_box(points.cells, points.all_sides(distance), angle.load(0, points.mask));
    const ProbIouWithGrad fit = probiou_with_grad(box, truth, kFloor);
    const Floats weight = head.lambda_box * points.weight;
    acc.add(V8Obb::kBox, points.once(), weight * (1.0f - fit.value));

    // ProbIoU cannot see the angle of a square, so this term is for the boxes that are nearly one.
    const Floats squareness = exp(square(log((truth.w + 1e-9f) / (truth.h + 1e-9f))) * (-1.0f / 9));
    const Direction<Floats> twice = direction(2.0f * (box.angle - truth.angle));
    const ValueAndGrad turn = head.lambda_angle * points.weight * squareness *
                              ValueAndGrad{square(twice.sin), 4.0f * twice.sin * twice.cos};
    acc.add(V8Obb::kAngle, points.once(), turn.value);

    // The angle also swings the centre around the point, and a distance moves the centre by half as much as
    // the size.
    const Floats x = points.cells.column + 0.5f, y = points.cells.row + 0.5f;
    const Floats by_angle = fit.by.angle + fit.by.y * (box.x - x) - fit.by.x * (box.y - y);
    acc.store(angle, 0, points.once(),
              acc.scaled(V8Obb::kBox, -weight * by_angle) + acc.scaled(V8Obb::kAngle, turn.grad));
    const Offset by_shift(0.5f * fit.by.x, 0.5f * fit.by.y, direction(box.angle)),
        off_centre(x - truth.x, y - truth.y, direction(truth.angle));
    const Floats half_w = truth.w * 0.5f, half_h = truth.h * 0.5f;
    return {points.by_side({half_w + off_centre.along, half_h + off_centre.across, half_w - off_centre.along,
                            half_h - off_centre.across}),
            acc.scaled(V8Obb::kBox,
                       -weight * points.by_side({fit.by.w - by_shift.along, fit.by.h - by_shift.across,
                                                 fit.by.w + by_shift.along, fit.by.h + by_shift.across}))};
  }
};

std::pair<Objects, Matches> match(Device& device, const V8& head, const Views& pred, const ReadAngles& reader,
                                  int32_t* memory) {
  const auto rule_of = [&](const Objects& objects, const Groups& groups) {
    return decoded(device, RotatedRule{{head, pred, objects, {}}, reader.angles}, groups);
  };
  return assign_task_aligned(device, head, pred, reader.rows, memory, rule_of, reader);
}

}  // namespace

template <class Pass>
void V8Obb::loss(Pass& pass) const {
  const ReadAngles reader(pass.device, *this, pass.targets[0]);
  const auto [objects, matches] = matches_of(
      pass, *this, [&](int32_t* memory) { return match(pass.device, *this, pass.pred, reader, memory); },
      reader);
  run_detection_terms(pass, *this, objects, matches, RotatedBoxTerm{reader.angles});
}

YF_DEFINE_PASSES(V8Obb);

const int32_t* V8Obb::assign(Device& device, const Tensors& pred, const Tensors& targets,
                             AssignResults results) const {
  const Views views = view(pred);
  return export_matches(device, *this, views, results, [&](int32_t* memory) {
    return match(device, *this, views, ReadAngles(device, *this, targets[0]), memory);
  });
}

}  // namespace yf
