// YOLOv8, 11 and 26: anchor-free, with each side's distance from the point as a softmax over reg_max bins, or
// as a plain number if reg_max is 1.
#pragma once

#include "heads/coding.h"

namespace yf {

// One side's distance from its point, in cells.
struct Distance {
  Floats mean, peak, total;  // the expected bin, the highest logit, and the sum of exp(logit - peak)
};

struct V8 : Head {
  static constexpr const char* kName = "YOLOv8";
  enum Term { kBox, kClass, kDistance, kTerms };
  static constexpr bool kNormalized = true;

  int32_t reg_max, top_k;
  int32_t top_k2;  // 0 if there is no second limit
  float alpha, beta, widen_below, widen_to, lambda_box, lambda_class, lambda_distance;
  const float* class_weights;  // in host memory; may be null

  explicit V8(const Fields& fields)
      : Head(fields),
        reg_max(fields["reg_max"]),
        top_k(fields["top_k"]),
        top_k2(fields["top_k2"].is_none() ? top_k : int32_t{fields["top_k2"]}),
        alpha(fields["alpha"]),
        beta(fields["beta"]),
        widen_below(fields["widening"][0]),
        widen_to(fields["widening"][1]),
        lambda_box(fields["lambda_box"]),
        lambda_class(fields["lambda_class"]),
        lambda_distance(fields["lambda_distance"]),
        class_weights(fields.table<float>()) {
    if (top_k2 == top_k) top_k2 = 0;
  }

  Views view(const Tensors& tensors) const {
    return {Views::Layout::kByPoint, {view_points(tensors[0]), {}, view_points(tensors[1])}};
  }

  Scoring scoring(Device&) const { return {Scoring::Rule::kClassLogits, 4 * reg_max}; }

  template <class Line>
  YF_INLINE Distance distance(const Channels<Line>& bins) const {
    Floats peak = splat(-kInfinity), total = splat(0.0f), moment = splat(0.0f);
    bins.each([&](int32_t, Floats logit) { peak = max(logit, peak); });
    if (reg_max == 1) return {peak, peak, splat(1.0f)};
    bins.each([&](int32_t bin, Floats logit) {
      const Floats weight = exp(logit - peak);
      total += weight;
      moment = multiply_add(weight, splat(to_float(bin)), moment);
    });
    return {moment / total, peak, total};
  }

  // Sides are left, top, right and bottom.
  template <class Line>
  YF_INLINE Floats distance(const Line& box, int side, Mask mask) const {
    const Line bins = box.moved(0, int64_t{side} * reg_max);
    return distance(Channels<Line>(bins, reg_max, mask)).mean;
  }

  // In cells. `side` is one for all lanes, or one for each.
  template <class Side>
  YF_INLINE static Floats edge(const Cells& cells, Side side, Floats distance) {
    const Floats centre = select((side & 1) != 0, cells.row, cells.column) + 0.5f;
    return select(side < 2, centre - distance, centre + distance);
  }

  YF_INLINE Rectangles decode(const OneCell& box, Place place) const {
    Floats left{}, top{}, right{}, bottom{};
    YF_NO_UNROLL
    for (int side = 0; side < 4; ++side) {  // each turn shifts the sides along, which keeps them in registers
      left = top, top = right, right = bottom;
      bottom = edge(in_every_lane(place), side, distance(box, side, Mask{})) * levels[place.level].stride;
    }
    return {cornered(left, right), cornered(top, bottom)};
  }

  template <class Pass>
  void loss(Pass& pass) const;
  const int32_t* assign(Device& device, const Tensors& pred, const Tensors& targets,
                        AssignResults results) const;
};

}  // namespace yf
