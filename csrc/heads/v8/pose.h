// YOLOv8's pose estimation: each point also gives its object's keypoints, as x, y and perhaps a visibility
// logit.
#pragma once

#include "heads/v8/head.h"

namespace yf {

struct V8Pose : V8 {
  static constexpr const char* kName = "YOLOv8Pose";
  enum Term { kBox, kClass, kDistance, kKeypoint, kVisibility, kTerms };

  int32_t num_keypoints, keypoint_dims;
  float lambda_keypoint, lambda_visibility;
  bool from_centre, assign_by_oks, assign_by_size;
  const float* sigmas;  // in host memory

  explicit V8Pose(const Fields& fields)
      : V8(fields),
        num_keypoints(fields["num_keypoints"]),
        keypoint_dims(fields["keypoint_dims"]),
        lambda_keypoint(fields["lambda_keypoint"]),
        lambda_visibility(fields["lambda_visibility"]),
        from_centre(fields["from_centre"]),
        assign_by_oks(fields["assign_by_oks"]),
        assign_by_size(fields["assign_by_size"]),
        sigmas(fields.table<float>() + num_classes) {
    if (fields["class_weights"].is_none()) class_weights = nullptr;  // the table holds ones
  }

  Views view(const Tensors& tensors) const { return view_with_extra(tensors); }

  // One coordinate of a keypoint, in cells, and its derivative by the output.
  YF_INLINE Floats position(Floats cell, Floats output) const {
    return from_centre ? output + (cell + 0.5f) : 2.0f * output + cell;
  }
  YF_INLINE float position_by_output() const { return from_centre ? 1.0f : 2.0f; }

  template <class Pass>
  void loss(Pass& pass) const;
  const int32_t* assign(Device& device, const Tensors& pred, const Tensors& targets,
                        AssignResults results) const;
};

}  // namespace yf
