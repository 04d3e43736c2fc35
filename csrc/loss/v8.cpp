// The loss of YOLOv8, 11 and 26. One pass treats every score as background; a second adds the owned points.
#include "assign/task_aligned.h"
#include "loss/errors.h"

namespace yf {
namespace {

// A lane adds its share in float32, so few lanes get shorter tasks.
constexpr int64_t kStreamElements = kTaskElements * (kLanes < 16 ? kLanes : 16);

// An image's scores as runs along whichever dimension is nearer in memory, or as one run if they allow it.
struct Background {
  Head head;
  Views pred;
  const float* class_weights;
  bool along_classes;
  int64_t runs, length, runs_a_task, pieces, tasks_an_image;

  Background(const Head& head, const Views& pred, const Views* grads, const float* class_weights)
      : head(head), pred(pred), class_weights(class_weights) {
    const View& scores = pred.of[static_cast<int>(Part::kClasses)];
    along_classes = head.num_classes > 1 && scores.channel < scores.column;
    runs = along_classes ? head.boxes : head.num_classes;
    length = along_classes ? head.num_classes : head.boxes;
    const auto is_one_run = [&](const Views& views) {
      const View& view = views.of[static_cast<int>(Part::kClasses)];
      return along_classes ? view.column == length * view.channel : view.channel == length * view.column;
    };
    if (!class_weights && is_one_run(pred) && (!grads || is_one_run(*grads))) length *= runs, runs = 1;
    runs_a_task = max(kStreamElements / length, int64_t{1});
    pieces = ceil_div(length, kStreamElements);
    tasks_an_image = ceil_div(runs, runs_a_task) * pieces;
  }

  template <class Tally>
  YF_INLINE void operator()(int64_t task, Tally& tally) const {
    const Port scores =
        tally.port(head, pred, Part::kClasses, {static_cast<int32_t>(task / tasks_an_image), 0, 0, 0, 0});
    const int64_t first_run = task % tasks_an_image / pieces * runs_a_task,
                  begin = task % pieces * kStreamElements;
    const int64_t end = min(length, begin + kStreamElements);
    for (int64_t run = first_run; run < min(runs, first_run + runs_a_task); ++run) {
      const Port line = along_classes ? scores.moved(run).turned(0) : scores.moved(0, run);
      const bool weight_a_lane = class_weights && along_classes;
      const float weight = head.lambda_class * (class_weights && !along_classes ? class_weights[run] : 1.0f);
      int64_t i = begin;
      if (!weight_a_lane && line.in.step == 1 && line.out.step == 1 &&
          can_be_wide(line.in.data, line.in.offset + i) && can_be_wide(line.out.data, line.out.offset + i)) {
        for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
          Wide x = load_wide(line.in.data, line.in.offset + i);
          if constexpr (Tally::kForward) {
            tally.add(kClassTerm, first_lanes(kLanes), weight * sum_of_softplus(x));
          } else {
            for (Floats& part : x.part) part = tally.scaled(kClassTerm, splat(weight)) * sigmoid(part);
            store_wide(line.out.data, line.out.offset + i, x);
          }
        }
      }
      for (; i < end; i += kLanes) {
        const Mask mask = first_lanes(end - i);
        line.in.moved(i).look_ahead(1);
        const Floats logit = line.moved(i).load(0, mask);
        const Floats weights = weight_a_lane ? weight * load(class_weights + i, mask) : splat(weight);
        emit(tally, kClassTerm, line.moved(i), 0, mask, weights * Error{softplus(logit), sigmoid(logit)});
      }
    }
  }
};

struct Foreground {
  Head head;
  Views pred;
  Spans spans;
  Objects objects;
  Assignment assignment;
  const float* class_weights;

  template <class Tally>
  YF_INLINE void operator()(int64_t task, Tally& tally) const {
    const Span span = spans.at(head, task);
    const Level& level = head.levels[span.place.level];
    const Port box = tally.port(head, pred, Part::kBox, span.place);
    tally.clear(box, span.count, 4 * int64_t{head.reg_max});
    box.in.prefetch_marked(assignment.owners + span.box, span.count, 4 * int64_t{head.reg_max});
    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Ints owners =
          objects.checked(load(assignment.owners + span.box + i, first_lanes(span.count - i)));
      const Mask owned = owners > 0;
      if (!any(owned)) continue;
      const Floats weight = load(assignment.weights + span.box + i, owned);
      tally.add(kShare, owned, weight);

      // A target t changes the cross-entropy of logit z by -z t.
      const Port scores = tally.port(head, pred, Part::kClasses, span.place).moved(i);
      const Ints labels = gather(objects.label, owners - 1, owned);
      const Floats logit = scores.in.load_picked(labels, owned);
      const Floats class_weight =
          head.lambda_class * (class_weights ? gather(class_weights, labels, owned) : splat(1.0f));
      tally.add(kClassTerm, owned, class_weight * -logit * weight);
      if constexpr (!Tally::kForward) {
        scores.out.store_picked(labels, owned,
                                tally.scaled(kClassTerm, class_weight * (sigmoid(logit) - weight)));
      }

      const Outline truth = true_outline(in_pixels(head, objects.boxes(owners - 1, owned)), level.stride);
      emit_box(tally, box.moved(i), owned, cells_from(level, span.cell + i), level.stride, truth, weight);
    }
  }

  // In cells.
  template <class Tally>
  YF_INLINE void emit_box(Tally& tally, const Port& box, Mask owned, const Cells& cells, float stride,
                          const Outline& truth, Floats weight) const {
    const Distance left = v8_distance(head, box.in, 0, owned), top = v8_distance(head, box.in, 1, owned);
    const Distance right = v8_distance(head, box.in, 2, owned), bottom = v8_distance(head, box.in, 3, owned);
    const Fit fit =
        ciou_fit(outline(by_corners(v8_edge(cells, 0, left.mean), v8_edge(cells, 1, top.mean),
                                    v8_edge(cells, 2, right.mean), v8_edge(cells, 3, bottom.mean))),
                 truth);
    const Floats box_weight = head.lambda_box * weight, side_weight = 0.25f * head.lambda_distance * weight;
    tally.add(kBoxTerm, owned, box_weight * (1.0f - fit.value));

    const auto emit_side = [&](int side, const Distance& distance, Floats wanted, Floats fit_slope) {
      const Port bins = box.moved(0, int64_t{side} * head.reg_max);
      const Floats by_distance = tally.scaled(kBoxTerm, -box_weight * fit_slope);
      if (head.reg_max == 1) {
        const Error error = side_weight * (stride / (side % 2 ? head.height : head.width)) *
                            absolute_error(distance.mean, wanted);
        tally.add(kDistanceTerm, owned, error.value);
        put_scaled(tally, bins, 0, owned, by_distance + tally.scaled(kDistanceTerm, error.slope));
        return;
      }
      // The cross-entropy against the two bins around the wanted distance.
      wanted = clamp(wanted, 0.0f, static_cast<float>(head.reg_max - 1.01));
      Floats surprise = splat(0.0f);
      for (int64_t bin = 0; bin < head.reg_max; ++bin) {
        const auto at = static_cast<float>(bin);
        const Floats logit = bins.load(bin, owned), label = max(1.0f - abs(wanted - at), 0.0f),
                     p = distance.probability(logit);
        surprise += weighted(label, distance.peak - logit);
        put_scaled(
            tally, bins, bin, owned,
            by_distance * p * (at - distance.mean) + tally.scaled(kDistanceTerm, side_weight * (p - label)));
      }
      tally.add(kDistanceTerm, owned, side_weight * (surprise + log(distance.total)));
    };
    const Floats x = cells.column + 0.5f, y = cells.row + 0.5f;
    emit_side(0, left, x - truth.x.low, -fit.x.low);
    emit_side(1, top, y - truth.y.low, -fit.y.low);
    emit_side(2, right, truth.x.high - x, fit.x.high);
    emit_side(3, bottom, truth.y.high - y, fit.y.high);
  }
};

}  // namespace

template <class P>
void v8_loss(P& pass) {
  const Head& head = pass.head;
  Device& device = pass.device;
  const Assignment assignment{pass.saved + 1,
                              reinterpret_cast<float*>(pass.saved + 1 + int64_t{head.batch} * head.boxes)};
  const Objects objects = P::kForward ? assign_aligned(device, head, pass.pred, pass.targets[0], assignment)
                                      : read_objects(device, head, pass.targets[0]);
  pass.status = objects.status;
  const float* class_weights = device.upload<float>(head.table, head.num_classes);
  const Background background(head, pass.pred, pass.grads, class_weights);
  const Spans spans(head, {&pass.pred});
  const int64_t streams = head.batch * background.tasks_an_image;
  const int64_t owned_each = int64_t{head.top_k} * objects.count / max(spans.count(), int64_t{1});
  pass.reserve(streams + spans.count());
  pass.run(streams, int64_t{head.boxes} * head.num_classes / background.tasks_an_image / 2, background);
  pass.run(spans.count(),
           spans.cost(P::kForward ? 0.2 : head.reg_max) +
               min(owned_each, int64_t{kTaskElements}) * (50 + 20 * head.reg_max),
           Foreground{head, pass.pred, spans, objects, assignment, class_weights});
}

template void v8_loss(Forward&);
template void v8_loss(Backward&);

}  // namespace yf
