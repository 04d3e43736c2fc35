// YOLOv8's instance segmentation. `pred` goes on with coefficients [N, P, A], prototypes [N, P, h, w] and
// perhaps semantic logits [N, C, h, w]; the masks follow the target rows.
#pragma once

#include "heads/v8/head.h"

namespace yf {

struct V8Seg : V8 {
  static constexpr const char* kName = "YOLOv8Seg";
  enum Term { kBox, kClass, kDistance, kMask, kSemantic, kTerms };
  enum Output { kCoefficients = 2, kPrototypes, kSemanticLogits };

  float lambda_mask, lambda_semantic;
  bool assign_by_mask;

  explicit V8Seg(const Fields& fields)
      : V8(fields),
        lambda_mask(fields["lambda_mask"]),
        lambda_semantic(fields["lambda_semantic"]),
        assign_by_mask(fields["assign_by_mask"]) {}

  template <class Pass>
  void loss(Pass& pass) const;
  const int32_t* assign(Device& device, const Tensors& pred, const Tensors& targets,
                        AssignResults results) const;
};

}  // namespace yf
