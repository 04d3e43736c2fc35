// The loss of YOLOX.
#include "assign/simota.h"
#include "geometry/ciou.h"
#include "loss/errors.h"

namespace yf {
namespace {

struct YoloxTerms {
  Head head;
  Views pred;
  Spans spans;
  Objects objects;
  const int32_t* owners;

  template <class Tally>
  YF_INLINE void operator()(int64_t task, Tally& tally) const {
    const Span span = spans.at(head, task);
    const Level& level = head.levels[span.place.level];
    const Port first = tally.port(head, pred, Part::kBox, span.place);
    tally.clear(first, span.count, 5 + head.num_classes);
    first.in.prefetch_marked(owners + span.box, span.count, 5 + head.num_classes);
    for (int32_t i = 0; i < span.count; i += kLanes) {
      const Mask mask = first_lanes(span.count - i);
      const Port point = first.moved(i);
      point.in.moved(0, 4).look_ahead(1);
      const Ints links = objects.checked(load(owners + span.box + i, mask));
      const Floats target = to_float(min(links, 1));
      emit(tally, kObjectnessTerm, point, 4, mask, cross_entropy(Logistic(point.load(4, mask)), target));
      const Mask owned = links > 0;
      if (!any(owned)) continue;
      tally.add(kShare, owned, target);

      const Centred truth = in_pixels(head, objects.boxes(links - 1, owned));
      const Floats ious =
          emit_box(tally, point, owned, cells_from(level, span.cell + i), level.stride, truth);
      for (const int lane : SetLanes(owned)) {
        const int32_t label = objects.label[at_lane(links, lane) - 1];
        const float iou = at_lane(ious, lane);
        emit_classes(tally, point.moved(0, 5).turned(lane), head.num_classes,
                     [&](Floats logit, int32_t first_class, Mask) {
                       return cross_entropy(Logistic(logit), iou * one_hot(first_class, label));
                     });
      }
    }
  }

  // Gives the IoU.
  template <class Tally>
  YF_INLINE Floats emit_box(Tally& tally, const Port& point, Mask owned, const Cells& cells, float stride,
                            const Centred& truth) const {
    const Code output = load_code(point.in, owned);
    const Centred box = yolox_box(stride, cells, output);
    const Fit fit = iou_fit(to_rectangles(box), to_rectangles(truth), 1e-16f);
    tally.add(kBoxTerm, owned, head.lambda_box * (1.0f - square(fit.value)));

    const auto emit_channel = [&](int64_t channel, Floats value, Floats iou_slope, Floats wanted) {
      Floats slope = tally.scaled(kBoxTerm, -2.0f * head.lambda_box * fit.value * iou_slope);
      if (head.use_l1) {
        const Error error = absolute_error(value, wanted);
        tally.add(kDistanceTerm, owned, error.value);
        slope += tally.scaled(kDistanceTerm, error.slope);
      }
      put_scaled(tally, point, channel, owned, slope);
    };
    const auto size_slope = [](Floats logit, Floats size) {
      return select(logit > kMaxSizeLogit, 0.0f, size);
    };
    emit_channel(0, output.x, fit.x.by_centre() * stride, truth.x / stride - cells.column);
    emit_channel(1, output.y, fit.y.by_centre() * stride, truth.y / stride - cells.row);
    emit_channel(2, output.w, fit.x.by_size() * size_slope(output.w, box.w), log(truth.w / stride + 1e-8f));
    emit_channel(3, output.h, fit.y.by_size() * size_slope(output.h, box.h), log(truth.h / stride + 1e-8f));
    return fit.value;
  }
};

}  // namespace

template <class P>
void yolox_loss(P& pass) {
  const Head& head = pass.head;
  int32_t* owners = pass.saved + 1;
  const Objects objects = P::kForward ? assign_simota(pass.device, head, pass.pred, pass.targets[0], owners)
                                      : read_objects(pass.device, head, pass.targets[0]);
  pass.status = objects.status;
  const Spans spans(head, {&pass.pred, pass.grads});
  const int64_t owned_each = 3 * int64_t{objects.count} / max(spans.count(), int64_t{1});
  pass.reserve(spans.count());
  pass.run(spans.count(),
           spans.cost(P::kForward ? 2 : 2 + head.num_classes / 8) + owned_each * (100 + 3 * head.num_classes),
           YoloxTerms{head, pass.pred, spans, objects, owners});
}

template void yolox_loss(Forward&);
template void yolox_loss(Backward&);

}  // namespace yf
