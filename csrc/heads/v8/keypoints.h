// The true keypoints of a pose head, and the object keypoint similarity (OKS).
#pragma once

#include "heads/v8/pose.h"
#include "loss/objects.h"

namespace yf {

// In pixels, by row and keypoint. A keypoint without a label has NaN for x.
struct TrueKeypoints {
  float *x = nullptr, *y = nullptr;
  float* labelled = nullptr;  // by row: how many
  const float* sigmas = nullptr;
};

// Fills TrueKeypoints while the rows are read. Without a tensor of keypoints it does nothing.
struct ReadKeypoints {
  Tensor rows, given = {};
  Size image;
  TrueKeypoints keypoints;

  ReadKeypoints(Device& device, const V8Pose& head, const Tensors& targets)
      : rows(targets[0]), image{head.width, head.height} {
    if (targets.size() == 1) return;
    given = targets[1];
    const int64_t count = rows.size[0] * head.num_keypoints;
    if (count > INT32_MAX) throw std::length_error("a batch may have 2147483647 keypoints");
    float* memory = device.scratch<float>(2 * count + rows.size[0]);
    keypoints = {memory, memory + count, memory + 2 * count, device.upload(head.sigmas, head.num_keypoints)};
  }

  YF_INLINE RowState operator()(int64_t row, const Object&) const {
    if (!given.dims) return RowState::kKept;
    bool good = true;
    float labelled = 0.0f;
    for (int64_t k = 0; k < given.size[1]; ++k) {
      const auto column = [&](int i) {
        return get(given.data, row * given.stride[0] + k * given.stride[1] + i * given.stride[2]);
      };
      const float x = column(0), y = column(1);
      const bool has_label = given.size[2] == 2 || column(2) != 0.0f;
      good &= !has_label || (is_normalised(x) && is_normalised(y));
      labelled += has_label;
      keypoints.x[row * given.size[1] + k] = has_label ? x * image.w : kNaN;
      keypoints.y[row * given.size[1] + k] = y * image.h;
    }
    keypoints.labelled[row] = labelled;
    return good ? RowState::kKept : RowState::kBad;
  }
};

// Of a box in pixels, by its corners.
YF_INLINE Floats corner_area(const Centred& box) {
  const Rectangles edges = to_rectangles(box);
  return (edges.x.high - edges.x.low) * (edges.y.high - edges.y.low);
}

// A keypoint's share of the OKS is exp(-squared error / this).
YF_INLINE Floats oks_tolerance(Floats sigma, Floats area) { return 8.0f * square(sigma) * (area + 1e-9f); }

}  // namespace yf
