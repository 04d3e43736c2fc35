#include "heads/head.h"

namespace yf {

Head::Head(const Fields& fields, bool has_strides)
    : batch(fields.of_plan("geometry.batch")), num_classes(fields["num_classes"]) {
  const Field size = fields.of_plan("geometry.image_size"), grids = fields.of_plan("geometry.levels");
  const Field strides = has_strides ? fields["strides"] : Field{};
  height = size[0], width = size[1];
  if (grids.items.size() > kMaxLevels) throw std::invalid_argument("the head has too many levels");
  for (const Field& grid : grids.items) {
    Level& level = levels[level_count];
    level = {grid[0], grid[1], grid[2], boxes, has_strides ? float{strides[level_count]} : 0.0f};
    boxes += level.anchors * level.rows * level.columns;
    ++level_count;
  }
}

const int32_t* Head::encode(Device&, const Tensor&, const Tensors&) const {
  throw std::invalid_argument("this head has no target encoding");
}

const int32_t* Head::assign(Device&, const Tensors&, const Tensors&, AssignResults) const {
  throw std::invalid_argument("this head does not match each point with one object");
}

AnchorHead::AnchorHead(const Fields& fields) : Head(fields) {
  const Field sizes = fields["anchors"], of_levels = fields["masks"];
  if (sizes.items.size() > kMaxAnchors) throw std::invalid_argument("the head has too many anchors");
  for (const Field& size : sizes.items) anchors[anchor_count++] = {size[0], size[1]};
  for (int i = 0; i < level_count; ++i) {
    for (int anchor = 0; anchor < levels[i].anchors; ++anchor) masks[i][anchor] = of_levels[i][anchor];
  }
}

}  // namespace yf
