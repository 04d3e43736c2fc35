// The terms that the losses are made of, each with its derivative.
#pragma once

#include "loss/passes.h"

namespace yf {

YF_INLINE ValueAndGrad squared_error(Floats output, Floats target) {
  return {square(output - target), 2.0f * (output - target)};
}

YF_INLINE ValueAndGrad absolute_error(Floats output, Floats target) {
  const Floats miss = output - target;
  return {abs(miss), select(miss > 0.0f, 1.0f, select(miss < 0.0f, -1.0f, miss))};
}

// A logit's probability p, q = 1 - p, and minus the logarithm of each: all accurate near 0.
struct Logistic {
  Floats p, q, minus_log_p, minus_log_q;

  YF_INLINE explicit Logistic(Floats logit) : minus_log_p(softplus(-logit)), minus_log_q(softplus(logit)) {
    const Floats odds = exp(-abs(logit)), likelier = 1.0f / (1.0f + odds);
    p = select(logit < 0.0f, odds * likelier, likelier);
    q = select(logit < 0.0f, likelier, odds * likelier);
  }
};

YF_INLINE ValueAndGrad squared_error(const Logistic& output, Floats target) {
  const ValueAndGrad error = squared_error(output.p, target);
  return {error.value, error.grad * output.p * output.q};
}

// weight * x, where a weight of 0 also cancels an infinity.
YF_INLINE Floats weighted(Floats weight, Floats x) { return select(weight == 0.0f, 0.0f, weight * x); }

// -(yes ln p + no ln q)
YF_INLINE ValueAndGrad log_loss(const Logistic& output, Floats yes, Floats no) {
  return {weighted(yes, output.minus_log_p) + weighted(no, output.minus_log_q),
          no * output.p - yes * output.q};
}

YF_INLINE ValueAndGrad cross_entropy(const Logistic& output, Floats target, float positive_weight = 1.0f) {
  return log_loss(output, positive_weight * target, 1.0f - target);
}

// The cross-entropy less the target's own entropy. Near its minimum that difference would be all rounding
// error, so the parabola that touches it there stands in.
YF_INLINE ValueAndGrad divergence(const Logistic& output, Floats target) {
  const ValueAndGrad error = cross_entropy(output, target);
  const Floats rest = 1.0f - target, miss = output.p - target;
  const Floats value = error.value + weighted(target, log(target)) + weighted(rest, log(rest));
  return {select(abs(miss) < 0.01f * min(target, rest), square(miss) / (2.0f * target * rest), value),
          error.grad};
}

// Each of one box's classes on its own. error(logit, first class, mask) gives the lanes' errors.
template <class Acc, class ErrorOf>
YF_INLINE void emit_classes(Acc& acc, int term, const InOut& classes, int32_t count, ErrorOf error) {
  Floats next = classes.load(0, first_lanes(count));  // a step ahead, so that a GPU computes while it waits
  for (int32_t first = 0; first < count; first += kLanes) {
    const Mask mask = first_lanes(count - first);
    const Floats output = next;
    if (first + 128 < count) classes.in.moved(first + 64).look_ahead(1);
    if (first + kLanes < count) next = classes.load(first + kLanes, first_lanes(count - first - kLanes));
    emit(acc, term, classes, first, mask, error(output, first, mask));
  }
}

YF_INLINE Floats one_hot(int32_t first, int32_t label) {
  return select(lane_index() + first == label, 1.0f, splat(0.0f));
}

// The cross-entropy of a softmax over one box's classes from `begin` to `end`, against labels(first class,
// mask) which add up to `label_sum`.
template <class Acc, class Labels>
YF_INLINE void emit_softmax(Acc& acc, int term, const InOut& classes, int32_t begin, int32_t end,
                            float weight, float label_sum, Labels labels) {
  Floats peaks = splat(-kInfinity), totals = splat(0.0f);
  for (int64_t first = begin; first < end; first += kLanes) {
    const Mask mask = first_lanes(end - first);
    peaks = max(peaks, select(mask, classes.load(first, mask), -kInfinity));
  }
  const float peak = max_lanes(peaks);
  for (int64_t first = begin; first < end; first += kLanes) {
    const Mask mask = first_lanes(end - first);
    totals += select(mask, exp(classes.load(first, mask) - peak), 0.0f);
  }
  const Floats total = splat(sum_lanes(totals)), log_total = log(total), share = label_sum / total;
  emit_classes(acc, term, classes.moved(begin), end - begin, [&](Floats logit, int32_t first, Mask mask) {
    const Floats label = labels(begin + first, mask);
    return weight *
           ValueAndGrad{weighted(label, (peak - logit) + log_total), share * exp(logit - peak) - label};
  });
}

}  // namespace yf
