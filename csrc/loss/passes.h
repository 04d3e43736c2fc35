// A loss is written once, as tasks that hand each term's value and slope to a tally. The forward pass adds up
// the values and the backward pass stores the slopes; the compiler drops whichever is not used.
#pragma once

#include "heads/spans.h"
#include "loss/loss.h"
#include "loss/objects.h"

namespace yf {

// kShare is what YOLOv8 and YOLOX divide their terms by.
enum Term { kBoxTerm, kObjectnessTerm, kClassTerm, kDistanceTerm, kShare, kSums };

// A term's value, and its derivative by the output that it was computed from.
struct Error {
  Floats value, slope;
};

template <class Weight>
YF_INLINE Error operator*(Weight weight, const Error& error) {
  return {weight * error.value, weight * error.slope};
}

// The same elements of the prediction and of its gradient.
struct Port {
  Cursor in, out;

  YF_INLINE Floats load(int64_t at, Mask mask) const { return in.load(at, mask); }
  YF_INLINE void store(int64_t at, Mask mask, Floats x) const { out.store(at, mask, x); }
  YF_INLINE Port moved(int64_t cells, int64_t channels = 0) const {
    return {in.moved(cells, channels), out.moved(cells, channels)};
  }
  YF_INLINE Port anchors_on(int count) const { return {in.anchors_on(count), out.anchors_on(count)}; }
  YF_INLINE Port turned(int lane) const { return {in.turned(lane), out.turned(lane)}; }
};

// Some cells of a Port's line, one a lane.
struct PickedPort {
  Port line;
  Ints cells;

  YF_INLINE Floats load(int64_t at, Mask mask) const {
    return load_scattered(line.in.data, mask,
                          [&](int lane) { return line.in.moved(own(cells, lane), at).offset; });
  }
  YF_INLINE void store(int64_t at, Mask mask, Floats x) const {
    each_lane(mask, [&](int lane) {
      put(line.out.data, line.out.moved(own(cells, lane), at).offset, own(x, lane));
    });
  }
};

struct Sums {
  static constexpr bool kForward = true;
  Floats sums[kSums] = {};

  YF_INLINE Port port(const Head& head, const Views& pred, Part part, Place place) const {
    return {pred.at(head, part, place), pred.at(head, part, place)};
  }
  YF_INLINE void clear(const Port&, int32_t, int64_t) {}
  YF_INLINE void add(Term term, Mask mask, Floats value) { sums[term] += select(mask, value, 0.0f); }
  template <class AnyPort>
  YF_INLINE void put(Term, const AnyPort&, int64_t, Mask, Floats) {}
  YF_INLINE Floats scaled(Term, Floats slope) const { return slope; }
};

// A task clears its own part of the gradient, which is then in cache, and puts each element at most once.
struct Slopes {
  static constexpr bool kForward = false;
  const Views& grads;
  float factors[kShare];

  YF_INLINE Port port(const Head& head, const Views& pred, Part part, Place place) const {
    return {pred.at(head, part, place), grads.at(head, part, place)};
  }
  YF_INLINE void clear(const Port& port, int32_t cells, int64_t channels) { port.out.clear(cells, channels); }
  YF_INLINE void add(Term, Mask, Floats) {}
  template <class AnyPort>
  YF_INLINE void put(Term term, const AnyPort& port, int64_t at, Mask mask, Floats slope) {
    port.store(at, mask, scaled(term, slope));
  }
  YF_INLINE Floats scaled(Term term, Floats slope) const { return factors[term] * slope; }
};

template <class Tally, class AnyPort>
YF_INLINE void emit(Tally& tally, Term term, const AnyPort& port, int64_t at, Mask mask, const Error& error) {
  tally.add(term, mask, error.value);
  tally.put(term, port, at, mask, error.slope);
}

// For an output that two terms use: stores the sum of their `scaled` slopes.
template <class Tally>
YF_INLINE void put_scaled(Tally&, const Port& port, int64_t at, Mask mask, Floats slope) {
  if constexpr (!Tally::kForward) port.store(at, mask, slope);
}

struct Pass {
  Device& device;
  const Head& head;
  Views pred;
  const Tensors& targets;
  const int64_t* seen;
  int32_t* saved;                   // if the terms are divided by kShare, it starts with that divisor
  const int32_t* status = nullptr;  // of the rows, once they are read

  bool divides() const { return head.kind == Kind::kV8 || head.kind == Kind::kX; }
};

struct Forward : Pass {
  static constexpr bool kForward = true;
  static constexpr const Views* grads = nullptr;
  float* parts = nullptr;
  int64_t tasks = 0;

  // Call once, with the number of tasks of all runs.
  void reserve(int64_t count) { parts = device.scratch<float>(count * kSums); }

  template <class Body>
  void run(int64_t count, int64_t cost, const Body& body) {
    float* own_parts = parts + tasks * kSums;
    tasks += count;
    device.teams(
        count, cost, YF_TASK(int64_t task) {
          Sums tally;
          body(task, tally);
          for (int term = 0; term < kSums; ++term) {
            const float sum = sum_lanes(tally.sums[term]);
            if (is_leader()) own_parts[task * kSums + term] = sum;
          }
        });
  }
};

// The gradient that reaches the loss, and those that reach its terms. Either may be null.
struct Upstream {
  const float *loss, *terms;
  int64_t term_stride;
};

struct Backward : Pass {
  static constexpr bool kForward = false;
  const Views* grads;
  Upstream upstream;

  void reserve(int64_t) {}

  template <class Body>
  void run(int64_t count, int64_t cost, const Body& body) {
    const Views views = *grads;
    const Upstream from = upstream;
    const int32_t *rows_status = status, *divisor = divides() ? saved : nullptr;
    const auto scale = static_cast<float>(head.scale);
    device.teams(
        count, cost, YF_TASK(int64_t task) {
          Slopes tally{views, {}};
          const float common =
              rows_status && rows_status[kBadRow] ? kNaN : scale / (divisor ? from_bits(*divisor) : 1.0f);
          for (int term = 0; term < kShare; ++term) {
            const float of_term = from.terms ? from.terms[term * from.term_stride] : 0.0f;
            tally.factors[term] = ((from.loss ? *from.loss : 0.0f) + of_term) * common;
          }
          body(task, tally);
        });
  }
};

// Each is defined for Forward and Backward.
template <class P>
void v1_loss(P& pass);
template <class P>
void anchored_loss(P& pass);
template <class P>
void v5_loss(P& pass);
template <class P>
void v8_loss(P& pass);
template <class P>
void yolox_loss(P& pass);

// These write into zeros, and give the status of the rows.
const int32_t* v1_encode(Device& device, const Head& head, const Tensor& rows, const Views& encoded);
const int32_t* anchored_encode(Device& device, const Head& head, const Tensor& rows, const Views& encoded);

}  // namespace yf
