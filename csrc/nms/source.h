// A source is where candidates come from: scores as they are (here), or a head's outputs (head_source.h).
//
// A prefilter compares a box's raw values with raw_threshold(), and the box is scored only if one is above.
// That comparison is all that most of the input ever meets. Scoring offers candidates to a sink, which has
//   threshold(id)                the score that a candidate with this id or a later one must beat
//   offer(scores, passing, ids)  a candidate per lane
//
// A source for rotated boxes derives from one of these, and replaces box(). The filter reads no box, so it is
// compiled only for the base, which `Scores` names.
#pragma once

#include "nms/decisions.h"

namespace yf::nms {

// What the prefilter reads of `count` consecutive boxes. With no channels, all of them are scored.
struct RawValues {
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
  if (score > sink.threshold(id)) sink.offer(splat(score), first_lanes(1), splat(id));
}

// Offers a box under its best class, or under every class.
template <class Row, class Score, class Sink>
YF_INLINE void score_classes(const Row& row, int32_t box, bool multi_label, const Score& score, Sink& sink) {
  const int32_t id = box * row.classes;
  if (!multi_label) {
    const BestClass best = best_class(row, sink.threshold(id), score);
    if (best.label != INT32_MAX) offer_one(sink, best.value, id + best.label);
    return;
  }
  for (int64_t first = 0; first < row.classes; first += kLanes) {
    const Floats scores = score(row.at(first));
    const Mask passing = row.from(first) & (scores > sink.threshold(id));
    if (any(passing)) sink.offer(scores, passing, ids_from(id + first, passing));
  }
}

// boxes [N, A, 4] and scores [N, A, C]
class ScoreSource {
 public:
  using Scores = ScoreSource;

  ScoreSource(const Tensor& boxes, const Tensor& scores) : boxes_(boxes), scores_(scores) {}

  YF_SHARED int32_t boxes() const { return scores_.size[1]; }
  YF_SHARED int32_t classes() const { return scores_.size[2]; }

  // Whether the raw values are the class outputs, each with the score activation() whatever the rest hold.
  YF_INLINE bool prefilters_classes() const { return true; }
  YF_INLINE Floats activation(Floats raw) const { return raw; }
  YF_INLINE float raw_threshold(float threshold) const { return threshold; }

  YF_INLINE RawValues raw_values(int64_t image, int32_t box) const {
    const int64_t* stride = scores_.stride;
    return {scores_.data, image * stride[0] + box * stride[1], stride[1], stride[2], classes(),
            boxes() - box};
  }

  // Whether a score is activation() of one class output, times that of the raw value if that is not one.
  YF_INLINE bool classes_stand_alone() const { return true; }
  YF_INLINE RawValues class_outputs(int64_t image, int32_t box) const { return raw_values(image, box); }

  template <class Sink>
  YF_INLINE void score_box(int64_t image, int32_t box, bool multi_label, Sink& sink) const {
    const ClassRow row{scores_.data, raw_values(image, box).offset, scores_.stride[2], classes()};
    score_classes(
        row, box, multi_label, [](Floats raw) { return raw; }, sink);
  }

  YF_INLINE Box box(int64_t image, int32_t index) const { return read<Box>(image, index); }

  // Hints for a CPU. The prefilter has read the classes already.
  static constexpr int kBoxesAhead = 64;
  YF_INLINE void prefetch_classes(int64_t, int32_t) const {}
  YF_INLINE void prefetch_box(int64_t image, int32_t index) const {
    prefetch(boxes_.data, image * boxes_.stride[0] + index * boxes_.stride[1], 1, 1);
  }

 protected:
  template <class AnyBox>
  YF_INLINE AnyBox read(int64_t image, int32_t index) const {
    return read_box<AnyBox>(boxes_.data, image * boxes_.stride[0] + index * boxes_.stride[1],
                            boxes_.stride[2]);
  }

 private:
  Tensor boxes_, scores_;
};

// The same with boxes [N, A, 5].
class RotatedScoreSource : public ScoreSource {
 public:
  using ScoreSource::ScoreSource;

  YF_INLINE Rotated box(int64_t image, int32_t index) const { return read<Rotated>(image, index); }
};

// What a source's box() returns, Box or Rotated, decides which rules it gets and the width of the result.
template <class Source>
using BoxOf = decltype(std::declval<const Source&>().box(0, 0));

}  // namespace yf::nms
