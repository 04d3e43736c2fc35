// A head on one geometry, as the kernels take it: by value. yolo_fast/heads.py says what the fields mean.
#pragma once

#include <cstdint>

namespace yf {

constexpr int kMaxLevels = 8, kMaxAnchors = 64;

enum class Kind : int32_t { kV1, kV2, kV3, kV5, kV8, kX };

struct Level {
  int32_t anchors, rows, columns;
  int32_t first_box;  // in its image, whose boxes are numbered by level, anchor, row and column
  float stride;
  float balance;              // YOLOv5
  uint8_t mask[kMaxAnchors];  // each anchor's place in Head::anchors
};

// A class of a WordTree. Its group, the classes that share a softmax with it, is [begin, end).
struct Node {
  int32_t parent, begin, end;
  int32_t child, next;  // where its first group of children, and its parent's next group, begin; or -1
};

// A field that a kind of head does not have is 0.
struct Head {
  Kind kind;
  int32_t batch, boxes, num_classes;
  int32_t level_count, anchor_count;
  float height, width;  // of the image
  double scale;         // what the reduction multiplies the loss by
  bool encoded;         // whether the targets are an encoding rather than rows
  Level levels[kMaxLevels];
  float anchors[kMaxAnchors][2];

  // In host memory that is never freed: a Node a class (YOLOv2) or a weight a class (YOLOv8). May be null.
  const void* table;

  bool darknet_layout, rescore, predicts_sqrt, softmax, use_l1;
  int32_t reg_max, top_k, top_k2;
  int64_t prior_images;
  float lambda_coord, lambda_box, lambda_obj, lambda_noobj, lambda_class, lambda_distance, lambda_prior;
  float ignore_threshold, truth_threshold, tree_threshold, anchor_threshold;
  float iou_ratio, label_smoothing, obj_pos_weight, class_pos_weight, focal_gamma, focal_alpha;
  float alpha, beta, widen_below, widen_to, center_radius, iou_cost;
};

}  // namespace yf
