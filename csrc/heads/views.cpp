#include "heads/views.h"

namespace yf {

Views view_levels(const Head& head, const Tensors& tensors, bool channels_last) {
  Views views{Views::Layout::kByLevel, {}};
  for (int level = 0; level < head.level_count; ++level) {
    const int64_t* stride = tensors[level].stride;
    const int64_t *grid = stride + (channels_last ? 1 : 2), channel = stride[channels_last ? 3 : 1];
    views.of[level] = {
        tensors[level].data, 0, stride[0], (5 + head.num_classes) * channel, grid[0], grid[1], channel};
  }
  return views;
}

View view_points(const Tensor& tensor) {
  return {tensor.data, 0, tensor.stride[0], 0, 0, tensor.stride[2], tensor.stride[1]};
}

}  // namespace yf
