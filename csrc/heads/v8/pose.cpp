// The loss of keypoints: YOLOv8's, and one more pass over the matched points for 1 - OKS and the visibility.
// Only their keypoint outputs are read, and no tensor of points by keypoints is built for the targets.
#include "heads/v8/foreground.h"
#include "heads/v8/keypoints.h"

namespace yf {
namespace {

// YOLO26's assignment: an object keeps to the levels that suit its size, and the overlap is the OKS.
struct KeypointRule : BoxRule {
  static constexpr int kResidentBlocks = 2;
  static constexpr float kLeastCells = 2.0f, kMostCells = 12.0f;
  static constexpr float kBodyShare = 0.53f;  // of a box's area: COCO's stand-in for that of a person's mask

  V8Pose pose;
  TrueKeypoints keypoints;
  int32_t* suited_levels;  // by row: a bit for each level on which the object looks for points

  // On one lane. An object that has no point on the levels that suit it looks on all.
  YF_INLINE void find_suited_levels(int32_t row) const {
    const Centred box = in_pixels(head, in_every_lane(objects.at(row)));
    const Rectangles region = BoxRule::region(Ints{}, box, Mask{});
    const float side = own(sqrt(corner_area(box)), 0);
    float finest = kInfinity, coarsest = 0.0f;
    for (int i = 0; i < head.level_count; ++i)
      finest = min(finest, head.levels[i].stride), coarsest = max(coarsest, head.levels[i].stride);
    int32_t suited = 0;
    bool has_point = false;
    for (int i = 0; i < head.level_count && pose.assign_by_size; ++i) {
      const Level& level = head.levels[i];
      if ((side < kLeastCells * level.stride && level.stride != finest) ||
          (side > kMostCells * level.stride && level.stride != coarsest))
        continue;
      suited |= 1 << i;
      // If any point is inside, one of the four around the centre is.
      const int32_t column = own(nearest_cell(box.x / level.stride - 0.5f, level.columns), 0);
      const int32_t line = own(nearest_cell(box.y / level.stride - 0.5f, level.rows), 0);
      for (int corner = 0; corner < 4; ++corner) {
        const Place place{0, i, 0, min(line + corner / 2, level.rows - 1),
                          min(column + corner % 2, level.columns - 1)};
        has_point |= own(BoxRule::contains(region, i, in_every_lane(place)), 0) != 0;
      }
    }
    suited_levels[row] = has_point ? suited : -1;
  }

  struct Region : Rectangles {
    Ints levels;
  };

  YF_INLINE Region region(Ints rows, const Centred& box, Mask mask) const {
    return {BoxRule::region(rows, box, mask), gather(suited_levels, rows, mask)};
  }
  YF_INLINE Mask contains(const Region& region, int level, const Cells& cells) const {
    return ((region.levels >> level & 1) != 0) & BoxRule::contains(region, level, cells);
  }

  struct Truth : BoxWithAngle {
    Ints first;  // of its keypoints
    bool is_one_object;
    Floats labelled, area;
  };

  YF_INLINE Truth truth(Ints rows, const Centred& box, Mask mask) const {
    return {BoxRule::truth(rows, box, mask), rows * pose.num_keypoints,
            !any((rows != at_lane(rows, 0)) | !mask),
            pose.assign_by_oks ? gather(keypoints.labelled, rows, mask) : splat(0.0f),
            kBodyShare * corner_area(box)};
  }

  struct Predicted : BoxWithAngle {
    Cursor outputs;
    Cells cells;
    float stride;
  };

  YF_INLINE Predicted predicted(const Strip& strip, int step, Mask mask) const {
    Cursor outputs = pred.at(head, Part::kExtra, strip.place);
    outputs.step *= step;
    return {BoxRule::predicted(strip, step, mask), outputs, strip.cells,
            head.levels[strip.place.level].stride};
  }

  // An object without a labelled keypoint keeps CIoU.
  YF_INLINE Floats overlap(const Predicted& predicted, const Truth& truth, Mask mask) const {
    const Mask by_oks = mask & (truth.labelled > 0.0f);
    const Floats of_boxes = any(mask & !by_oks) ? BoxRule::overlap(predicted, truth, mask) : splat(0.0f);
    return any(by_oks) ? select(by_oks, oks(predicted, truth, by_oks), of_boxes) : of_boxes;
  }
  YF_INLINE Floats overlap_at_most(const Predicted& predicted, const Truth& truth) const {
    return select(truth.labelled > 0.0f, 1.0f, BoxRule::overlap_at_most(predicted, truth));
  }

  YF_INLINE Floats oks(const Predicted& predicted, const Truth& truth, Mask mask) const {
    Floats sum = splat(0.0f);
    const auto add = [&](int32_t k, Floats x_output, Floats y_output) {
      const auto of_truth = [&](const float* values) {
        return truth.is_one_object ? splat(values[own(truth.first, 0) + k])
                                   : gather(values + k, truth.first, mask);
      };
      const Floats true_x = of_truth(keypoints.x);
      const Floats dx = pose.position(predicted.cells.column, x_output) * predicted.stride - true_x;
      const Floats dy =
          pose.position(predicted.cells.row, y_output) * predicted.stride - of_truth(keypoints.y);
      const Floats share =
          exp(-(square(dx) + square(dy)) / oks_tolerance(splat(keypoints.sigmas[k]), truth.area));
      sum += select(is_nan(true_x), 0.0f, share);
    };
    Cursor xs = predicted.outputs, ys = xs.moved(0, 1);
    xs.channel = ys.channel = xs.channel * pose.keypoint_dims;
    constexpr int kBatch = 4;
    int32_t k = 0;
    for (; k + kBatch <= pose.num_keypoints; k += kBatch) {
      Floats x[kBatch], y[kBatch];
      xs.load_batch(k, mask, x), ys.load_batch(k, mask, y);
      YF_UNROLL
      for (int i = 0; i < kBatch; ++i) add(k + i, x[i], y[i]);
    }
    for (; k < pose.num_keypoints; ++k) add(k, xs.load(k, mask), ys.load(k, mask));
    return sum / truth.labelled;
  }
};

KeypointRule keypoint_rule(Device& device, const V8Pose& head, const BoxRule& boxes,
                           const TrueKeypoints& keypoints) {
  const KeypointRule rule{boxes, head, keypoints, device.scratch<int32_t>(boxes.objects.count)};
  device.each(
      boxes.objects.count, 100, YF_TASK(int64_t row) { rule.find_suited_levels(static_cast<int32_t>(row)); });
  return rule;
}

std::pair<Objects, Matches> match(Device& device, const V8Pose& head, const Views& pred,
                                  const ReadKeypoints& reader, int32_t* memory) {
  const auto by_boxes = [&](const Objects& objects, const Groups& groups) {
    return decoded(device, BoxRule{head, pred, objects, {}}, groups);
  };
  if (!head.assign_by_oks && !head.assign_by_size)
    return assign_task_aligned(device, head, pred, reader.rows, memory, by_boxes, reader);
  const auto by_keypoints = [&](const Objects& objects, const Groups& groups) {
    return keypoint_rule(device, head, by_boxes(objects, groups), reader.keypoints);
  };
  return assign_task_aligned(device, head, pred, reader.rows, memory, by_keypoints, reader);
}

// The number of matched points in the batch.
const int32_t* count_matched(Device& device, const Head& head, const int32_t* matched_gt) {
  constexpr int64_t kPiece = 8 * kTaskBoxes;
  int32_t* count = zeroed(device, 1)[0];
  const int64_t points = int64_t{head.batch} * head.boxes;
  device.teams(
      ceil_div(points, kPiece), kPiece / 8, YF_TASK(int64_t task) {
        Ints found = splat(0);
        for (int64_t i = task * kPiece; i < min(points, (task + 1) * kPiece); i += kLanes) {
          found += clamp(load(matched_gt + i, first_lanes(points - i)), 0, 1);
        }
        if (const int32_t sum = sum_lanes(found); sum && is_leader()) atomic_add(count, sum);
      });
  return count;
}

// Keypoints are compared in cells, and every matched point counts alike. Four lanes share a point's
// keypoints.
struct KeypointTerms {
  V8Pose head;
  Views pred;
  Spans spans;
  Objects objects;
  const int32_t *matched_gt, *matched_count;
  TrueKeypoints keypoints;

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const Span span = spans.at(head, task);
    const InOut outputs = acc.at(head, pred, Part::kExtra, span.place);
    const int64_t channels = int64_t{head.num_keypoints} * head.keypoint_dims;
    const int32_t* links = matched_gt + span.box;
    acc.clear(outputs, span.count, channels);
    outputs.in.prefetch_marked(links, span.count, channels);
    pack_marked<4>(links, span.count, [&](Ints places, Mask packed) {
      const Ints rows = objects.checked(gather(links, places, packed)) - 1, quarter = lane_index() & 3;
      const Mask matched = (rows >= 0) & (gather(objects.image, rows, rows >= 0) >= 0);
      const PickedInOut point = outputs.picked(places, quarter * head.keypoint_dims);
      const Cells cells = cells_from(head, span.place, places);
      const float stride = head.levels[span.place.level].stride, per_point = 1.0f / to_float(*matched_count);
      const Floats area = corner_area(in_pixels(head, objects.boxes(rows, matched))) / square(stride);
      const Floats weight =
          head.lambda_keypoint * per_point / (gather(keypoints.labelled, rows, matched) + 1e-9f);

      for (int32_t first = 0; first < head.num_keypoints; first += 4) {
        const Mask mask = matched & (quarter + first < head.num_keypoints);
        const int64_t channel = int64_t{first} * head.keypoint_dims;
        const Ints index = rows * head.num_keypoints + select(mask, quarter + first, 0);
        const Floats true_x = gather(keypoints.x, index, mask), true_y = gather(keypoints.y, index, mask);
        const Floats sigma = gather(keypoints.sigmas + first, quarter, mask);
        const Floats logit = head.keypoint_dims == 3 ? point.load(channel + 2, mask) : splat(0.0f);
        Floats xy[2];
        point.in.load_batch(channel, mask, xy);

        const Mask labelled = mask & !is_nan(true_x);
        const Floats dx = head.position(cells.column, xy[0]) - true_x / stride,
                     dy = head.position(cells.row, xy[1]) - true_y / stride;
        const Floats tolerance = oks_tolerance(sigma, area),
                     share = exp(-(square(dx) + square(dy)) / tolerance);
        acc.add(V8Pose::kKeypoint, labelled, weight * (1.0f - share));
        const Floats by_error =
            acc.scaled(V8Pose::kKeypoint, 2.0f * head.position_by_output() * weight * share / tolerance);
        acc.store(point, channel, labelled, by_error * dx);
        acc.store(point, channel + 1, labelled, by_error * dy);
        if (head.keypoint_dims == 3) {
          emit(acc, V8Pose::kVisibility, point, channel + 2, mask,
               head.lambda_visibility * per_point / to_float(head.num_keypoints) *
                   cross_entropy(Logistic(logit), select(labelled, 1.0f, splat(0.0f))));
        }
      }
    });
  }
};

}  // namespace

template <class Pass>
void V8Pose::loss(Pass& pass) const {
  Device& device = pass.device;
  const ReadKeypoints reader(device, *this, pass.targets);
  const auto [objects, matches] = matches_of(
      pass, *this, [&](int32_t* memory) { return match(device, *this, pass.pred, reader, memory); }, reader);
  const Spans spans(*this, {&pass.pred}, false, kTaskBoxes / 2);
  run_detection_terms(pass, *this, objects, matches, UprightBoxTerm{}, spans.count());
  const int64_t matched_each = min(spans.share_of(int64_t{top_k} * objects.count), int64_t{kTaskBoxes});
  pass.run(spans.count(),
           spans.cost(cost_in<Pass>(0.2, num_keypoints / 2.0)) + matched_each * 15 * num_keypoints,
           KeypointTerms{*this, pass.pred, spans, objects, matches.matched_gt,
                         count_matched(device, *this, matches.matched_gt), reader.keypoints});
  if constexpr (Pass::kBackward) {  // YOLO26's sigmas, which only its flow term uses
    if (pass.grad_tensors.size() == 4)
      device.fill(pass.grad_tensors[3].data.address, 0, pass.grad_tensors[3].bytes());
  }
}

YF_DEFINE_PASSES(V8Pose);

const int32_t* V8Pose::assign(Device& device, const Tensors& pred, const Tensors& targets,
                              AssignResults results) const {
  const Views views = view(pred);
  return export_matches(device, *this, views, results, [&](int32_t* memory) {
    return match(device, *this, views, ReadKeypoints(device, *this, targets), memory);
  });
}

}  // namespace yf
