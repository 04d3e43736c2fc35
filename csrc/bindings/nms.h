#pragma once

#include <cmath>

#include "bindings/plan.h"
#include "nms/api.h"

namespace yf::nms {

// A float32 IoU is above the threshold exactly when it is above the last float32 that is not.
inline float round_iou_threshold(double threshold) {
  const auto nearest = static_cast<float>(threshold);
  return nearest > threshold ? std::nextafter(nearest, 0.0f) : nearest;
}

// (score_threshold, iou_threshold, multi_label, class_agnostic, a bit for each allowed class or None)
using Settings = std::tuple<float, double, bool, bool, std::optional<Tensor>>;
using Outputs = std::array<Tensor, 5>;

inline Options read_options(const Settings& settings) {
  const auto& [score_threshold, iou_threshold, multi_label, class_agnostic, allowed] = settings;
  return {score_threshold, round_iou_threshold(iou_threshold), multi_label, class_agnostic,
          allowed ? allowed->as<uint64_t>() : nullptr};
}

inline Detections read_outputs(const Outputs& outputs) {
  const auto& [boxes, scores, labels, indices, counts] = outputs;
  return {boxes.as<float>(),
          scores.as<float>(),
          labels.as<int64_t>(),
          indices.as<int64_t>(),
          counts.as<int64_t>(),
          scores.size[0],
          static_cast<int32_t>(scores.size[1])};
}

inline void bind(pybind11::module_& module) {
  module.def(
      "nms",
      [](const Context& context, const Tensor& boxes, const Tensor& scores,
         const std::optional<Tensor>& groups, double iou_threshold, const Tensor& keep) {
        return keep_list(context, boxes, scores, groups, round_iou_threshold(iou_threshold), keep);
      },
      ReleaseGil());
  module.def(
      "multiclass_nms",
      [](const Context& context, const Tensor& boxes, const Tensor& scores, const Settings& settings,
         const Outputs& found) {
        multiclass(context, boxes, scores, read_options(settings), read_outputs(found));
      },
      ReleaseGil());
  module.def(
      "detect",
      [](const Context& context, const PlanArgument& plan, const std::vector<Tensor>& pred,
         const Settings& settings,
         const Outputs& found) { detect(context, plan, pred, read_options(settings), read_outputs(found)); },
      ReleaseGil());
}

}  // namespace yf::nms
