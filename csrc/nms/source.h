// A source is where candidates come from: scores as they are (here), or a head's outputs (head_source.h).
//
// A box is rated only if one of its gate values, which are read raw, is above gate_bar(). That test is all
// that most of the input ever meets. Rating offers candidates to a sink, which has
//   bar(id)                      the score that a candidate with this id or a later one must beat
//   offer(scores, passing, ids)  a candidate a lane
#pragma once

#include "nms/decisions.h"

namespace yf::nms {

// The gate values of `count` consecutive boxes. With no channels, all of them are rated.
struct Gate {
  Data data;
  int64_t offset, box_stride, channel_stride;
  int32_t channels, count;
};

// One box's class outputs.
struct ClassRow {
  Data data;
  int64_t offset, stride;
  int32_t classes;

  YF_INLINE float of(int32_t label) const { return get(data, offset + label * stride); }
  YF_INLINE Mask from(int32_t first) const { return first_lanes(classes - first); }
  YF_INLINE Floats at(int32_t first) const {
    return load(data, offset + first * stride, stride, from(first));
  }
};

// The same, for several passes over outputs that may lie far apart. The first ones are read only once.
struct HeldRow : ClassRow {
  Floats held[2];

  YF_INLINE explicit HeldRow(const ClassRow& row)
      : ClassRow(row), held{row.at(0), row.classes > kLanes ? row.at(kLanes) : Floats{}} {}

  YF_INLINE Floats at(int32_t first) const {
    return first == 0 ? held[0] : first == kLanes ? held[1] : ClassRow::at(first);
  }
};

struct BestClass {
  float value;
  int32_t label;  // INT32_MAX if there is none

  YF_INLINE int32_t label_or_first() const { return label == INT32_MAX ? 0 : label; }
};

// The first maximum of score(outputs) among those above `floor`, which passes over NaN.
template <class Row, class Score>
YF_INLINE BestClass best_class(const Row& row, float floor, const Score& score) {
  Floats best = splat(floor);
  Ints label = splat(INT32_MAX);
  for (int64_t first = 0; first < row.classes; first += kLanes) {
    const Floats scores = score(row.at(first));
    const Mask better = row.from(first) & (scores > best);
    best = select(better, scores, best);
    label = select(better, lane_index() + static_cast<int32_t>(first), label);
  }
  if (!any(best > floor)) return {floor, INT32_MAX};
  const float top = max_lanes(best);
  return {top, min_lanes(select(best == top, label, INT32_MAX))};
}

// Past the last passing lane, an id might not fit.
YF_INLINE Ints ids_from(int32_t first, Mask passing) { return first + select(passing, lane_index(), 0); }

template <class Sink>
YF_INLINE void offer_one(Sink& sink, float score, int32_t id) {
  if (score > sink.bar(id)) sink.offer(splat(score), first_lanes(1), splat(id));
}

// Offers a box under its best class, or under every class.
template <class Row, class Score, class Sink>
YF_INLINE void rate_classes(const Row& row, int32_t box, bool multi_label, const Score& score, Sink& sink) {
  const int32_t id = box * row.classes;
  if (!multi_label) {
    const BestClass best = best_class(row, sink.bar(id), score);
    if (best.label != INT32_MAX) offer_one(sink, best.value, id + best.label);
    return;
  }
  for (int64_t first = 0; first < row.classes; first += kLanes) {
    const Floats scores = score(row.at(first));
    const Mask passing = row.from(first) & (scores > sink.bar(id));
    if (any(passing)) sink.offer(scores, passing, ids_from(id + first, passing));
  }
}

// boxes [N, A, 4] and scores [N, A, C]
class ScoreSource {
 public:
  ScoreSource(const Tensor& boxes, const Tensor& scores) : boxes_(boxes), scores_(scores) {}

  YF_SHARED int32_t boxes() const { return scores_.size[1]; }
  YF_SHARED int32_t classes() const { return scores_.size[2]; }

  // Whether the gate is the class outputs, and each has the score score_of_gate() whatever the rest hold.
  YF_INLINE bool gate_is_classes() const { return true; }
  YF_INLINE Floats score_of_gate(Floats raw) const { return raw; }
  YF_INLINE float gate_bar(float bar) const { return bar; }

  YF_INLINE Gate gate(int64_t image, int32_t box) const {
    const int64_t* stride = scores_.stride;
    return {scores_.data, image * stride[0] + box * stride[1], stride[1], stride[2], classes(),
            boxes() - box};
  }

  // Whether a score is score_of_gate() of one class output, times that of the gate if that is something else.
  YF_INLINE bool classes_stand_alone() const { return true; }
  YF_INLINE Gate class_outputs(int64_t image, int32_t box) const { return gate(image, box); }

  template <class Sink>
  YF_INLINE void rate(int64_t image, int32_t box, bool multi_label, Sink& sink) const {
    const ClassRow row{scores_.data, gate(image, box).offset, scores_.stride[2], classes()};
    rate_classes(
        row, box, multi_label, [](Floats raw) { return raw; }, sink);
  }

  YF_INLINE Box box(int64_t image, int32_t index) const {
    return read_box(boxes_.data, image * boxes_.stride[0] + index * boxes_.stride[1], boxes_.stride[2]);
  }

  // Hints for a CPU. The gate has read the classes already.
  static constexpr int kBoxesAhead = 64;
  YF_INLINE void prefetch_classes(int64_t, int32_t) const {}
  YF_INLINE void prefetch_box(int64_t image, int32_t index) const {
    prefetch(boxes_.data, image * boxes_.stride[0] + index * boxes_.stride[1], 1, 1);
  }

 private:
  Tensor boxes_, scores_;
};

}  // namespace yf::nms
