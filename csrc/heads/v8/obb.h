// YOLOv8's oriented boxes: each point also gives an angle, and its distances run along the box's own axes.
#pragma once

#include "geometry/rotated.h"
#include "heads/v8/head.h"

namespace yf {

struct V8Obb : V8 {
  static constexpr const char* kName = "YOLOv8OBB";
  enum Term { kBox, kClass, kDistance, kAngle, kTerms };
  static constexpr bool kRotated = true;
  static constexpr int kWeightedTerms = kTerms;

  float lambda_angle, min_side;

  explicit V8Obb(const Fields& fields)
      : V8(fields), lambda_angle(fields["lambda_angle"]), min_side(fields["min_side"]) {}

  Views view(const Tensors& tensors) const { return view_with_extra(tensors); }

  // In cells.
  YF_INLINE static RotatedBox<Floats> to_box(const Cells& cells, const Sides& distances, Floats angle) {
    const Direction<Floats> u = direction(angle);
    const Floats along = (distances.right - distances.left) * 0.5f,
                 across = (distances.bottom - distances.top) * 0.5f;
    return {cells.column + 0.5f + (along * u.cos - across * u.sin),
            cells.row + 0.5f + (along * u.sin + across * u.cos), distances.left + distances.right,
            distances.top + distances.bottom, angle};
  }

  YF_INLINE static RotatedBox<Floats> to_pixel_box(float stride, const Cells& cells, const Sides& distances,
                                                   Floats angle) {
    const RotatedBox<Floats> box = to_box(cells, distances, angle);
    return {box.x * stride, box.y * stride, box.w * stride, box.h * stride, angle};
  }

  YF_INLINE RotatedBox<Floats> decode(const OneCell& box, Floats angle, Place place) const {
    return to_pixel_box(levels[place.level].stride, in_every_lane(place), distances(box), angle);
  }

  template <class Pass>
  void loss(Pass& pass) const;
  const int32_t* assign(Device& device, const Tensors& pred, const Tensors& targets,
                        AssignResults results) const;
};

}  // namespace yf
