// YOLOv8's task-aligned assignment.
#pragma once

#include "geometry/ciou.h"
#include "loss/objects.h"

namespace yf {

// By point of the batch.
struct Assignment {
  int32_t* owners;  // links
  float* weights;
};

// Complete IoU adds its epsilon to the height of a box that is given by corners.
YF_INLINE Rectangles by_corners(Floats left, Floats top, Floats right, Floats bottom) {
  return {cornered(left, right), {top, bottom, bottom - top + kEpsilon}};
}

// `box` is in pixels, and the result in units of so many.
YF_INLINE Outline true_outline(const Centred& box, float unit) {
  const Rectangles edges = to_rectangles(box);
  return outline(
      by_corners(edges.x.low / unit, edges.y.low / unit, edges.x.high / unit, edges.y.high / unit));
}

// Reads the rows, and writes all of `assignment`.
Objects assign_aligned(Device& device, const Head& head, const Views& pred, const Tensor& rows,
                       Assignment assignment);

}  // namespace yf
