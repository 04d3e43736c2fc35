#include "heads/views.h"

namespace yf {
namespace {

Views view_v1(const Head& head, const Tensor& tensor) {
  const int64_t per_cell = head.levels[0].anchors, columns = head.levels[0].columns;
  const int64_t cells = head.levels[0].rows * columns, classes = head.num_classes;
  const int64_t unit = tensor.stride[tensor.dims - 1];
  // Arguments count elements of the last dimension.
  const auto view = [&](int64_t first, int64_t anchor, int64_t cell) {
    const int64_t column = tensor.dims == 4 ? tensor.stride[2] : cell * unit;
    const int64_t row = tensor.dims == 4 ? tensor.stride[1] : columns * column;
    return View{tensor.data, first * unit, tensor.stride[0], anchor * unit, row, column, unit};
  };
  if (head.darknet_layout) {
    return {{view(cells * (classes + per_cell), 4, 4 * per_cell), view(cells * classes, 1, per_cell),
             view(0, 0, classes)}};
  }
  const int64_t cell = 5 * per_cell + classes;
  return {{view(0, 5, cell), view(4, 5, cell), view(5 * per_cell, 0, cell)}};
}

View view_points(const Tensor& tensor) {
  return {tensor.data, 0, tensor.stride[0], 0, 0, tensor.stride[2], tensor.stride[1]};
}

}  // namespace

Views view_prediction(const Head& head, const std::vector<Tensor>& tensors) {
  if (head.kind == Kind::kV1) return view_v1(head, tensors[0]);
  if (head.kind == Kind::kV8) return {{view_points(tensors[0]), {}, view_points(tensors[1])}};
  Views views{};
  for (int level = 0; level < head.level_count; ++level) {
    const Data data = tensors[level].data;
    const int64_t* stride = tensors[level].stride;
    views.of[level] =
        head.kind == Kind::kV5
            ? View{data, 0, stride[0], stride[1], stride[2], stride[3], stride[4]}
            : View{data, 0, stride[0], (5 + head.num_classes) * stride[1], stride[2], stride[3], stride[1]};
  }
  return views;
}

Views view_encoding(const Head& head, const std::vector<Tensor>& tensors) {
  if (head.kind == Kind::kV1) return view_v1(head, tensors[0]);
  Views views{};
  for (int level = 0; level < head.level_count; ++level) {
    const int64_t* stride = tensors[level].stride;
    const int64_t anchor = (5 + head.num_classes) * stride[3];
    views.of[level] = {tensors[level].data, 0, stride[0], anchor, stride[1], stride[2], stride[3]};
  }
  return views;
}

}  // namespace yf
