// What all heads have: their grids. A head is a struct in heads/FAMILY/head.h that derives from Head, goes to
// kernels by value, and has a line in registry.h. yolo_fast/heads says what its options mean. It has:
//
//   kName, kTerms, kNormalized    its kind in Python; how many terms its loss has; whether they are divided
//   by
//                                 a sum over the batch, which is then the first word of `saved`
//   a constructor from Fields     which reads its options
//   view(tensors)                 where the numbers of a prediction, or of its gradient, lie
//   scoring(device)               how `detect` scores its boxes
//   decode(channels, place)       one box in pixels; with kRotated, decode(channels, angle, place)
//   loss(pass)                    for Forward and Backward (loss/passes.h), defined in FAMILY/loss.cpp
//   encode(...), assign(...)      where it has them
#pragma once

#include "device.h"
#include "heads/plan.h"

namespace yf {

// A CUDA launch carries 4 KiB of arguments.
constexpr int kMaxLevels = 8, kMaxAnchors = 64;

struct Level {
  int32_t anchors, rows, columns;
  int32_t first_box;  // in its image, whose boxes are numbered by level, anchor, row and column
  float stride;
};

// A predicted box.
struct Place {
  int32_t image, level, anchor, row, column;
};

// Where `assign` writes: [N, A], contiguous.
struct AssignResults {
  int64_t* matches;
  float* weights;
};

struct Head {
  static constexpr bool kNormalized = false, kRotated = false;
  using DecodedAs = void;  // the head whose decode() it has, if several share one

  int32_t batch, boxes = 0, num_classes, level_count = 0;
  float height, width;  // of the image
  Level levels[kMaxLevels] = {};

  explicit Head(const Fields& fields, bool has_strides = true);

  // A box's number in its image.
  YF_INLINE int32_t box_in_image(Place place) const {
    const Level& level = levels[place.level];
    return level.first_box + (place.anchor * level.rows + place.row) * level.columns + place.column;
  }

  YF_INLINE int64_t box_in_batch(Place place) const {
    return int64_t{place.image} * boxes + box_in_image(place);
  }

  YF_INLINE Place place_of(int32_t image, int32_t box) const {
    int32_t number = level_count - 1;
    while (box < levels[number].first_box) --number;
    const Level& level = levels[number];
    const int32_t rest = box - level.first_box, line = rest / level.columns;
    const int32_t anchor = level.anchors == 1 ? 0 : line / level.rows;
    return {image, number, anchor, line - anchor * level.rows, rest - line * level.columns};
  }

  // Both give the status of the rows (loss/objects.h). `encode` writes into zeros.
  const int32_t* encode(Device&, const Tensor& rows, const Tensors& encoded) const;
  const int32_t* assign(Device&, const Tensors& pred, const Tensors& targets, AssignResults results) const;
};

struct Size {
  float w, h;
};

// A head with anchor boxes.
struct AnchorHead : Head {
  int32_t anchor_count = 0;
  Size anchors[kMaxAnchors] = {};               // in pixels
  uint8_t masks[kMaxLevels][kMaxAnchors] = {};  // each level's anchors, as places in `anchors`

  explicit AnchorHead(const Fields& fields);

  YF_INLINE Size anchor_size(int level, int anchor) const { return anchors[masks[level][anchor]]; }
};

// A class of a WordTree. Its group, the classes that share a softmax with it, is [begin, end).
struct Node {
  int32_t parent, begin, end;
  int32_t child, next;  // where its first group of children, and its parent's next group, begin; or -1
};

// How outputs become scores. nms/head_source.h applies it.
struct Scoring {
  enum class Rule {
    kClassLogits,     // sigmoid(class logit); there is no objectness
    kLogistic,        // sigmoid(objectness logit) * sigmoid(class logit)
    kSoftmax,         // sigmoid(objectness logit) * softmax(class logits)
    kTree,            // the same with a softmax for each group of a WordTree
    kObjectnessOnly,  // sigmoid(objectness logit)
    kRawProduct,      // confidence * class output, both unbounded; the boxes of a cell share its classes
  };

  Rule rule;
  int32_t box_channels = 4;
  const Node* tree = nullptr;
  float tree_threshold = 0.0f;
};

}  // namespace yf
