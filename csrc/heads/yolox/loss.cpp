// The loss of YOLOX: SimOTA, and then one pass over the points that emits every objectness term and, where a
// point is matched, its squared IoU, classes and L1. Only matched points' class logits are read.
#include "assign/points.h"
#include "assign/simota.h"
#include "geometry/ciou.h"
#include "loss/terms.h"

namespace yf {
namespace {

YF_INLINE IouWithGrad matched_iou(const Centred& box, const Centred& truth) {
  return iou_with_grad(to_rectangles(box), to_rectangles(truth), 1e-16f);
}

struct MatchedCount {
  Head head;
  Spans spans;
  const int32_t* matched_gt;

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const Span span = spans.at(head, task);
    for (int32_t i = 0; i < span.count; i += kLanes)
      acc.add_to_normalizer(load(matched_gt + span.box + i, first_lanes(span.count - i)) > 0, splat(1.0f));
  }
};

struct YoloxTerms {
  Yolox head;
  Views pred;
  Spans spans;
  Objects objects;
  const int32_t* matched_gt;

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const Span span = spans.at(head, task);
    const InOut first = acc.at(head, pred, Part::kBox, span.place);
    acc.clear(first, span.count, 5 + head.num_classes);
    first.in.prefetch_marked(matched_gt + span.box, span.count, 5 + head.num_classes);
    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Mask mask = first_lanes(span.count - i);
      const InOut point = first.moved(i);
      point.in.moved(0, 4).look_ahead(1);
      const Ints links = objects.checked(load(matched_gt + span.box + i, mask));
      const Floats target = to_float(min(links, 1));
      emit(acc, Yolox::kObjectness, point, 4, mask, cross_entropy(Logistic(point.load(4, mask)), target));
      const Mask matched = links > 0;
      if (!any(matched)) continue;
      acc.add_to_normalizer(matched, target);

      const Centred truth = in_pixels(head, objects.boxes(links - 1, matched));
      const Floats ious = emit_box(acc, point, matched, cells_from(head, span.place, lane_index() + i),
                                   span.place.level, truth);
      for (const int lane : SetLanes(matched)) {
        const int32_t label = objects.label[at_lane(links, lane) - 1];
        const float iou = at_lane(ious, lane);
        emit_classes(acc, Yolox::kClass, point.moved(0, 5).turned(lane), head.num_classes,
                     [&](Floats logit, int32_t first_class, Mask) {
                       return cross_entropy(Logistic(logit), iou * one_hot(first_class, label));
                     });
      }
    }
  }

  // Gives the IoU.
  template <class Acc>
  YF_INLINE Floats emit_box(Acc& acc, const InOut& point, Mask matched, const Cells& cells, int level,
                            const Centred& truth) const {
    const Code output = load_code(point.in, matched);
    const float stride = head.levels[level].stride;
    const Centred box = head.to_box(level, cells, output);
    const IouWithGrad fit = matched_iou(box, truth);
    acc.add(Yolox::kBox, matched, head.lambda_box * (1.0f - square(fit.value)));

    const auto emit_channel = [&](int64_t channel, Floats value, Floats iou_grad, Floats wanted) {
      Floats grad = acc.scaled(Yolox::kBox, -2.0f * head.lambda_box * fit.value * iou_grad);
      if (head.use_l1) {
        const ValueAndGrad error = absolute_error(value, wanted);
        acc.add(Yolox::kDistance, matched, error.value);
        grad += acc.scaled(Yolox::kDistance, error.grad);
      }
      acc.store(point, channel, matched, grad);
    };
    const auto size_grad = [](Floats logit, Floats size) {
      return select(logit > kMaxSizeLogit, 0.0f, size);
    };
    emit_channel(0, output.x, fit.x.by_centre() * stride, truth.x / stride - cells.column);
    emit_channel(1, output.y, fit.y.by_centre() * stride, truth.y / stride - cells.row);
    emit_channel(2, output.w, fit.x.by_size() * size_grad(output.w, box.w), log(truth.w / stride + 1e-8f));
    emit_channel(3, output.h, fit.y.by_size() * size_grad(output.h, box.h), log(truth.h / stride + 1e-8f));
    return fit.value;
  }
};

}  // namespace

template <class Pass>
void Yolox::loss(Pass& pass) const {
  int32_t* matched_gt = pass.saved + 1;
  const Objects objects = Pass::kForward
                              ? assign_simota(pass.device, *this, pass.pred, pass.targets[0], matched_gt)
                              : read_objects(pass.device, *this, pass.targets[0]);
  pass.status = objects.status;
  const Spans spans(*this, {&pass.pred, pass.grads});
  const int64_t matched_each = spans.share_of(3 * int64_t{objects.count});
  pass.foresee_normalizer(spans.count(), spans.cost(0.1), MatchedCount{*this, spans, matched_gt});
  pass.reserve(spans.count());
  pass.run(spans.count(),
           spans.cost(cost_in<Pass>(2, 2 + num_classes / 8)) + matched_each * (100 + 3 * num_classes),
           YoloxTerms{*this, pass.pred, spans, objects, matched_gt});
}

YF_DEFINE_PASSES(Yolox);

// A point's weight is its class target: the IoU of its box with its object.
const int32_t* Yolox::assign(Device& device, const Tensors& tensors, const Tensors& targets,
                             AssignResults results) const {
  const Yolox& head = *this;
  const Views pred = view(tensors);
  int32_t* matched_gt = device.scratch<int32_t>(int64_t{batch} * boxes);
  const Objects objects = assign_simota(device, head, pred, targets[0], matched_gt);
  const Spans spans(head, {&pred});
  device.teams(
      spans.count(), spans.cost(1), YF_TASK(int64_t task) {
        const Span span = spans.at(head, task);
        write_matches(span, matched_gt, results, [&](int32_t i, Ints rows, Mask mask) {
          const Code output = load_code(pred.at(head, Part::kBox, span.place).moved(i), mask);
          const Centred box =
              head.to_box(span.place.level, cells_from(head, span.place, lane_index() + i), output);
          return matched_iou(box, in_pixels(head, objects.boxes(rows, mask))).value;
        });
      });
  return objects.status;
}

}  // namespace yf
