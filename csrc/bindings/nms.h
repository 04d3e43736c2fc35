#pragma once

#include <cmath>
#include <string_view>

#include "bindings/plan.h"
#include "nms/api.h"

namespace yf::nms {

// A float32 IoU is above the threshold exactly when it is above the last float32 that is not.
inline float round_iou_threshold(double threshold) {
  const auto nearest = static_cast<float>(threshold);
  return nearest > threshold ? std::nextafter(nearest, 0.0f) : nearest;
}

inline OverlapKind read_overlap(std::string_view name) {
  if (name == "iou") return OverlapKind::kIou;
  if (name == "diou") return OverlapKind::kDiou;
  if (name == "probiou") return OverlapKind::kProbIou;
  throw std::invalid_argument("no kernel has this overlap");
}

// What pack() of yolo_fast/ops/multiclass_nms.py gives.
using PackedOptions =
    std::tuple<float, double, bool, bool, std::optional<Tensor>, std::string_view, float, float>;
using Outputs = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

inline Options read_options(const PackedOptions& packed) {
  const auto& [score_threshold, iou_threshold, multi_label, class_agnostic, allowed, overlap, beta, aspect] =
      packed;
  return {score_threshold,
          {read_overlap(overlap), round_iou_threshold(iou_threshold), beta, aspect},
          multi_label,
          class_agnostic,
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
        return keep_list(context, boxes, scores, groups,
                         {OverlapKind::kIou, round_iou_threshold(iou_threshold)}, true, keep);
      },
      ReleaseGil());
  module.def(
      "nms_rotated",
      [](const Context& context, const Tensor& boxes, const Tensor& scores,
         const std::optional<Tensor>& groups, double iou_threshold, std::string_view overlap, bool greedy,
         const Tensor& keep) {
        return keep_list(context, boxes, scores, groups,
                         {read_overlap(overlap), round_iou_threshold(iou_threshold)}, greedy, keep);
      },
      ReleaseGil());
  module.def(
      "soft_nms",
      [](const Context& context, const Tensor& boxes, const Tensor& scores,
         const std::optional<Tensor>& groups, double iou_threshold, bool gaussian, float sigma,
         float score_threshold, const Tensor& keep, const Tensor& kept_scores) {
        const SoftOptions options{round_iou_threshold(iou_threshold), gaussian, sigma, score_threshold};
        return soft_list(context, boxes, scores, groups, options, keep, kept_scores);
      },
      ReleaseGil());
  module.def(
      "multiclass_nms",
      [](const Context& context, const Tensor& boxes, const Tensor& scores, const PackedOptions& options,
         const Outputs& found) {
        multiclass(context, boxes, scores, read_options(options), read_outputs(found));
      },
      ReleaseGil());
  module.def(
      "detect",
      [](const Context& context, const PlanArgument& plan, const std::vector<Tensor>& pred,
         const PackedOptions& options,
         const Outputs& found) { detect(context, plan, pred, read_options(options), read_outputs(found)); },
      ReleaseGil());
}

}  // namespace yf::nms
