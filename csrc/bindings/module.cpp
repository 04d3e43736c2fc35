// One set of bindings, linked into a module for each instruction set and into the CUDA module.
#include "bindings/casters.h"
#include "bindings/direct.h"
#include "bindings/loss.h"
#include "bindings/masks.h"
#include "bindings/nms.h"

PYBIND11_MODULE(kernels, module) {
  yf::dlpack::find_torch();
  module.attr("source_hash") = yf::kSourceHash;
  module.def("probe", &yf::probe);
  yf::bind_loss(module);
  yf::bind_masks(module);
  yf::nms::bind(module);
  yf::nms::direct::bind(module);
}
