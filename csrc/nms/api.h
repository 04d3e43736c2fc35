// What the bindings call. cpu/nms*.cpp and cuda/nms*.cu each define all of it.
#pragma once

#include <optional>
#include <vector>

#include "heads/plan.h"
#include "platform/tensor.h"

namespace yf::nms {

struct Options {
  float score_threshold, iou_threshold;
  bool multi_label, class_agnostic;
  const uint64_t* allowed;  // a bit a class; null allows all
};

// Contiguous, and `limit` wide.
struct Detections {
  float *boxes, *scores;
  int64_t *labels, *indices, *counts;
  int64_t batch;
  int32_t limit;
};

// Writes the kept indices to the front of `keep`, which is as long as `scores`, and gives their number.
int64_t keep_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, float iou_threshold, const Tensor& keep);

void multiclass(const Context& context, const Tensor& boxes, const Tensor& scores, const Options& options,
                const Detections& found);

void detect(const Context& context, const Plan& plan, const std::vector<Tensor>& pred, const Options& options,
            const Detections& found);

}  // namespace yf::nms
