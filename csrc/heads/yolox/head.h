// YOLOX: anchor-free, with one box per point as offsets and log sizes in strides.
#pragma once

#include "heads/coding.h"

namespace yf {

struct Yolox : Head {
  static constexpr const char* kName = "YOLOX";
  enum Term { kBox, kObjectness, kClass, kDistance, kTerms };
  static constexpr bool kNormalized = true;

  bool use_l1;
  int32_t top_k;
  float center_radius, iou_cost, lambda_box;

  explicit Yolox(const Fields& fields)
      : Head(fields),
        use_l1(fields["use_l1"]),
        top_k(fields["top_k"]),
        center_radius(fields["center_radius"]),
        iou_cost(fields["iou_cost"]),
        lambda_box(fields["lambda_box"]) {}

  Views view(const Tensors& tensors) const { return view_levels(*this, tensors); }
  Scoring scoring(Device&) const { return {Scoring::Rule::kLogistic}; }

  // In pixels.
  YF_INLINE Centred to_box(int level, const Cells& cells, const Code& output) const {
    const float stride = levels[level].stride;
    return {(output.x + cells.column) * stride, (output.y + cells.row) * stride,
            size_factor(output.w) * stride, size_factor(output.h) * stride};
  }

  YF_INLINE Rectangles decode(const OneCell& box, Place place) const {
    return to_rectangles(to_box(place.level, in_every_lane(place), load_code(box, Mask{})));
  }

  template <class Pass>
  void loss(Pass& pass) const;
  const int32_t* assign(Device& device, const Tensors& pred, const Tensors& targets,
                        AssignResults results) const;
};

}  // namespace yf
