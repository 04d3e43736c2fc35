// Darknet's anchored heads: the region layer of YOLOv2 and YOLO9000, and the yolo layers of YOLOv3 and later.
#pragma once

#include "heads/coding.h"

namespace yf {

// How one level's logits become boxes. YOLOv4 added both options.
struct LevelCoding {
  float scale_x_y = 1.0f;   // stretches a centre's range about the middle of its cell
  bool new_coords = false;  // a size is (2 sigmoid(logit))^2 times its anchor's, not exp(logit) times

  YF_INLINE Floats offset(Floats logit) const { return sigmoid(logit) * scale_x_y - overhang(); }

  // The value of the sigmoid that gives this offset.
  YF_INLINE Floats sigmoid_for(Floats offset) const {
    return scale_x_y == 1.0f ? offset : (offset + overhang()) / scale_x_y;
  }

  // The logarithm of a size over its anchor's. ln sigmoid(z) is -softplus(-z).
  YF_INLINE Floats log_size(Floats logit) const {
    return new_coords ? 2.0f * (kLn2High + kLn2Low - softplus(-logit)) : logit;
  }

  YF_INLINE Floats log_size_grad(Floats logit) const {
    return new_coords ? 2.0f * sigmoid(-logit) : splat(1.0f);
  }

  // How far a centre can leave its cell, in cells.
  YF_INLINE float overhang() const { return 0.5f * (scale_x_y - 1.0f); }
};

struct Darknet : AnchorHead {
  enum Term { kBox, kObjectness, kClass, kTerms };

  float ignore_threshold;
  float truth_threshold = 1.0f;  // which turns it off
  bool softmax = false, rescore = false;
  const Node* tree = nullptr;  // in host memory
  LevelCoding codings[kMaxLevels];

  explicit Darknet(const Fields& fields) : AnchorHead(fields), ignore_threshold(fields["ignore_threshold"]) {
    const Field given = fields["codings"];
    for (int i = 0; i < level_count; ++i) codings[i] = {given[i][0], given[i][1]};
  }

  Views view(const Tensors& tensors) const { return view_levels(*this, tensors); }
  Views view_encoding(const Tensors& tensors) const { return view_levels(*this, tensors, true); }

  // A code is what an encoding holds: the centre's offsets in its cell, and the logarithms of the size over
  // the anchor's. It is the same for every coding.
  YF_INLINE Code to_code(int level, const Code& logits) const {
    const LevelCoding& coding = codings[level];
    return {coding.offset(logits.x), coding.offset(logits.y), coding.log_size(logits.w),
            coding.log_size(logits.h)};
  }

  // In units of the image.
  YF_INLINE Centred to_box(Place place, const Cells& cells, const Code& code) const {
    const Level& level = levels[place.level];
    const Size anchor = anchor_size(place.level, place.anchor);
    return {(cells.column + code.x) / to_float(level.columns), (cells.row + code.y) / to_float(level.rows),
            anchor.w * size_factor(code.w) / width, anchor.h * size_factor(code.h) / height};
  }

  // The inverse of to_box, with the offsets kept in the cell.
  YF_INLINE Code from_box(Place place, const Cells& cells, const Centred& box) const {
    const Level& level = levels[place.level];
    const Size anchor = anchor_size(place.level, place.anchor);
    return {clamp(box.x * to_float(level.columns) - cells.column, 0.0f, 1.0f),
            clamp(box.y * to_float(level.rows) - cells.row, 0.0f, 1.0f), log(box.w * width / anchor.w),
            log(box.h * height / anchor.h)};
  }

  YF_INLINE Rectangles decode(const OneCell& box, Place place) const {
    return to_rectangles(
        in_pixels(*this, to_box(place, in_every_lane(place), to_code(place.level, load_code(box, Mask{})))));
  }

  const int32_t* encode(Device& device, const Tensor& rows, const Tensors& encoded) const;
};

struct V2 : Darknet {
  static constexpr const char* kName = "YOLOv2";

  float lambda_coord, lambda_obj, lambda_noobj, lambda_class, lambda_prior, tree_threshold;
  int64_t prior_images;

  explicit V2(const Fields& fields)
      : Darknet(fields),
        lambda_coord(fields["lambda_coord"]),
        lambda_obj(fields["lambda_obj"]),
        lambda_noobj(fields["lambda_noobj"]),
        lambda_class(fields["lambda_class"]),
        lambda_prior(fields["lambda_prior"]),
        tree_threshold(fields["tree_threshold"]),
        prior_images(fields["prior_images"]) {
    softmax = fields["softmax"], rescore = fields["rescore"], tree = fields.table<Node>();
  }

  Scoring scoring(Device& device) const {
    if (tree) return {Scoring::Rule::kTree, 4, device.upload(tree, num_classes), tree_threshold};
    return {softmax ? Scoring::Rule::kSoftmax : Scoring::Rule::kLogistic};
  }

  template <class Pass>
  void loss(Pass& pass) const;
};

struct V3 : Darknet {
  static constexpr const char* kName = "YOLOv3";

  explicit V3(const Fields& fields) : Darknet(fields) { truth_threshold = fields["truth_threshold"]; }

  Scoring scoring(Device&) const { return {Scoring::Rule::kLogistic}; }

  template <class Pass>
  void loss(Pass& pass) const;
};

}  // namespace yf
