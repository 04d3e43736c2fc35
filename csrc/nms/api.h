// What the bindings call. cpu/ and cuda/ each define all of it.
#pragma once

#include <optional>
#include <vector>

#include "heads/plan.h"
#include "platform/tensor.h"

namespace yf::nms {

enum class OverlapKind { kIou, kDiou, kProbIou };

// Which rule of rules.h decides. The boxes' columns say whether kIou is that of upright or of rotated boxes.
struct RuleOptions {
  OverlapKind overlap;
  float threshold;
  float diou_beta = 0, diou_aspect = 0;
};

struct Options {
  float score_threshold;
  RuleOptions rule;
  bool multi_label, class_agnostic;
  const uint64_t* allowed;  // a bit per class; null allows all
};

struct SoftOptions {
  float iou_threshold;
  bool gaussian;
  float sigma, score_threshold;  // the threshold is 0 or more
};

// Contiguous, and `limit` wide. A box has as many columns as the source's.
struct Detections {
  float *boxes, *scores;
  int64_t *labels, *indices, *counts;
  int64_t batch;
  int32_t limit;
};

inline bool is_rotated(const Tensor& boxes) { return boxes.size[boxes.dims - 1] == 5; }

// Writes the kept indices to the front of `keep`, which is as long as `scores`, and gives their number.
// Upright boxes take greedy NMS on the IoU only. If not `greedy`, a suppressed box still suppresses others.
int64_t keep_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, const RuleOptions& options, bool greedy,
                  const Tensor& keep);

// The same for Soft-NMS, which also writes the decayed scores to the contiguous float32 `kept_scores`.
int64_t soft_list(const Context& context, const Tensor& boxes, const Tensor& scores,
                  const std::optional<Tensor>& groups, const SoftOptions& options, const Tensor& keep,
                  const Tensor& kept_scores);

void multiclass(const Context& context, const Tensor& boxes, const Tensor& scores, const Options& options,
                const Detections& found);

void detect(const Context& context, const Plan& plan, const std::vector<Tensor>& pred, const Options& options,
            const Detections& found);

}  // namespace yf::nms
