#pragma once

#include "bindings/casters.h"
#include "masks/instances.h"

namespace yf {

inline void bind_masks(pybind11::module_& module) {
  module.def("masks", &assemble_masks, ReleaseGil());
  module.def("mask_iou", &mask_iou, ReleaseGil());
}

}  // namespace yf
