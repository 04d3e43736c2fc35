// Masks at inference. yolo_fast/ops has checked the arguments and allocated the results, which are
// contiguous.
#pragma once

#include "platform/tensor.h"

namespace yf {

// Writes uint8 `masks` [N, K, H, W] of the points int64 `indices` [N, K], from `coefficients` [N, P, A] and
// `prototypes` [N, P, h, w]. `boxes` [N, K, 4] times the scales are in the masks' pixels. An index that names
// no point gives an empty mask.
void assemble_masks(const Context& context, const Tensor& coefficients, const Tensor& prototypes,
                    const Tensor& boxes, const Tensor& indices, float scale_x, float scale_y,
                    const Tensor& masks);

// Writes float32 `iou` [n, m] of the masks [n, h, w] with the `others` [m, h, w]. A pixel counts if it is not
// 0.
void mask_iou(const Context& context, const Tensor& masks, const Tensor& others, const Tensor& iou);

}  // namespace yf
