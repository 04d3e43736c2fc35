// A head's raw outputs as a source (source.h). The prefilter reads the objectness logit, or in YOLOv8 the
// class logits, and a box is decoded only when suppression reaches it.
#pragma once

#include "heads/registry.h"
#include "nms/tree.h"

namespace yf::nms {

class HeadSource {
  using Rule = Scoring::Rule;

  // Heads that share a decode() are held as its owner. A copy of it for each would make the kernel spill.
  template <class Reference, class H = std::decay_t<Reference>>
  using Decoder =
      std::conditional_t<H::kRotated || std::is_void_v<typename H::DecodedAs>, H, typename H::DecodedAs>;

 public:
  using Scores = HeadSource;

  HeadSource(Device& device, const Plan& plan, const Tensors& pred, const Options& options)
      : any_head_(std::visit(
            [](const auto& head) { return AnyHead(static_cast<const Decoder<decltype(head)>&>(head)); },
            plan.head)),
        head_(std::visit([](const Head& head) { return head; }, plan.head)),
        views_(std::visit([&](const auto& head) { return head.view(pred); }, plan.head)),
        scoring_(std::visit([&](const auto& head) { return head.scoring(device); }, plan.head)),
        // Raw outputs have no bounds, and under a negative threshold even a logit of -inf passes.
        prefiltered_(scoring_.rule != Rule::kRawProduct && options.score_threshold >= 0.0f) {
    for (int level = 0; level < head_.level_count; ++level) flat_[level] = views_.is_flat(head_, level);
  }

  YF_SHARED int32_t boxes() const { return head_.boxes; }
  YF_SHARED int32_t classes() const { return head_.num_classes; }

  YF_INLINE bool prefilters_classes() const { return scoring_.rule == Rule::kClassLogits; }
  YF_INLINE Floats activation(Floats logits) const { return sigmoid(logits); }

  // The logit of the threshold, less a margin for the rounding on both sides.
  YF_INLINE float raw_threshold(float threshold) const {
    const float p = clamp(threshold, 0.0f, 1.0f) * (1.0f - 2e-6f);
    return log(p / (1.0f - p)) - 1e-4f;
  }

  YF_INLINE RawValues raw_values(int64_t image, int32_t box) const {
    const Place place = place_of(image, box);
    const Cursor at = views_.at(head_, prefilters_classes() ? Part::kClasses : Part::kObjectness, place);
    if (!prefiltered_ || prefilters_classes()) {
      return {at.data, at.offset, at.step, at.channel, prefiltered_ ? classes() : 0, boxes() - box};
    }
    const Level& level = head_.levels[place.level];
    const int32_t rows = flat_[place.level] ? level.rows - place.row : 1;
    return {at.data, at.offset, at.step, at.channel, 1, rows * level.columns - place.column};
  }

  YF_INLINE bool classes_stand_alone() const {
    return prefiltered_ && (scoring_.rule == Rule::kClassLogits || scoring_.rule == Rule::kLogistic);
  }

  YF_INLINE RawValues class_outputs(int64_t image, int32_t box) const {
    const Cursor at = views_.at(head_, Part::kClasses, place_of(image, box));
    return {at.data, at.offset, at.step, at.channel, classes(), 1};
  }

  template <class Sink>
  YF_INLINE void score_box(int64_t image, int32_t box, bool multi_label, Sink& sink) const {
    const Place place = place_of(image, box);
    const Cursor at = views_.at(head_, Part::kClasses, place);
    const ClassRow row{at.data, at.offset, at.channel, classes()};
    const int32_t id = box * classes();
    if (scoring_.rule == Rule::kRawProduct) return score_raw(place, row, box, multi_label, sink);

    const float objectness = prefilters_classes() ? 1.0f : sigmoid(raw_objectness(place));
    if (!(objectness > sink.threshold(id))) return;
    if (scoring_.rule == Rule::kObjectnessOnly) return offer_one(sink, objectness, id);
    if (scoring_.rule == Rule::kTree) {
      const Tree tree(scoring_.tree, row);
      if (multi_label) return tree.offer_all(objectness, id, sink);
      return offer_one(sink, objectness, id + tree.descend(scoring_.tree_threshold));
    }
    if (scoring_.rule == Rule::kSoftmax) {
      const HeldRow held(row);
      const Softmax softmax(held);
      return score_classes(
          held, box, multi_label, [&](Floats z) { return objectness * softmax(z); }, sink);
    }
    score_classes(
        row, box, multi_label, [=](Floats z) { return objectness * sigmoid(z); }, sink);
  }

  // Uses no other lane, so on a GPU each thread may ask for a box of its own.
  YF_INLINE Box box(int64_t image, int32_t index) const {
    const Place place = place_of(image, index);
    const OneCell at{views_.at(head_, Part::kBox, place)};
    const Rectangles box = visit_in_kernel(any_head_, [&](const auto& head) {
      using H = std::decay_t<decltype(head)>;
      if constexpr (H::kRotated || !std::is_same_v<H, Decoder<H>>) {
        return Rectangles{};  // not reached: RotatedHeadSource has it, or it is held as another
      } else {
        return head.decode(at, place);
      }
    });
    return {mine(box.x.low), mine(box.y.low), mine(box.x.high), mine(box.y.high)};
  }

  static constexpr int kBoxesAhead = 2;  // a box is up to 64 cache lines

  YF_INLINE void prefetch_classes(int64_t image, int32_t box) const {
    if (prefilters_classes() || !prefiltered_ || fits_cache()) return;
    views_.at(head_, Part::kClasses, place_of(image, box)).prefetch(1, min(classes(), 128));
  }

  YF_INLINE void prefetch_box(int64_t image, int32_t index) const {
    if (fits_cache()) return;
    views_.at(head_, Part::kBox, place_of(image, index)).prefetch(1, scoring_.box_channels);
  }

 protected:
  YF_INLINE bool fits_cache() const {
    return 1.0f * head_.batch * boxes() * (scoring_.box_channels + 1.0f + classes()) < 1 << 17;
  }

  YF_INLINE static float mine(Floats x) { return from_bits(own(to_bits(x), 0)); }

  YF_INLINE Place place_of(int64_t image, int32_t box) const {
    return head_.place_of(static_cast<int32_t>(image), box);
  }

  YF_INLINE float raw_objectness(Place place) const {
    const Cursor at = views_.at(head_, Part::kObjectness, place);
    return get(at.data, at.offset);
  }

  // With one label a box, only a cell's most confident box competes, under the highest class output.
  template <class Sink>
  YF_INLINE void score_raw(Place place, const ClassRow& row, int32_t box, bool multi_label,
                           Sink& sink) const {
    const float confidence = raw_objectness(place);
    if (multi_label)
      return score_classes(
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

  AnyHead any_head_;
  Head head_;
  Views views_;
  Scoring scoring_;
  bool prefiltered_;
  bool flat_[kMaxLevels] = {};
};

// The same for a head of rotated boxes.
class RotatedHeadSource : public HeadSource {
 public:
  using HeadSource::HeadSource;

  static bool is_for(const Plan& plan) {
    return std::visit([](const auto& head) { return std::decay_t<decltype(head)>::kRotated; }, plan.head);
  }

  YF_INLINE Rotated box(int64_t image, int32_t index) const {
    const Place place = place_of(image, index);
    const OneCell at{views_.at(head_, Part::kBox, place)}, angle{views_.at(head_, Part::kExtra, place)};
    const RotatedBox<Floats> box = visit_in_kernel(any_head_, [&](const auto& head) {
      if constexpr (std::decay_t<decltype(head)>::kRotated) {
        return head.decode(at, angle.load(0, Mask{}), place);
      } else {
        return RotatedBox<Floats>{};
      }
    });
    return {mine(box.x), mine(box.y), mine(box.w), mine(box.h), mine(box.angle)};
  }
};

}  // namespace yf::nms
