// YOLOv1: one grid, whose cells each predict a few boxes and one set of classes.
#pragma once

#include "heads/coding.h"

namespace yf {

struct V1 : Head {
  static constexpr const char* kName = "YOLOv1";
  enum Term { kBox, kObjectness, kClass, kTerms };

  bool darknet_layout, rescore, predicts_sqrt;
  float lambda_coord, lambda_obj, lambda_noobj, lambda_class;

  explicit V1(const Fields& fields)
      : Head(fields, false),
        darknet_layout(fields["layout"].text == "darknet"),
        rescore(fields["rescore"]),
        predicts_sqrt(fields["predicts_sqrt"]),
        lambda_coord(fields["lambda_coord"]),
        lambda_obj(fields["lambda_obj"]),
        lambda_noobj(fields["lambda_noobj"]),
        lambda_class(fields["lambda_class"]) {}

  // Also of an encoding, which has the same layout.
  Views view(const Tensors& tensors) const {
    const Tensor& tensor = tensors[0];
    const int64_t per_cell = levels[0].anchors, columns = levels[0].columns, cells = levels[0].rows * columns;
    const int64_t classes = num_classes, unit = tensor.stride[tensor.dims - 1];
    // Arguments count elements of the last dimension.
    const auto part = [&](int64_t first, int64_t anchor, int64_t cell) {
      const int64_t column = tensor.dims == 4 ? tensor.stride[2] : cell * unit;
      const int64_t row = tensor.dims == 4 ? tensor.stride[1] : columns * column;
      return View{tensor.data, first * unit, tensor.stride[0], anchor * unit, row, column, unit};
    };
    if (darknet_layout) {
      return {Views::Layout::kByPart,
              {part(cells * (classes + per_cell), box_step(), 4 * per_cell),
               part(cells * classes, confidence_step(), per_cell), part(0, 0, classes)}};
    }
    const int64_t cell = 5 * per_cell + classes;
    return {Views::Layout::kByPart,
            {part(0, box_step(), cell), part(4, confidence_step(), cell), part(5 * per_cell, 0, cell)}};
  }

  // The channels from one of a cell's boxes to the next, and from one confidence to the next.
  YF_SHARED int32_t box_step() const { return darknet_layout ? 4 : 5; }
  YF_SHARED int32_t confidence_step() const { return darknet_layout ? 1 : 5; }

  Scoring scoring(Device&) const { return {Scoring::Rule::kRawProduct}; }

  // In units of the image.
  YF_INLINE Floats size(Floats output) const { return predicts_sqrt ? output * output : output; }

  YF_INLINE Rectangles decode(const OneCell& box, Place place) const {
    const Code output = load_code(box, Mask{});
    const Cells cell = in_every_lane(place);
    return to_rectangles(
        in_pixels(*this, {(cell.column + output.x) / to_float(levels[0].columns),
                          (cell.row + output.y) / to_float(levels[0].rows), size(output.w), size(output.h)}));
  }

  template <class Pass>
  void loss(Pass& pass) const;
  const int32_t* encode(Device& device, const Tensor& rows, const Tensors& encoded) const;
};

}  // namespace yf
