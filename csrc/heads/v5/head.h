// YOLOv5: anchored, with sizes of up to four times the anchor and centres that can leave their cell.
#pragma once

#include "heads/coding.h"

namespace yf {

struct V5 : AnchorHead {
  static constexpr const char* kName = "YOLOv5";
  enum Term { kBox, kObjectness, kClass, kTerms };

  float anchor_threshold, lambda_box, lambda_obj, lambda_class;
  float iou_ratio, label_smoothing, obj_pos_weight, class_pos_weight, focal_gamma, focal_alpha;
  float level_weights[kMaxLevels] = {};

  explicit V5(const Fields& fields)
      : AnchorHead(fields),
        anchor_threshold(fields["anchor_threshold"]),
        lambda_box(fields["lambda_box"]),
        lambda_obj(fields["lambda_obj"]),
        lambda_class(fields["lambda_class"]),
        iou_ratio(fields["iou_ratio"]),
        label_smoothing(fields["label_smoothing"]),
        obj_pos_weight(fields["obj_pos_weight"]),
        class_pos_weight(fields["class_pos_weight"]),
        focal_gamma(fields["focal_gamma"]),
        focal_alpha(fields["focal_alpha"]) {
    const Field weights = fields["level_weights"];
    for (int i = 0; i < level_count; ++i) level_weights[i] = weights[i];
  }

  // For each level, [N, A, H, W, 5 + C].
  Views view(const Tensors& tensors) const {
    Views views{Views::Layout::kByLevel, {}};
    for (int i = 0; i < level_count; ++i) {
      const int64_t* stride = tensors[i].stride;
      views.of[i] = {tensors[i].data, 0, stride[0], stride[1], stride[2], stride[3], stride[4]};
    }
    return views;
  }

  Scoring scoring(Device&) const {
    return {num_classes == 1 ? Scoring::Rule::kObjectnessOnly : Scoring::Rule::kLogistic};
  }

  // The centre in cells from its own cell's corner, and the size in the anchor's units.
  YF_INLINE static Centred to_box(Size anchor, const Code& logits) {
    return {2.0f * sigmoid(logits.x) - 0.5f, 2.0f * sigmoid(logits.y) - 0.5f,
            square(2.0f * sigmoid(logits.w)) * anchor.w, square(2.0f * sigmoid(logits.h)) * anchor.h};
  }

  YF_INLINE Rectangles decode(const OneCell& channels, Place place) const {
    const Centred box = to_box(anchor_size(place.level, place.anchor), load_code(channels, Mask{}));
    const Cells cell = in_every_lane(place);
    const float stride = levels[place.level].stride;
    return to_rectangles({(cell.column + box.x) * stride, (cell.row + box.y) * stride, box.w, box.h});
  }

  template <class Pass>
  void loss(Pass& pass) const;
};

}  // namespace yf
