#pragma once

#include "bindings/head.h"
#include "loss/loss.h"

namespace yf {

inline void bind_loss(pybind11::module_& module) {
  module.def("loss_forward", &loss_forward, ReleaseGil());
  module.def("loss_backward", &loss_backward, ReleaseGil());
  module.def("encode", &encode, ReleaseGil());
}

}  // namespace yf
