// The cross-entropy of every class score against 0: the one pass of the YOLOv8 family that reads, or writes,
// a whole large tensor. It streams in memory order, and a later pass corrects the matched points.
#pragma once

#include "loss/passes.h"

namespace yf {

// An image's scores as runs along whichever dimension is nearer in memory, or as one run if they allow it.
template <int kTerm>
struct Background {
  Head head;
  Views pred;
  float gain;
  const float* class_weights;  // may be null
  bool along_classes;
  int64_t runs, length, runs_per_task, pieces, tasks_per_image;

  Background(const Head& head, const Views& pred, const Views* grads, float gain, const float* class_weights)
      : head(head), pred(pred), gain(gain), class_weights(class_weights) {
    const View& scores = pred.of_part(Part::kClasses);
    along_classes = head.num_classes > 1 && scores.channel < scores.column;
    runs = along_classes ? head.boxes : head.num_classes;
    length = along_classes ? head.num_classes : head.boxes;
    const auto is_one_run = [&](const Views& views) {
      const View& view = views.of_part(Part::kClasses);
      return along_classes ? view.column == length * view.channel : view.channel == length * view.column;
    };
    if (!class_weights && is_one_run(pred) && (!grads || is_one_run(*grads))) length *= runs, runs = 1;
    runs_per_task = max(kTaskElements / length, int64_t{1});
    pieces = ceil_div(length, kTaskElements);
    tasks_per_image = ceil_div(runs, runs_per_task) * pieces;
  }

  int64_t tasks() const { return head.batch * tasks_per_image; }
  int64_t cost() const { return int64_t{head.boxes} * head.num_classes / tasks_per_image / 2; }

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const int64_t image = task / tasks_per_image, rest = task - image * tasks_per_image;
    const int64_t group = runs == 1 ? 0 : rest / pieces, first_run = group * runs_per_task;
    const int64_t begin = (rest - group * pieces) * kTaskElements, end = min(length, begin + kTaskElements);
    const InOut scores = acc.at(head, pred, Part::kClasses, {static_cast<int32_t>(image), 0, 0, 0, 0});
    for (int64_t run = first_run; run < min(runs, first_run + runs_per_task); ++run) {
      const InOut line = along_classes ? scores.moved(run).turned(0) : scores.moved(0, run);
      const bool weight_per_lane = class_weights && along_classes;
      const float weight = gain * (class_weights && !along_classes ? class_weights[run] : 1.0f);
      int64_t i = weight_per_lane ? begin : stream_wide(acc, line, begin, end, weight);
      for (; i < end; i += kLanes) {
        const Mask mask = first_lanes(end - i);
        line.in.moved(i).look_ahead(1);
        const Floats logit = line.moved(i).load(0, mask);
        const Floats weights = weight_per_lane ? weight * load(class_weights + i, mask) : splat(weight);
        emit(acc, kTerm, line.moved(i), 0, mask, weights * ValueAndGrad{softplus(logit), sigmoid(logit)});
      }
    }
  }

  // Does as much as it can in whole Wides, and gives the place where it stopped.
  template <class Acc>
  YF_INLINE int64_t stream_wide(Acc& acc, const InOut& line, int64_t i, int64_t end, float weight) const {
    if (line.in.step != 1 || line.out.step != 1 || !can_be_wide(line.in.data, line.in.offset + i) ||
        !can_be_wide(line.out.data, line.out.offset + i)) {
      return i;
    }
    constexpr int kVectors = kWidesAtOnce * Wide::kParts;
    while (i + kVectors * kLanes <= end) {
      const int64_t last = min(end, i + SoftplusSum::kMost * kLanes) - kVectors * kLanes;
      SoftplusSum sum;
      YF_NO_UNROLL
      while (i <= last) {
        Wide wides[kWidesAtOnce];
        load_wides(line.in.data, line.in.offset + i, wides);
        YF_UNROLL
        for (Wide& x : wides) {
          const WithTails<Wide::kParts> logits([&](int part) { return x.part[part]; });
          if constexpr (Acc::kForward) sum.add(SoftplusSum(logits));
          if constexpr (Acc::kBackward) {
            YF_UNROLL
            for (int part = 0; part < Wide::kParts; ++part)
              x.part[part] = acc.scaled(kTerm, splat(weight)) * logits.sigmoid_at(part);
            store_wide(line.out.data, line.out.offset + i, x);
          }
          i += Wide::kParts * kLanes;
        }
      }
      if constexpr (Acc::kForward) acc.add(kTerm, first_lanes(kLanes), weight * sum.value());
    }
    return i;
  }
};

}  // namespace yf
