// YOLOv8, 11 and 26: anchor-free, with each side's distance from the point as a softmax over reg_max bins, or
// as a plain number if reg_max is 1.
#pragma once

#include "heads/coding.h"

namespace yf {

struct Sides {
  Floats left, top, right, bottom;
};

struct ShiftedExp {
  Floats peak;

  YF_INLINE Floats operator()(Floats logit) const { return exp(logit - peak); }
};

// The softmax over one side's bins.
template <class Line>
struct BinSoftmax {
  Floats peak = splat(-kInfinity), total = splat(0.0f);
  Floats mean;                                      // the expected bin
  Channels<ChangedLine<Line, ShiftedExp>> weights;  // exp(logit - peak), which add up to `total`

  YF_INLINE explicit BinSoftmax(const Channels<Line>& bins)
      : weights(bins.changed(ShiftedExp{find_peak(bins)})) {
    Floats moment = splat(0.0f);
    weights.each([&](int32_t bin, Floats weight) {
      total += weight;
      moment = multiply_add(weight, splat(to_float(bin)), moment);
    });
    mean = moment / total;
  }

 private:
  YF_INLINE Floats find_peak(const Channels<Line>& bins) {
    bins.each([&](int32_t, Floats logit) { peak = max(peak, logit); });
    return peak;
  }
};

struct V8 : Head {
  static constexpr const char* kName = "YOLOv8";
  using DecodedAs = V8;
  enum Term { kBox, kClass, kDistance, kTerms };
  static constexpr bool kNormalized = true;
  // So many of the first terms are divided by the sum of the weights.
  static constexpr int kWeightedTerms = kTerms;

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

  // With the third tensor, [N, channels, A], as Part::kExtra.
  Views view_with_extra(const Tensors& tensors) const {
    Views views = view(tensors);
    views.of[static_cast<int>(Part::kExtra)] = view_points(tensors[2]);
    return views;
  }

  Scoring scoring(Device&) const { return {Scoring::Rule::kClassLogits, 4 * reg_max}; }

  // From the point to a side, in cells. Sides are left, top, right and bottom.
  template <class Line>
  YF_INLINE Floats distance(const Line& box, int side, Mask mask) const {
    const Line bins = box.moved(0, int64_t{side} * reg_max);
    return reg_max == 1 ? bins.load(0, mask) : BinSoftmax<Line>(Channels<Line>(bins, reg_max, mask)).mean;
  }

  // In cells. `side` is one for all lanes, or one for each.
  template <class Side>
  YF_INLINE static Floats edge(const Cells& cells, Side side, Floats distance) {
    const Floats centre = select((side & 1) != 0, cells.row, cells.column) + 0.5f;
    return select(side < 2, centre - distance, centre + distance);
  }

  YF_INLINE Sides distances(const OneCell& box) const {
    Sides sides{};
    YF_NO_UNROLL
    for (int side = 0; side < 4; ++side) {  // each turn shifts the sides along, which keeps them in registers
      sides = {sides.top, sides.right, sides.bottom, distance(box, side, Mask{})};
    }
    return sides;
  }

  YF_INLINE Rectangles decode(const OneCell& box, Place place) const {
    const Sides sides = distances(box);
    const auto at = [&](int side, Floats distance) {
      return edge(in_every_lane(place), side, distance) * levels[place.level].stride;
    };
    return {cornered(at(0, sides.left), at(2, sides.right)), cornered(at(1, sides.top), at(3, sides.bottom))};
  }

  template <class Pass>
  void loss(Pass& pass) const;
  const int32_t* assign(Device& device, const Tensors& pred, const Tensors& targets,
                        AssignResults results) const;
};

}  // namespace yf
