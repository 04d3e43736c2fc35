// A head's raw outputs as a source (source.h). The gate is the objectness logit, or in YOLOv8 the class
// logits, and a box is decoded only when suppression reaches it.
#pragma once

#include "heads/coding.h"
#include "nms/tree.h"

namespace yf::nms {

class HeadSource {
 public:
  HeadSource(const Head& head, const std::vector<Tensor>& pred, const Node* tree, const Options& options)
      : head_(head),
        views_(view_prediction(head, pred)),
        tree_(tree),
        // YOLOv1's outputs have no bounds, and under a negative threshold even a logit of -inf passes.
        gated_(head.kind != Kind::kV1 && options.score_threshold >= 0.0f) {
    for (int level = 0; level < head.level_count; ++level) flat_[level] = views_.is_flat(head, level);
  }

  YF_SHARED int32_t boxes() const { return head_.boxes; }
  YF_SHARED int32_t classes() const { return head_.num_classes; }

  YF_INLINE bool gate_is_classes() const { return head_.kind == Kind::kV8; }
  YF_INLINE Floats score_of_gate(Floats logits) const { return sigmoid(logits); }

  // The logit of the bar, less a margin for the rounding on both sides.
  YF_INLINE float gate_bar(float bar) const {
    const float p = clamp(bar, 0.0f, 1.0f) * (1.0f - 2e-6f);
    return log(p / (1.0f - p)) - 1e-4f;
  }

  YF_INLINE Gate gate(int64_t image, int32_t box) const {
    const Place place = place_of(image, box);
    const Cursor at = views_.at(head_, gate_is_classes() ? Part::kClasses : Part::kObjectness, place);
    if (!gated_ || gate_is_classes()) {
      return {at.data, at.offset, at.step, at.channel, gated_ ? classes() : 0, boxes() - box};
    }
    const Level& level = head_.levels[place.level];
    const int32_t rows = flat_[place.level] ? level.rows - place.row : 1;
    return {at.data, at.offset, at.step, at.channel, 1, rows * level.columns - place.column};
  }

  YF_INLINE bool classes_stand_alone() const {
    return gated_ && !tree_ && !head_.softmax && !is_objectness_alone();
  }

  YF_INLINE Gate class_outputs(int64_t image, int32_t box) const {
    const Cursor at = views_.at(head_, Part::kClasses, place_of(image, box));
    return {at.data, at.offset, at.step, at.channel, classes(), 1};
  }

  template <class Sink>
  YF_INLINE void rate(int64_t image, int32_t box, bool multi_label, Sink& sink) const {
    const Place place = place_of(image, box);
    const Cursor at = views_.at(head_, Part::kClasses, place);
    const ClassRow row{at.data, at.offset, at.channel, classes()};
    const int32_t id = box * classes();
    if (head_.kind == Kind::kV1) return rate_v1(place, row, box, multi_label, sink);

    const float objectness = gate_is_classes() ? 1.0f : sigmoid(raw_objectness(place));
    if (!(objectness > sink.bar(id))) return;
    if (is_objectness_alone()) return offer_one(sink, objectness, id);
    if (tree_) {
      const Tree tree(tree_, row);
      if (multi_label) return tree.offer_all(objectness, id, sink);
      return offer_one(sink, objectness, id + tree.descend(head_.tree_threshold));
    }
    if (head_.softmax) {
      const HeldRow held(row);
      const Softmax softmax(held);
      return rate_classes(
          held, box, multi_label, [&](Floats z) { return objectness * softmax(z); }, sink);
    }
    rate_classes(
        row, box, multi_label, [=](Floats z) { return objectness * sigmoid(z); }, sink);
  }

  // Uses no other lane, so on a GPU each thread may ask for a box of its own.
  YF_INLINE Box box(int64_t image, int32_t index) const {
    const Place place = place_of(image, index);
    const OneCell at{views_.at(head_, Part::kBox, place)};
    const Cells cell{splat(to_float(place.column)), splat(to_float(place.row))};
    const float stride = head_.levels[place.level].stride;
    if (head_.kind == Kind::kV8) {
      const auto edge = [&](int side) {
        return mine(v8_edge(cell, side, v8_distance(head_, at, side, Mask{}).mean)) * stride;
      };
      return {edge(0), edge(1), edge(2), edge(3)};
    }
    const Rectangles box = to_rectangles(decode(place, cell, stride, load_code(at, Mask{})));
    return {mine(box.x.low), mine(box.y.low), mine(box.x.high), mine(box.y.high)};
  }

  static constexpr int kBoxesAhead = 2;  // a box is up to 64 cache lines

  YF_INLINE void prefetch_classes(int64_t image, int32_t box) const {
    if (gate_is_classes() || !gated_ || fits_cache()) return;
    views_.at(head_, Part::kClasses, place_of(image, box)).prefetch(1, min(classes(), 128));
  }

  YF_INLINE void prefetch_box(int64_t image, int32_t index) const {
    if (fits_cache()) return;
    views_.at(head_, Part::kBox, place_of(image, index)).prefetch(1, 4 * max(head_.reg_max, 1));
  }

 private:
  // A cursor that gives one cell to all lanes, whatever the mask.
  struct OneCell {
    Cursor at;

    YF_INLINE Floats load(int64_t channel, Mask) const {
      return splat(get(at.data, at.offset + channel * at.channel));
    }
    YF_INLINE OneCell moved(int64_t cells, int64_t channels) const { return {at.moved(cells, channels)}; }
  };

  YF_INLINE bool fits_cache() const {
    return 1.0f * head_.batch * boxes() * (4.0f * head_.reg_max + 5 + classes()) < 1 << 17;
  }

  YF_INLINE bool is_objectness_alone() const { return head_.kind == Kind::kV5 && classes() == 1; }

  YF_INLINE static float mine(Floats x) { return from_bits(own(to_bits(x), 0)); }

  YF_INLINE Place place_of(int64_t image, int32_t box) const {
    int32_t number = head_.level_count - 1;
    while (box < head_.levels[number].first_box) --number;
    const Level& level = head_.levels[number];
    const int32_t rest = box - level.first_box, line = rest / level.columns;
    return {static_cast<int32_t>(image), number, line / level.rows, line % level.rows, rest % level.columns};
  }

  YF_INLINE float raw_objectness(Place place) const {
    const Cursor at = views_.at(head_, Part::kObjectness, place);
    return get(at.data, at.offset);
  }

  // In pixels.
  YF_INLINE Centred decode(Place place, const Cells& cell, float stride, const Code& code) const {
    if (head_.kind == Kind::kV1) return in_pixels(head_, v1_box(head_, cell, code));
    if (head_.kind == Kind::kX) return yolox_box(stride, cell, code);
    if (head_.kind != Kind::kV5)
      return in_pixels(head_, anchored_box(head_, place, cell, with_offsets(code)));
    const Centred box = v5_box(anchor_size(head_, place.level, place.anchor), code);
    return {(cell.column + box.x) * stride, (cell.row + box.y) * stride, box.w, box.h};
  }

  // With one label a box, only a cell's most confident box competes, under the highest class output.
  template <class Sink>
  YF_INLINE void rate_v1(Place place, const ClassRow& row, int32_t box, bool multi_label, Sink& sink) const {
    const float confidence = raw_objectness(place);
    if (multi_label)
      return rate_classes(
          row, box, true, [=](Floats p) { return confidence * p; }, sink);
    for (Place rival = place; ++rival.anchor < head_.levels[0].anchors;) {
      if (raw_objectness(rival) > confidence) return;
    }
    for (Place rival = place; --rival.anchor >= 0;) {
      if (max(-kInfinity, raw_objectness(rival)) >= confidence) return;
    }
    const int32_t label = best_class(row, -kInfinity, [](Floats p) { return p; }).label_or_first();
    offer_one(sink, confidence * row.of(label), box * classes() + label);
  }

  Head head_;
  Views views_;
  const Node* tree_;
  bool gated_;
  bool flat_[kMaxLevels] = {};
};

}  // namespace yf::nms
