// A loss is written once, as tasks that hand each term's value and gradient to an accumulator. The forward
// pass adds up the values and the backward pass stores the gradients; the compiler drops the unused half.
// So no tensor of intermediate results is kept: backward reads the prediction again and writes the gradient
// once.
#pragma once

#include "heads/spans.h"
#include "loss/loss.h"
#include "loss/objects.h"

namespace yf {

// A term's value, and its derivative by the output that it was computed from.
struct ValueAndGrad {
  Floats value, grad;
};

template <class Weight>
YF_INLINE ValueAndGrad operator*(Weight weight, const ValueAndGrad& term) {
  return {weight * term.value, weight * term.grad};
}

// The same elements of the prediction and of its gradient.
template <class Line>
struct InOutOf {
  Line in, out;

  YF_INLINE Floats load(int64_t at, Mask mask) const { return in.load(at, mask); }
  YF_INLINE InOutOf moved(int64_t cells, int64_t channels = 0) const {
    return {in.moved(cells, channels), out.moved(cells, channels)};
  }
  YF_INLINE InOutOf anchors_on(int count) const { return {in.anchors_on(count), out.anchors_on(count)}; }
  YF_INLINE InOutOf turned(int lane) const { return {in.turned(lane), out.turned(lane)}; }
  YF_INLINE InOutOf<PickedCursor> picked(Ints cells, Ints channels = splat(0)) const {
    return {in.picked(cells, channels), out.picked(cells, channels)};
  }
};

using InOut = InOutOf<Cursor>;
using PickedInOut = InOutOf<PickedCursor>;

// The forward pass's accumulator. A term is a value of the head's enum.
template <int kTerms>
struct SumValues {
  static constexpr bool kForward = true;
  Floats (&sums)[kTerms + 1];

  YF_INLINE InOut at(const Head& head, const Views& pred, Part part, Place place) const {
    return {pred.at(head, part, place), pred.at(head, part, place)};
  }
  YF_INLINE void clear(const InOut&, int32_t, int64_t) {}
  YF_INLINE void add(int term, Mask mask, Floats value) { sums[term] += select(mask, value, 0.0f); }
  YF_INLINE void add_to_normalizer(Mask mask, Floats value) { add(kTerms, mask, value); }
  YF_INLINE Floats scaled(int, Floats grad) const { return grad; }
  template <class Line>
  YF_INLINE void store(const InOutOf<Line>&, int64_t, Mask, Floats) {}
};

// The backward pass's accumulator. A task clears its own part of the gradient, which is then in cache, and
// stores each element at most once: where two terms use an output, the sum of their `scaled` gradients.
template <int kTerms>
struct StoreGrads {
  static constexpr bool kForward = false;
  const Views& grads;
  float factors[kTerms];  // the derivative of what is backpropagated by each term's sum

  YF_INLINE InOut at(const Head& head, const Views& pred, Part part, Place place) const {
    return {pred.at(head, part, place), grads.at(head, part, place)};
  }
  YF_INLINE void clear(const InOut& line, int32_t cells, int64_t channels) {
    line.out.clear(cells, channels);
  }
  YF_INLINE void add(int, Mask, Floats) {}
  YF_INLINE void add_to_normalizer(Mask, Floats) {}
  YF_INLINE Floats scaled(int term, Floats grad) const { return factors[term] * grad; }
  template <class Line>
  YF_INLINE void store(const InOutOf<Line>& line, int64_t at, Mask mask, Floats scaled_grad) {
    line.out.store(at, mask, scaled_grad);
  }
};

// For an output that only this term uses.
template <class Acc, class Line>
YF_INLINE void emit(Acc& acc, int term, const InOutOf<Line>& line, int64_t at, Mask mask,
                    const ValueAndGrad& part) {
  acc.add(term, mask, part.value);
  acc.store(line, at, mask, acc.scaled(term, part.grad));
}

// What both passes are given.
struct Call {
  Device& device;
  const Tensors& pred_tensors;
  Views pred;
  const Tensors& targets;
  bool encoded;
  double scale;
  const int64_t* seen;
  int32_t* saved;
  bool normalized;                       // whether the terms are divided by the normalizer, which is saved[0]
  const int32_t* status = nullptr;       // of the rows; a loss sets it once it has read them
  int32_t normalized_terms = INT32_MAX;  // a loss lowers it if its later terms have divisors of their own
};

template <int kTerms>
struct Forward : Call {
  static constexpr bool kForward = true;
  static constexpr const Views* grads = nullptr;
  float* parts = nullptr;
  int64_t part_count = 0;

  // Call once, with the number of tasks of all runs.
  void reserve(int64_t tasks) { parts = device.scratch<float>(tasks * (kTerms + 1)); }

  // body(task, accumulator) on a team, for each task below `count`. One takes `cost` nanoseconds on a CPU.
  template <class Body>
  void run(int64_t count, int64_t cost, const Body& body) {
    part_count += device.sum_teams<kTerms + 1>(
        count, cost, parts + part_count * (kTerms + 1), YF_TASK(int64_t task, Floats(&sums)[kTerms + 1]) {
          SumValues<kTerms> acc{sums};
          body(task, acc);
        });
  }
};

// The gradient that reaches the loss, and those that reach its first terms. Either may be null.
struct Upstream {
  const float *loss, *terms;
  int64_t term_count, term_stride;
};

template <int kTerms>
struct Backward : Call {
  static constexpr bool kForward = false;
  const Views* grads;
  const Tensors& grad_tensors;
  Upstream upstream;

  void reserve(int64_t) {}

  template <class Body>
  void run(int64_t count, int64_t cost, const Body& body) {
    const Views views = *grads;
    const Upstream from = upstream;
    const int32_t *rows_status = status, *normalizer = normalized ? saved : nullptr;
    const auto factor = static_cast<float>(scale);
    const int32_t divided = normalized_terms;
    device.teams(
        count, cost, YF_TASK(int64_t task) {
          StoreGrads<kTerms> acc{views, {}};
          const int32_t is_bad = rows_status ? rows_status[kBadRow] : 0;
          const float divisor = normalizer ? from_bits(*normalizer) : 1.0f,
                      of_loss = from.loss ? *from.loss : 0.0f;
          for (int term = 0; term < kTerms; ++term) {
            acc.factors[term] = term < from.term_count ? from.terms[term * from.term_stride] : 0.0f;
          }
          const float plain = is_bad ? kNaN : factor, common = plain / divisor;
          for (int term = 0; term < kTerms; ++term) {
            acc.factors[term] = (of_loss + acc.factors[term]) * (term < divided ? common : plain);
          }
          body(task, acc);
        });
  }
};

// Ends a head's loss.cpp.
#define YF_DEFINE_BOTH_PASSES(AHead)                        \
  template void AHead::loss(Forward<AHead::kTerms>&) const; \
  template void AHead::loss(Backward<AHead::kTerms>&) const

}  // namespace yf
