// A loss is written once, as tasks that hand each term's value and gradient to an accumulator. The forward
// pass adds up the values and the backward pass stores the gradients; the compiler drops the unused half.
// So no tensor of intermediate results is kept: backward reads the prediction again and writes the gradient
// once. Where a CPU knows the upstream gradient beforehand, a fused pass does both, with the same bits.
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
  static constexpr bool kForward = true, kBackward = false;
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

// The backward pass's accumulator. A task clears its own part of the gradient, and then
// stores each element at most once: where two terms use an output, the sum of their `scaled` gradients.
template <int kTerms>
struct StoreGrads {
  static constexpr bool kForward = false, kBackward = true;
  const Views& grads;
  bool streams;           // whether the gradient is large, and few of its zeros will be overwritten
  float factors[kTerms];  // the derivative of what is backpropagated by each term's sum

  YF_INLINE InOut at(const Head& head, const Views& pred, Part part, Place place) const {
    return {pred.at(head, part, place), grads.at(head, part, place)};
  }
  YF_INLINE void clear(const InOut& line, int32_t cells, int64_t channels) {
    line.out.clear(cells, channels, streams);
  }
  YF_INLINE void add(int, Mask, Floats) {}
  YF_INLINE void add_to_normalizer(Mask, Floats) {}
  YF_INLINE Floats scaled(int term, Floats grad) const { return factors[term] * grad; }
  template <class Line>
  YF_INLINE void store(const InOutOf<Line>& line, int64_t at, Mask mask, Floats scaled_grad) {
    line.out.store(at, mask, scaled_grad);
  }
};

// The fused pass's accumulator.
template <int kTerms>
struct SumAndStore : StoreGrads<kTerms> {
  static constexpr bool kForward = true;
  SumValues<kTerms> values;

  YF_INLINE void add(int term, Mask mask, Floats value) { values.add(term, mask, value); }
  YF_INLINE void add_to_normalizer(Mask mask, Floats value) { values.add_to_normalizer(mask, value); }
};

// For an output that only this term uses.
template <class Acc, class Line>
YF_INLINE void emit(Acc& acc, int term, const InOutOf<Line>& line, int64_t at, Mask mask,
                    const ValueAndGrad& part) {
  acc.add(term, mask, part.value);
  acc.store(line, at, mask, acc.scaled(term, part.grad));
}

// What every pass is given.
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
  static constexpr bool kForward = true, kBackward = false;
  static constexpr const Views* grads = nullptr;
  float* parts = nullptr;
  int64_t part_count = 0;

  // Call once, with the number of tasks of all runs.
  void reserve(int64_t tasks) { parts = device.scratch<float>(tasks * (kTerms + 1)); }

  // A head with a normalizer calls this before any run, with the tasks that will add to it, less their terms.
  template <class Body>
  void foresee_normalizer(int64_t, int64_t, const Body&) {}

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

YF_SHARED float normalizer_of(double sum) { return max(static_cast<float>(sum), 1.0f); }

// The gradient that reaches the loss, and those that reach its first terms. Either may be null.
struct Upstream {
  const float *loss, *terms;
  int64_t term_count, term_stride;
};

// Finds StoreGrads' factors. Each task does so itself, since on a GPU only a kernel can read what they need.
struct Scaling {
  Upstream upstream;
  const int32_t *status, *normalizer;
  float scale;
  int32_t normalized_terms;

  Scaling(const Call& call, Upstream upstream)
      : upstream(upstream),
        status(call.status),
        normalizer(call.normalized ? call.saved : nullptr),
        scale(static_cast<float>(call.scale)),
        normalized_terms(call.normalized_terms) {}

  template <int kTerms>
  YF_INLINE void fill(float (&factors)[kTerms]) const {
    const int32_t is_bad = status ? status[kBadRow] : 0;
    const float divisor = normalizer ? from_bits(*normalizer) : 1.0f,
                of_loss = upstream.loss ? *upstream.loss : 0.0f;
    for (int term = 0; term < kTerms; ++term) {
      factors[term] = term < upstream.term_count ? upstream.terms[term * upstream.term_stride] : 0.0f;
    }
    const float plain = is_bad ? kNaN : scale, common = plain / divisor;
    for (int term = 0; term < kTerms; ++term) {
      factors[term] = (of_loss + factors[term]) * (term < normalized_terms ? common : plain);
    }
  }
};

template <int kTerms>
struct Backward : Call {
  static constexpr bool kForward = false, kBackward = true;
  const Views* grads;
  const Tensors& grad_tensors;
  Upstream upstream;
  bool streams;

  void reserve(int64_t) {}

  template <class Body>
  void foresee_normalizer(int64_t, int64_t, const Body&) {}

  template <class Body>
  void run(int64_t count, int64_t cost, const Body& body) {
    const Views views = *grads;
    const Scaling scaling(*this, upstream);
    const bool may_stream = streams;
    device.teams(
        count, cost, YF_TASK(int64_t task) {
          StoreGrads<kTerms> acc{views, may_stream, {}};
          scaling.fill(acc.factors);
          body(task, acc);
        });
  }

  template <class Body>
  void run_without_sums(int64_t count, int64_t cost, const Body& body) {
    run(count, cost, body);
  }
};

// Forward and backward in one, which reads the prediction and computes each term once. A CPU's only.
template <int kTerms>
struct Fused : Forward<kTerms> {
  static constexpr bool kBackward = true;
  const Views* grads;
  const Tensors& grad_tensors;
  Upstream upstream;
  bool streams;

  template <class Body>
  void foresee_normalizer(int64_t count, int64_t cost, const Body& body) {
    Forward<0> alone{*this};
    alone.reserve(count);
    alone.run(count, cost, body);
    this->device.template total<1>(alone.parts, alone.part_count,
                                   [&](const double* sum) { *this->saved = to_bits(normalizer_of(*sum)); });
  }

  template <class Body>
  void run(int64_t count, int64_t cost, const Body& body) {
    float* parts = this->parts + this->part_count * (kTerms + 1);
    this->part_count += this->device.template sum_teams<kTerms + 1>(count, cost, parts, task_of(body));
  }

  // For tasks that only store gradients, and that `reserve` has not counted.
  template <class Body>
  void run_without_sums(int64_t count, int64_t cost, const Body& body) {
    this->device.teams(count, cost, [task = task_of(body)](int64_t i) {
      Floats unused[kTerms + 1] = {};
      task(i, unused);
    });
  }

  template <class Body>
  auto task_of(const Body& body) const {
    return [body, views = *grads, streams = streams, scaling = Scaling(*this, upstream)](
               int64_t task, Floats(&sums)[kTerms + 1]) {
      SumAndStore<kTerms> acc{{views, streams, {}}, {sums}};
      scaling.fill(acc.factors);
      body(task, acc);
    };
  }
};

// The nanoseconds of something that takes so long in forward, and so long in backward.
template <class Pass>
constexpr double cost_in(double forward, double backward) {
  return (Pass::kForward ? forward : 0) + (Pass::kBackward ? backward : 0);
}

// Ends a head's loss.cpp.
#define YF_DEFINE_PASSES(AHead)                                      \
  YF_ON_CPU(template void AHead::loss(Fused<AHead::kTerms>&) const;) \
  template void AHead::loss(Forward<AHead::kTerms>&) const;          \
  template void AHead::loss(Backward<AHead::kTerms>&) const

}  // namespace yf
